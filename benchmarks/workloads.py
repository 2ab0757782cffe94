"""What the contestants compute: sizes, data, starting weights and the cost of the matrix products.

Weights are float32, without dropout. Only NumPy is imported, so every contestant can read this.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

# Mesh TensorFlow's `AdamWeightDecayOptimizer`, which has no bias correction.
ADAM_RATE, ADAM_BETAS, ADAM_EPSILON = 1e-4, (0.9, 0.999), 1e-6
SGD_RATE = 0.1

Batch = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    stddev: float
    mean: float = 0.0


def _kernel(*shape: int, gain: float = 1.0) -> Weight:
    return Weight(shape, gain / math.sqrt(math.prod(shape[:-1])))


def _bias(size: int) -> Weight:
    return Weight((size,), 0.02)


def _scale(size: int) -> Weight:
    return Weight((size,), 0.02, mean=1.0)


def _dense(name: str, *shape: int) -> dict[str, Weight]:
    return {f"{name}/kernel": _kernel(*shape), f"{name}/bias": _bias(shape[-1])}


class Workload:
    """A step that is taken again and again, on batches that come round in turn."""

    SPLIT: ClassVar[str] = "batch"
    """The dimension that several devices share out."""

    def weights(self) -> Mapping[str, Weight]:
        """The trainable variables, under their names in Mesh TensorFlow. Heads lie side by side."""
        raise NotImplementedError

    def flops(self) -> int:
        """Of one step's matrix products and convolutions. Looking up a row costs none."""
        raise NotImplementedError

    def _batch(self, rng: np.random.Generator) -> Batch:
        raise NotImplementedError

    def batches(self) -> list[Batch]:
        rng = np.random.default_rng(0)
        return [self._batch(rng) for _ in range(32)]

    def draw(self, name: str) -> np.ndarray:
        """A variable's starting value. It depends on the name, and not on the order of asking."""
        weight = self.weights()[name]
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        value = rng.standard_normal(weight.shape, np.float32)
        value *= weight.stddev
        value += weight.mean
        return value


@dataclass(frozen=True)
class Decoder(Workload):
    """What the language models share. A batch is tokens, and the tokens that follow them."""

    batch: int
    length: int
    layers: int = 4
    width: int = 256
    heads: int = 8
    d_ff: int = 1024
    vocab: int = 8192

    def flops(self) -> int:
        """Attention counts as the whole square. The backward pass is twice the forward pass."""
        tokens = self.batch * self.length
        return 3 * self._forward_flops(tokens, tokens * self.length, tokens)

    def _forward_flops(self, tokens: int, pairs: int, predictions: int) -> int:
        layer = tokens * (4 * self.width + 2 * self.d_ff) + 2 * pairs
        return 2 * self.width * (self.layers * layer + predictions * self.vocab)

    def _batch(self, rng: np.random.Generator) -> Batch:
        # Token 0 is the Unitransformer's padding.
        text = rng.integers(1, self.vocab, (self.batch, self.length + 1), np.int32)
        return text[:, :-1].copy(), text[:, 1:].copy()


@dataclass(frozen=True)
class Gpt(Decoder):
    """An Adam step of the `gpt` model: layer norm, biases, tanh GELU and a tied embedding.

    It has 4 layers, width 256, 8 heads, feed-forward 1024 and vocabulary 8192. The reference step
    has batch 8 and length 128 (33.8 GFLOP). The long one has batch 2 and length 1024 (90.2 GFLOP).
    """

    NORM_EPSILON: ClassVar[float] = 1e-5

    def weights(self) -> Mapping[str, Weight]:
        width = self.width
        weights = {
            "embedding": Weight((self.vocab, width), 0.05),
            "positions": Weight((self.length, width), 0.05),
        }
        norms = ["final_norm"]
        for layer in (f"layer_{i}" for i in range(self.layers)):
            norms += [f"{layer}/attention_norm", f"{layer}/mlp_norm"]
            for name in ("query", "key", "value", "attention_output"):
                weights |= _dense(f"{layer}/{name}", width, width)
            weights |= _dense(f"{layer}/expand", width, self.d_ff)
            weights |= _dense(f"{layer}/contract", self.d_ff, width)
        for norm in norms:
            weights[f"{norm}/layer_norm/layer_norm_scale"] = _scale(width)
            weights[f"{norm}/layer_norm/layer_norm_bias"] = _bias(width)
        return weights


@dataclass(frozen=True)
class MixedGpt(Gpt):
    """That step with activations of another type. Norms, softmaxes and the loss stay float32."""

    precision: str = "bfloat16"


@dataclass(frozen=True)
class Llama(Decoder):
    """An Adam step of the `llama` model: RMS norm, rotary positions, grouped queries and SwiGLU.

    It has 4 layers, width 256, 8 heads with 2 for keys and values, feed-forward 768 and a tied
    vocabulary of 8192. The batch is 4 and the length 256 (34.6 GFLOP).
    """

    d_ff: int = 768
    kv_heads: int = 2

    NORM_EPSILON: ClassVar[float] = 1e-5

    @property
    def d_head(self) -> int:
        return self.width // self.heads

    def weights(self) -> Mapping[str, Weight]:
        width, shared = self.width, self.kv_heads * self.d_head
        weights = {
            "embedding": Weight((self.vocab, width), 0.05),
            "final_norm/scale": _scale(width),
        }
        outputs = {"query": width, "key": shared, "value": shared, "attention_output": width}
        outputs |= {"gate": self.d_ff, "expand": self.d_ff}
        for layer in (f"layer_{i}" for i in range(self.layers)):
            weights |= {f"{layer}/{x}_norm/scale": _scale(width) for x in ("attention", "mlp")}
            weights |= {f"{layer}/{x}/kernel": _kernel(width, n) for x, n in outputs.items()}
            weights[f"{layer}/contract/kernel"] = _kernel(self.d_ff, width)
        return weights

    def rotations(self) -> tuple[np.ndarray, np.ndarray]:
        """What multiplies each entry of a head, and its partner half a head away."""
        rates = 1e4 ** -(np.arange(0, self.d_head, 2) / self.d_head)
        angles = np.outer(np.arange(self.length), [*-rates, *rates])
        return np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)

    def _forward_flops(self, tokens: int, pairs: int, predictions: int) -> int:
        layer = tokens * (2 * self.width + 2 * self.kv_heads * self.d_head + 3 * self.d_ff)
        return 2 * self.width * (self.layers * (layer + 2 * pairs) + predictions * self.vocab)


@dataclass(frozen=True)
class Unitransformer(Decoder):
    """An Adam step of Mesh TensorFlow's own decoder: RMS norm, ReLU, no biases, and a z-loss.

    It has 4 layers, width 256, 4 heads, feed-forward 1024 and vocabulary 8192, with logits of
    their own weights. The batch is 4 and the length 256 (35.4 GFLOP).
    """

    heads: int = 4

    # The library's defaults.
    NORM_EPSILON: ClassVar[float] = 1e-6
    Z_LOSS: ClassVar[float] = 1e-4

    def weights(self) -> Mapping[str, Weight]:
        width = self.width
        weights = {
            "embedding": Weight((self.vocab, width), 1.0),
            "positional_embedding": Weight((self.length, width), 1.0),
            "rms_norm/scale": _scale(width),
            "logits/kernel": _kernel(width, self.vocab),
        }
        # The library does not scale attention's scores, and starts with smaller queries instead.
        query = _kernel(width, width, gain=math.sqrt(self.heads / width))
        for i in range(self.layers):
            weights |= {
                f"attention_{i}/rms_norm/scale": _scale(width),
                f"attention_{i}/SelfAttention/q": query,
                **{f"attention_{i}/SelfAttention/{x}": _kernel(width, width) for x in "kvo"},
                f"mlp_{i}/rms_norm/scale": _scale(width),
                f"mlp_{i}/DenseReluDense/wi/kernel": _kernel(width, self.d_ff),
                f"mlp_{i}/DenseReluDense/wo/kernel": _kernel(self.d_ff, width),
            }
        return weights


@dataclass(frozen=True)
class Sampling(Unitransformer):
    """Greedy decoding from that Unitransformer, token by token, with cached keys and values.

    A step continues 8 prompts of 16 tokens to length 64 (4.9 GFLOP). The model reads a token 0
    before each prompt. A batch is the prompts, padded with zeros to the whole length.
    """

    prompt: int = 16

    def flops(self) -> int:
        """Each position is computed once, and attends only to those up to itself."""
        pairs = self.length * (self.length + 1) // 2
        return self.batch * self._forward_flops(self.length, pairs, self.length - self.prompt)

    def _batch(self, rng: np.random.Generator) -> Batch:
        tokens, _ = super()._batch(rng)
        tokens[:, self.prompt :] = 0
        return (tokens,)


@dataclass(frozen=True)
class Mnist(Workload):
    """An Adam step of the `mnist` model at batch 128 (1.1 GFLOP).

    It has 3x3 convolutions of 16 and 32 filters, each with pooling, then 256 hidden units.
    """

    batch: int = 128
    side: int = 28
    filters: int = 16
    hidden: int = 256
    classes: int = 10

    def weights(self) -> Mapping[str, Weight]:
        return {
            **_dense("conv_1", 3, 3, 1, self.filters),
            **_dense("conv_2", 3, 3, self.filters, 2 * self.filters),
            **_dense("hidden", (self.side // 4) ** 2 * 2 * self.filters, self.hidden),
            **_dense("classes", self.hidden, self.classes),
        }

    def flops(self) -> int:
        """The images need no gradient, so the first convolution has one product fewer."""
        uses = {"conv_1": 2 * self.side**2, "conv_2": 3 * self.side**2 // 4}
        uses |= {"hidden": 3, "classes": 3}
        sizes = {name: math.prod(self.weights()[f"{name}/kernel"].shape) for name in uses}
        return 2 * self.batch * sum(uses[name] * sizes[name] for name in uses)

    def _batch(self, rng: np.random.Generator) -> Batch:
        images = rng.random((self.batch, self.side, self.side, 1), np.float32)
        return images, rng.integers(self.classes, size=self.batch, dtype=np.int32)


@dataclass(frozen=True)
class Resnet(Workload):
    """An Adam step of a residual network on 64 colour images of 32x32 (11.4 GFLOP).

    It has three stages, of 16, 32 and 64 filters. Each opens with a convolution, which in the later
    ones is 2x2 and halves the sides. Two residual blocks of two 3x3 convolutions follow. Every
    convolution has a batch norm.
    """

    batch: int = 64
    side: int = 32
    filters: int = 16
    blocks: int = 2
    classes: int = 10

    STAGES: ClassVar[int] = 3
    NORM_EPSILON: ClassVar[float] = 1e-5
    MOMENTUM: ClassVar[float] = 0.9

    def weights(self) -> Mapping[str, Weight]:
        weights = {}
        for stage in range(self.STAGES):
            width = self.filters << stage
            shapes = {"open": (2, 2, width // 2) if stage else (3, 3, 3)}
            shapes |= {f"{i}{x}": (3, 3, width) for i in range(self.blocks) for x in "ab"}
            for name, shape in shapes.items():
                weights[f"stage_{stage}_{name}/kernel"] = _kernel(*shape, width, gain=2**0.5)
                weights[f"stage_{stage}_{name}/batch_norm_scale"] = _scale(width)
                weights[f"stage_{stage}_{name}/batch_norm_bias"] = _bias(width)
        return weights | _dense("classes", width, self.classes)

    def flops(self) -> int:
        """The images need no gradient, so the first convolution has one product fewer."""
        sizes = {name: math.prod(x.shape) for name, x in self.weights().items() if "kernel" in name}
        total = 3 * sizes["classes/kernel"] - self.side**2 * sizes["stage_0_open/kernel"]
        for stage in range(self.STAGES):
            own = sum(size for name, size in sizes.items() if name.startswith(f"stage_{stage}"))
            total += 3 * own * (self.side >> stage) ** 2
        return 2 * self.batch * total

    def _batch(self, rng: np.random.Generator) -> Batch:
        images = rng.random((self.batch, self.side, self.side, 3), np.float32)
        return images, rng.integers(self.classes, size=self.batch, dtype=np.int32)


@dataclass(frozen=True)
class Embedding(Workload):
    """A step of a classifier over a table of 131,072 rows of 64 (0.1 GFLOP).

    Each of 256 examples looks up 4 rows, which feed 256 hidden units and 10 classes. The optimizer
    is plain gradient descent, under which a sparse update equals a dense one. Devices split the
    table's rows.
    """

    batch: int = 256
    lookups: int = 4
    rows: int = 131_072
    width: int = 64
    hidden: int = 256
    classes: int = 10

    SPLIT: ClassVar[str] = "rows"

    def weights(self) -> Mapping[str, Weight]:
        return {
            "table": Weight((self.rows, self.width), 0.1),
            **_dense("hidden", self.lookups * self.width, self.hidden),
            **_dense("classes", self.hidden, self.classes),
        }

    def flops(self) -> int:
        return 6 * self.batch * self.hidden * (self.lookups * self.width + self.classes)

    def _batch(self, rng: np.random.Generator) -> Batch:
        ids = rng.integers(self.rows, size=(self.batch, self.lookups), dtype=np.int32)
        return ids, rng.integers(self.classes, size=self.batch, dtype=np.int32)


REFERENCE = Gpt(batch=8, length=128)
WORKLOADS: Mapping[str, Decoder | Mnist | Resnet | Embedding] = {
    "gpt": REFERENCE,
    "long-gpt": Gpt(batch=2, length=1024),
    "unitransformer": Unitransformer(batch=4, length=256),
    "llama": Llama(batch=4, length=256),
    "mnist": Mnist(),
    "resnet": Resnet(),
    "embedding": Embedding(),
    "sampling": Sampling(batch=8, length=64),
}

_SMALL = MixedGpt(batch=5, length=64, layers=1, width=96, heads=3, d_ff=81, vocab=101)
GPU_WORKLOADS: Mapping[str, MixedGpt] = {
    # GPT-2 124M, with its vocabulary rounded up to a multiple of 128.
    "gpt2": MixedGpt(batch=8, length=1024, layers=12, width=768, heads=12, d_ff=3072, vocab=50304),
    "small": _SMALL,
    "small-float32": replace(_SMALL, precision="float32"),
}
