"""The workloads in JAX. A step is one `jit` that donates its state, sharded over CPU devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks import workloads
from benchmarks.contestants import Contestant

Params = dict[str, Array]
Cache = tuple[Array, Array]


def _dense(params: Params, name: str, x: Array) -> Array:
    return x @ params[f"{name}/kernel"] + params[f"{name}/bias"]


def _cross_entropy(logits: Array, labels: Array, z_loss: float = 0.0) -> Array:
    log_z = jax.nn.logsumexp(logits, axis=-1)
    losses = log_z - jnp.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
    return jnp.mean(losses + z_loss * log_z**2 if z_loss else losses)


def _split_heads(x: Array, workload: workloads.Decoder, length: int) -> Array:
    """From `[tokens, width]` to `[batch, heads, length, size]`."""
    return x.reshape(-1, length, workload.heads, workload.width // workload.heads).swapaxes(1, 2)


def _attend(query: Array, key: Array, value: Array, start: Array | int = 0) -> Array:
    """Causal attention for the queries from `start` on. Returns `[tokens, width]`."""
    _, heads, length, size = query.shape
    visible = jnp.arange(key.shape[2]) <= start + jnp.arange(length)[:, None]
    scores = jnp.where(visible, query @ key.swapaxes(2, 3), -1e9)
    return (jax.nn.softmax(scores) @ value).swapaxes(1, 2).reshape(-1, heads * size)


def _gpt_loss(workload: workloads.Gpt, params: Params, tokens: Array, targets: Array) -> Array:
    def norm(name: str, x: Array) -> Array:
        scale, bias = (params[f"{name}/layer_norm/layer_norm_{k}"] for k in ("scale", "bias"))
        return jax.nn.standardize(x, epsilon=workload.NORM_EPSILON) * scale + bias

    x = (params["embedding"][tokens] + params["positions"]).reshape(-1, workload.width)
    for layer in (f"layer_{i}" for i in range(workload.layers)):
        h = norm(f"{layer}/attention_norm", x)
        query, key, value = (
            _split_heads(_dense(params, f"{layer}/{name}", h), workload, workload.length)
            for name in ("query", "key", "value")
        )
        mixed = _attend(query * query.shape[-1] ** -0.5, key, value)
        x += _dense(params, f"{layer}/attention_output", mixed)
        h = jax.nn.gelu(_dense(params, f"{layer}/expand", norm(f"{layer}/mlp_norm", x)))
        x += _dense(params, f"{layer}/contract", h)
    return _cross_entropy(norm("final_norm", x) @ params["embedding"].T, targets.ravel())


def _mixed_gpt_loss(
    workload: workloads.MixedGpt, weights: Params, tokens: Array, targets: Array
) -> Array:
    """As it would be written for a GPU: one product for queries, keys and values, and cuDNN."""
    params = {name: x.astype(workload.precision) for name, x in weights.items()}
    kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"

    def norm(name: str, x: Array) -> Array:
        scale, bias = (weights[f"{name}/layer_norm/layer_norm_{k}"] for k in ("scale", "bias"))
        wide = jax.nn.standardize(x.astype(jnp.float32), epsilon=workload.NORM_EPSILON)
        return (wide * scale + bias).astype(x.dtype)

    x = (weights["embedding"][tokens] + weights["positions"]).astype(workload.precision)
    x = x.reshape(-1, workload.width)
    for layer in (f"layer_{i}" for i in range(workload.layers)):
        parts = _dense(params, f"{layer}/qkv", norm(f"{layer}/attention_norm", x))
        query, key, value = jnp.unstack(parts.reshape(*tokens.shape, 3, workload.heads, -1), axis=2)
        mixed = jax.nn.dot_product_attention(
            query, key, value, is_causal=True, implementation=kernel
        )
        x += _dense(params, f"{layer}/attention_output", mixed.reshape(x.shape))
        h = jax.nn.gelu(_dense(params, f"{layer}/expand", norm(f"{layer}/mlp_norm", x)))
        x += _dense(params, f"{layer}/contract", h)
    logits = (norm("final_norm", x) @ params["embedding"].T).astype(jnp.float32)
    # A select fuses with the softmax's gradient, where a gather's would be a scatter of its own.
    is_target = targets.reshape(-1, 1) == jnp.arange(workload.vocab)
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_target, logits, 0).sum(-1))


def _rms_norm(x: Array, scale: Array, epsilon: float) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * scale


def _llama_loss(workload: workloads.Llama, params: Params, tokens: Array, targets: Array) -> Array:
    (cos, sin), size = workload.rotations(), workload.d_head

    def norm(name: str, x: Array) -> Array:
        return _rms_norm(x, params[f"{name}/scale"], workload.NORM_EPSILON)

    def heads(name: str, x: Array, turns: bool = True) -> Array:
        x = (x @ params[f"{name}/kernel"]).reshape(*tokens.shape, -1, size).swapaxes(1, 2)
        x = x * cos + jnp.roll(x, size // 2, -1) * sin if turns else x
        return jnp.repeat(x, workload.heads // x.shape[1], axis=1)

    x = params["embedding"][tokens.ravel()]
    for layer in (f"layer_{i}" for i in range(workload.layers)):
        h = norm(f"{layer}/attention_norm", x)
        query, key = heads(f"{layer}/query", h), heads(f"{layer}/key", h)
        mixed = _attend(query * size**-0.5, key, heads(f"{layer}/value", h, turns=False))
        x += mixed @ params[f"{layer}/attention_output/kernel"]
        h = norm(f"{layer}/mlp_norm", x)
        gate, hidden = (h @ params[f"{layer}/{name}/kernel"] for name in ("gate", "expand"))
        x += (jax.nn.silu(gate) * hidden) @ params[f"{layer}/contract/kernel"]
    return _cross_entropy(norm("final_norm", x) @ params["embedding"].T, targets.ravel())


def _unitransformer(
    workload: workloads.Unitransformer,
    params: Params,
    tokens: Array,
    caches: list[Cache] | None = None,
    start: Array | int = 0,
) -> tuple[Array, list[Cache]]:
    """The last hidden state of the `tokens` from `start` on, and the caches with theirs added."""

    def norm(scope: str, x: Array) -> Array:
        return _rms_norm(x, params[f"{scope}rms_norm/scale"], workload.NORM_EPSILON)

    length, extended = tokens.shape[1], []
    positions = jax.lax.dynamic_slice_in_dim(params["positional_embedding"], start, length)
    x = (params["embedding"][tokens] + positions).reshape(-1, workload.width)
    for i in range(workload.layers):
        *kernels, output = (params[f"attention_{i}/SelfAttention/{name}"] for name in "qkvo")
        h = norm(f"attention_{i}/", x)
        query, key, value = (_split_heads(h @ kernel, workload, length) for kernel in kernels)
        if caches:
            key = jax.lax.dynamic_update_slice_in_dim(caches[i][0], key, start, axis=2)
            value = jax.lax.dynamic_update_slice_in_dim(caches[i][1], value, start, axis=2)
            extended.append((key, value))
        x += _attend(query, key, value, start) @ output
        wi, wo = (params[f"mlp_{i}/DenseReluDense/{name}/kernel"] for name in ("wi", "wo"))
        x += jax.nn.relu(norm(f"mlp_{i}/", x) @ wi) @ wo
    return norm("", x), extended


def _unitransformer_loss(
    workload: workloads.Unitransformer, params: Params, tokens: Array, targets: Array
) -> Array:
    x, _ = _unitransformer(workload, params, tokens)
    return _cross_entropy(x @ params["logits/kernel"], targets.ravel(), workload.Z_LOSS)


def _sample(workload: workloads.Sampling, params: Params, prompts: Array) -> tuple[Params, Array]:
    def predict(tokens: Array, caches: list[Cache], start: Array | int) -> tuple[Array, Any]:
        x, caches = _unitransformer(workload, params, tokens, caches, start)
        last = x.reshape(*tokens.shape, -1)[:, -1]
        return jnp.argmax(last @ params["logits/kernel"], axis=-1), caches

    def advance(carry: tuple[Array, Any], position: Array) -> tuple[Any, Array]:
        token, caches = predict(carry[0][:, None], carry[1], position)
        return (token, caches), token

    prompts = prompts[:, : workload.prompt]
    empty = jnp.zeros(
        (len(prompts), workload.heads, workload.length, workload.width // workload.heads)
    )
    first = predict(jnp.pad(prompts, [(0, 0), (1, 0)]), [(empty, empty)] * workload.layers, 0)
    _, rest = jax.lax.scan(advance, first, jnp.arange(workload.prompt + 1, workload.length))
    return params, jnp.concatenate([prompts, first[0][:, None], rest.T], axis=1)


def _classifier_loss(params: Params, x: Array, labels: Array) -> Array:
    x = jax.nn.relu(_dense(params, "hidden", x.reshape(len(x), -1)))
    return _cross_entropy(_dense(params, "classes", x), labels)


def _convolve(x: Array, kernel: Array, stride: int = 1) -> Array:
    orders = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, [stride] * 2, "SAME", dimension_numbers=orders)


def _resnet_loss(workload: workloads.Resnet, params: Params, x: Array, labels: Array) -> Array:
    """It keeps no running statistics, which saves next to nothing."""

    def layer(x: Array, name: str, stride: int = 1) -> Array:
        x = _convolve(x, params[f"{name}/kernel"], stride)
        x = jax.nn.standardize(x, (0, 1, 2), epsilon=workload.NORM_EPSILON)
        return x * params[f"{name}/batch_norm_scale"] + params[f"{name}/batch_norm_bias"]

    for stage in range(workload.STAGES):
        x = jax.nn.relu(layer(x, f"stage_{stage}_open", 2 if stage else 1))
        for name in (f"stage_{stage}_{i}" for i in range(workload.blocks)):
            x = jax.nn.relu(x + layer(jax.nn.relu(layer(x, f"{name}a")), f"{name}b"))
    return _cross_entropy(_dense(params, "classes", x.mean((1, 2))), labels)


def _mnist_loss(params: Params, x: Array, labels: Array) -> Array:
    for name in ("conv_1", "conv_2"):
        x = _convolve(x, params[f"{name}/kernel"])
        batch, rows, columns, filters = x.shape
        x = x.reshape(batch, rows // 2, 2, columns // 2, 2, filters).max(axis=(2, 4))
        x = jax.nn.relu(x + params[f"{name}/bias"])
    return _classifier_loss(params, x, labels)


def _embedding_step(params: Params, ids: Array, labels: Array) -> tuple[Params, Array]:
    """Differentiates by the rows that were read, and updates only those, in place."""
    head = dict(params)
    table = head.pop("table")
    loss, (slopes, rows) = jax.value_and_grad(_classifier_loss, (0, 1))(head, table[ids], labels)
    head = jax.tree.map(lambda x, slope: x - workloads.SGD_RATE * slope, head, slopes)
    return head | {"table": table.at[ids].add(-workloads.SGD_RATE * rows)}, loss


def _adam_step(
    loss_of: Callable[..., Array], state: tuple[Params, ...], *batch: Array
) -> tuple[tuple[Params, ...], Array]:
    def update(x: Array, m: Array, v: Array) -> Array:
        return x - workloads.ADAM_RATE * m / (jnp.sqrt(v) + workloads.ADAM_EPSILON)

    (params, means, squares), (b1, b2) = state, workloads.ADAM_BETAS
    loss, gradients = jax.value_and_grad(loss_of)(params, *batch)
    means = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, means, gradients)
    squares = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g * g, squares, gradients)
    return (jax.tree.map(update, params, means, squares), means, squares), loss


class Jitted(Contestant):
    """`step` takes the state and a batch, and returns the next state and a result."""

    def __init__(self, step: Callable[..., Any], state: Any, batches: list[Any]) -> None:
        super().__init__(batches)
        shardings = jax.tree.map(lambda x: x.sharding, state)
        self._step = jax.jit(step, donate_argnums=0, out_shardings=(shardings, None))
        self._state = state

    def run(self, batch: tuple[Array, ...]) -> Array:
        self._state, result = self._step(self._state, *batch)
        if jax.device_count("cpu") > 1:
            # Queued steps can fill every thread with collectives that wait for each other.
            jax.block_until_ready(self._state)
        return result

    def step(self, count: int) -> dict[str, Any]:
        answer = super().step(count)
        jax.block_until_ready(self._state)
        return answer


def build(workload: workloads.Workload, devices: int) -> Contestant:
    jax.config.update("jax_num_cpu_devices", devices)
    mesh = Mesh(jax.devices("cpu"), ["all"])
    whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in ([], ["all"]))
    params = {
        name: jax.device_put(workload.draw(name), split if name == "table" else whole)
        for name in workload.weights()
    }
    batches = jax.device_put(workload.batches(), split if workload.SPLIT == "batch" else whole)

    def adam(loss_of: Callable[..., Array]) -> Contestant:
        moments = (jax.tree.map(jnp.zeros_like, params) for _ in range(2))
        return Jitted(functools.partial(_adam_step, loss_of), (params, *moments), batches)

    match workload:
        case workloads.Gpt():
            return adam(functools.partial(_gpt_loss, workload))
        case workloads.Llama():
            return adam(functools.partial(_llama_loss, workload))
        case workloads.Resnet():
            return adam(functools.partial(_resnet_loss, workload))
        case workloads.Sampling():
            return Jitted(functools.partial(_sample, workload), params, batches)
        case workloads.Unitransformer():
            return adam(functools.partial(_unitransformer_loss, workload))
        case workloads.Mnist():
            return adam(_mnist_loss)
        case workloads.Embedding():
            return Jitted(_embedding_step, params, batches)
    raise NotImplementedError(type(workload))


def build_mixed(workload: workloads.MixedGpt) -> Contestant:
    """On the first of JAX's default devices."""
    arrays = {name: workload.draw(name) for name in workload.weights()}
    for layer in (f"layer_{i}" for i in range(workload.layers)):
        for kind in ("kernel", "bias"):
            parts = [arrays.pop(f"{layer}/{name}/{kind}") for name in ("query", "key", "value")]
            arrays[f"{layer}/qkv/{kind}"] = np.concatenate(parts, axis=-1)
    moments = (jax.tree.map(np.zeros_like, arrays) for _ in range(2))
    state, batches = jax.device_put(((arrays, *moments), workload.batches()), jax.devices()[0])
    step = functools.partial(_adam_step, functools.partial(_mixed_gpt_loss, workload))
    return Jitted(step, state, batches)
