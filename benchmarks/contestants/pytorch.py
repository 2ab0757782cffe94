"""The workloads in PyTorch, eager or under `torch.compile`. On a CPU it uses all the cores."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import workloads
from benchmarks.contestants import Contestant


def _parameter(array: np.ndarray) -> nn.Parameter:
    # A copy, because PyTorch's own storage is aligned for its kernels.
    return nn.Parameter(torch.from_numpy(array).clone(memory_format=torch.contiguous_format))


def _linear(workload: workloads.Workload, *names: str) -> nn.Linear:
    """One layer from the kernels of these names, side by side, and any biases that they have."""
    kernel = np.concatenate([workload.draw(name) for name in names], axis=1)
    biases = [name.removesuffix("kernel") + "bias" for name in names]
    layer = nn.Linear(*kernel.shape, bias=biases[0] in workload.weights())
    layer.weight = _parameter(kernel.T)
    if layer.bias is not None:
        layer.bias = _parameter(np.concatenate([workload.draw(name) for name in biases]))
    return layer


def _layer_norm(workload: workloads.Gpt, name: str) -> nn.Module:
    norm = nn.LayerNorm(workload.width, workload.NORM_EPSILON)
    norm.weight = _parameter(workload.draw(f"{name}/layer_norm/layer_norm_scale"))
    norm.bias = _parameter(workload.draw(f"{name}/layer_norm/layer_norm_bias"))
    return norm


def _rms_norm(workload: workloads.Unitransformer | workloads.Llama, name: str) -> nn.Module:
    norm = nn.RMSNorm(workload.width, workload.NORM_EPSILON)
    norm.weight = _parameter(workload.draw(f"{name}/scale"))
    return norm


class Block(nn.Module):
    """Causal self-attention and a feed-forward layer, each beside the residual stream."""

    def __init__(
        self, heads: int, scale: float | None, qkv: nn.Module, output: nn.Module, mlp: nn.Module
    ) -> None:
        super().__init__()
        self.heads, self.scale, self.qkv, self.output, self.mlp = heads, scale, qkv, output, mlp

    def forward(self, x: Tensor, cache: Tensor | None = None, start: int = 0) -> Tensor:
        """With a `cache`, `x` is either the start of the sequences or one token at `start`."""
        batch, length, width = x.shape
        parts = self.qkv(x).view(batch, length, 3, self.heads, -1)
        query, key, value = (part.transpose(1, 2) for part in parts.unbind(2))
        if cache is not None:
            cache[0, :, :, start : start + length] = key
            cache[1, :, :, start : start + length] = value
            key, value = cache[:, :, :, : start + length]
        mixed = F.scaled_dot_product_attention(
            query, key, value, is_causal=start == 0, scale=self.scale
        )
        x = x + self.output(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, workload: workloads.Gpt) -> None:
        super().__init__()
        self.embedding = _parameter(workload.draw("embedding"))
        self.positions = _parameter(workload.draw("positions"))
        layers = (f"layer_{i}" for i in range(workload.layers))
        self.blocks = nn.Sequential(*(self._block(workload, layer) for layer in layers))
        self.norm = _layer_norm(workload, "final_norm")

    @staticmethod
    def _block(workload: workloads.Gpt, layer: str) -> Block:
        def linear(*names: str) -> nn.Linear:
            return _linear(workload, *(f"{layer}/{name}/kernel" for name in names))

        first, second = (_layer_norm(workload, f"{layer}/{x}_norm") for x in ("attention", "mlp"))
        qkv = nn.Sequential(first, linear("query", "key", "value"))
        mlp = nn.Sequential(second, linear("expand"), nn.GELU("tanh"), linear("contract"))
        return Block(workload.heads, None, qkv, linear("attention_output"), mlp)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.blocks(F.embedding(tokens, self.embedding) + self.positions)
        logits = F.linear(self.norm(x), self.embedding)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class MixedGpt(Gpt):
    """Under autocast, with a residual stream of 16 bits too."""

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            x = self.blocks((F.embedding(tokens, self.embedding) + self.positions).bfloat16())
            logits = F.linear(self.norm(x), self.embedding)
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class LlamaBlock(nn.Module):
    def __init__(self, workload: workloads.Llama, layer: str) -> None:
        super().__init__()

        def linear(*names: str) -> nn.Linear:
            return _linear(workload, *(f"{layer}/{name}/kernel" for name in names))

        first, second = (_rms_norm(workload, f"{layer}/{x}_norm") for x in ("attention", "mlp"))
        self.qkv, self.norm = nn.Sequential(first, linear("query", "key", "value")), second
        self.gate, self.expand = linear("gate"), linear("expand")
        self.output, self.contract = linear("attention_output"), linear("contract")
        self.heads = [workload.heads, workload.kv_heads, workload.kv_heads]
        self.cos, self.sin = map(torch.tensor, workload.rotations())

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).unflatten(2, (sum(self.heads), -1)).transpose(1, 2)
        *turning, value = parts.split(self.heads, 1)
        query, key = (y * self.cos + y.roll(y.shape[3] // 2, 3) * self.sin for y in turning)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        y = self.norm(x)
        return x + self.contract(F.silu(self.gate(y)) * self.expand(y))


class Llama(nn.Module):
    def __init__(self, workload: workloads.Llama) -> None:
        super().__init__()
        self.embedding = _parameter(workload.draw("embedding"))
        blocks = (LlamaBlock(workload, f"layer_{i}") for i in range(workload.layers))
        self.blocks = nn.Sequential(*blocks, _rms_norm(workload, "final_norm"))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        logits = F.linear(self.blocks(F.embedding(tokens, self.embedding)), self.embedding)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Unitransformer(nn.Module):
    def __init__(self, workload: workloads.Unitransformer) -> None:
        super().__init__()
        self.embedding = _parameter(workload.draw("embedding"))
        self.positions = _parameter(workload.draw("positional_embedding"))
        self.blocks = nn.Sequential(*(self._block(workload, i) for i in range(workload.layers)))
        self.head = nn.Sequential(
            _rms_norm(workload, "rms_norm"), _linear(workload, "logits/kernel")
        )

    @staticmethod
    def _block(workload: workloads.Unitransformer, i: int) -> Block:
        *inputs, output = (f"attention_{i}/SelfAttention/{x}" for x in "qkvo")
        wi, wo = (_linear(workload, f"mlp_{i}/DenseReluDense/{x}/kernel") for x in ("wi", "wo"))
        first, second = (_rms_norm(workload, f"{x}_{i}/rms_norm") for x in ("attention", "mlp"))
        qkv = nn.Sequential(first, _linear(workload, *inputs))
        mlp = nn.Sequential(second, wi, nn.ReLU(inplace=True), wo)
        return Block(workload.heads, 1.0, qkv, _linear(workload, output), mlp)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.blocks(F.embedding(tokens, self.embedding) + self.positions).flatten(0, 1)
        targets = targets.flatten()
        norm, output = self.head
        x = norm(x)
        losses = F.cross_entropy(output(x), targets, reduction="none")
        # The loss is log Z less the target's logit, which spares more passes over all the logits.
        log_z = losses + torch.linalg.vecdot(x, F.embedding(targets, output.weight))
        return (losses + workloads.Unitransformer.Z_LOSS * log_z.square()).mean()


class Mnist(nn.Module):
    def __init__(self, workload: workloads.Mnist) -> None:
        super().__init__()
        layers = []
        for name in ("conv_1", "conv_2"):
            kernel = workload.draw(f"{name}/kernel")
            conv = nn.Conv2d(*kernel.shape[2:], kernel_size=3, padding=1)
            conv.weight = _parameter(kernel.transpose(3, 2, 0, 1))
            conv.bias = _parameter(workload.draw(f"{name}/bias"))
            layers += [conv, nn.MaxPool2d(2), nn.ReLU(inplace=True)]
        self.features = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.head = _classifier(workload)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.features(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return F.cross_entropy(self.head(x.flatten(1)), labels)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(x).relu_()


class Resnet(nn.Module):
    def __init__(self, workload: workloads.Resnet) -> None:
        super().__init__()

        def layer(name: str, stride: int = 1) -> nn.Module:
            kernel = workload.draw(f"{name}/kernel")
            taps, _, inputs, outputs = kernel.shape
            conv = nn.Conv2d(inputs, outputs, taps, stride, padding=taps % 2, bias=False)
            norm = nn.BatchNorm2d(outputs, workload.NORM_EPSILON, 1 - workload.MOMENTUM)
            conv.weight = _parameter(kernel.transpose(3, 2, 0, 1))
            norm.weight = _parameter(workload.draw(f"{name}/batch_norm_scale"))
            norm.bias = _parameter(workload.draw(f"{name}/batch_norm_bias"))
            return nn.Sequential(conv, norm)

        layers: list[nn.Module] = []
        for stage in range(workload.STAGES):
            layers += [layer(f"stage_{stage}_open", 2 if stage else 1), nn.ReLU(inplace=True)]
            for name in (f"stage_{stage}_{i}" for i in range(workload.blocks)):
                layers += [Residual(layer(f"{name}a"), nn.ReLU(inplace=True), layer(f"{name}b"))]
        self.features = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.head = _linear(workload, "classes/kernel")

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        x = self.features(images.permute(0, 3, 1, 2))
        return F.cross_entropy(self.head(x.mean((2, 3))), labels)


class Embedding(nn.Module):
    def __init__(self, workload: workloads.Embedding) -> None:
        super().__init__()
        self.table = _parameter(workload.draw("table"))
        self.head = _classifier(workload)

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.head(self._rows(ids).flatten(1)), labels)

    @torch.compiler.disable  # It cannot compile a sparse gradient.
    def _rows(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.table, sparse=True)


def _classifier(workload: workloads.Workload) -> nn.Module:
    hidden, classes = (_linear(workload, f"{name}/kernel") for name in ("hidden", "classes"))
    return nn.Sequential(hidden, nn.ReLU(inplace=True), classes)


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    """Fused Adam, so late in its count of steps that the bias correction has faded to nothing."""
    optimizer = torch.optim.Adam(
        model.parameters(),
        workloads.ADAM_RATE,
        workloads.ADAM_BETAS,
        workloads.ADAM_EPSILON,
        fused=True,
    )
    faded = math.log(2**-53, max(workloads.ADAM_BETAS))
    for x in model.parameters():
        optimizer.state[x] = {
            "step": torch.tensor(float(math.ceil(faded)), device=x.device),
            "exp_avg": torch.zeros_like(x),
            "exp_avg_sq": torch.zeros_like(x),
        }
    return optimizer


def _sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), workloads.SGD_RATE)


def _batches(workload: workloads.Workload) -> list[list[Tensor]]:
    return [
        [torch.tensor(x, dtype=torch.long if x.dtype == np.int32 else None) for x in batch]
        for batch in workload.batches()
    ]


class Training(Contestant):
    def __init__(
        self,
        workload: workloads.Workload,
        model: nn.Module,
        optimizer: Callable[[nn.Module], torch.optim.Optimizer],
        compiled: bool,
    ) -> None:
        super().__init__(_batches(workload))
        self._model, self._optimizer = torch.compile(model) if compiled else model, optimizer(model)

    def run(self, batch: list[Tensor]) -> float:
        loss = self._model(*batch)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.item()


class _Pending:
    """A loss that the host waits for only when NumPy reads it."""

    def __init__(self, loss: Tensor) -> None:
        self._loss = loss.detach()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self._loss.item(), dtype)


class Compiled(Contestant):
    """One graph of `torch.compile` each way, and fused Adam, on a GPU if there is one."""

    _KERNELS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH

    def __init__(self, workload: workloads.MixedGpt, on_gpu: bool) -> None:
        self._device = "cuda" if on_gpu else "cpu"
        super().__init__([[x.to(self._device) for x in batch] for batch in _batches(workload)])
        model = MixedGpt(workload).to(self._device)
        self._model, self._optimizer = torch.compile(model, fullgraph=True), _adam(model)

    def run(self, batch: list[Tensor]) -> _Pending:
        with sdpa_kernel(list(self._KERNELS), set_priority=True):
            loss = self._model(*batch)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return _Pending(loss)

    def step(self, count: int) -> dict[str, Any]:
        answer = super().step(count)
        if self._device == "cuda":
            answer["peak_mb"] = torch.cuda.max_memory_allocated() / 2**20
        return answer


class Sampling(Contestant):
    def __init__(self, workload: workloads.Sampling, compiled: bool) -> None:
        super().__init__(_batches(workload))
        self._model, self._prompt = Unitransformer(workload), workload.prompt
        # Products of a few rows are faster with each kernel stored as [inputs, outputs].
        for layer in self._model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
        heads = workload.heads, workload.length, workload.width // workload.heads
        self._caches = [torch.empty(2, workload.batch, *heads) for _ in range(workload.layers)]
        self._next = torch.compile(self._predict) if compiled else self._predict

    def _predict(self, tokens: Tensor, start: int) -> Tensor:
        model, end = self._model, start + tokens.shape[1]
        x = F.embedding(tokens, model.embedding) + model.positions[start:end]
        for block, cache in zip(model.blocks, self._caches):
            x = block(x, cache, start)
        return model.head(x[:, -1]).argmax(-1)

    def run(self, batch: list[Tensor]) -> np.ndarray:
        with torch.inference_mode():
            tokens, start = F.pad(batch[0], (1, 0)), 0
            for end in range(self._prompt + 1, tokens.shape[1]):
                tokens[:, end], start = self._next(tokens[:, start:end].contiguous(), start), end
            return tokens[:, 1:].numpy()


_MODELS: dict[type, Callable[[Any], nn.Module]] = {
    workloads.Gpt: Gpt,
    workloads.Llama: Llama,
    workloads.Unitransformer: Unitransformer,
    workloads.Mnist: Mnist,
    workloads.Resnet: Resnet,
    workloads.Embedding: Embedding,
}


def build(workload: workloads.Workload, devices: int, compiled: bool = False) -> Contestant:
    # As TensorFlow and XLA do. Threads that start later inherit it.
    torch.set_flush_denormal(True)
    if isinstance(workload, workloads.Sampling):
        return Sampling(workload, compiled)
    optimizer = _sgd if isinstance(workload, workloads.Embedding) else _adam
    return Training(workload, _MODELS[type(workload)](workload), optimizer, compiled)
