"""Chooses a kernel for an attention or its gradient, and lays the operands out for it."""

import functools
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from meshipu.backends.xla import settings
from meshipu.backends.xla.attention import blocks, cudnn
from meshipu.backends.xla.attention.sizes import suits_cudnn
from meshipu.backends.xla.kernels import arranged
from meshipu.backends.xla.sites import Site
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Dims, DType, among, entries, without

_LOG = logging.getLogger("meshipu")
# Of the largest entry. Two 16-bit kernels differ by a fifth of that, and a wrong one by far more.
_TOLERANCE = 0.05

# The dimensions that each axis of an array holds.
Axes = Sequence[Dims]


class Problem(NamedTuple):
    """What an attention and its gradient have in common. Layers that are alike have the same.

    Attributes:
        batch: The shared dimensions that lie before the memory in the keys.
        dtype: That of the queries.
        masks: The dimensions and the type of each.
    """

    forward: ops.Attention
    dims: ops.AttentionDims
    batch: Dims
    dtype: DType
    masks: tuple[tuple[Dims, DType], ...]

    @property
    def operands(self) -> list[Dims]:
        """The dimensions of the gradient's, in the order in which the kernels here get them."""
        d = self.dims
        keys, mixed = (*d.shared, d.memory), (*d.rows, d.value)
        return [(*d.rows, d.key), (*keys, d.key), (*keys, d.value), mixed, d.rows, mixed]

    def results(self, op: ops.Attending) -> slice:
        """Which of `operands` the results of an op are like."""
        return slice(3, 5) if isinstance(op, ops.Attention) else slice(3)


def attend(
    instruction: Instruction, op: ops.Attending, site: Site, *arrays: Array
) -> Sequence[Array]:
    d, (q, k) = op.dims(instruction), instruction.inputs[:2]
    problem = Problem(
        ops.Attention(op.length, op.scale, op.causal),
        d,
        among(k.dims[: k.dims.index(d.memory)], d.shared),
        q.dtype,
        tuple((x.dims, x.dtype) for x in op.masks(instruction)),
    )
    given = [
        arranged(x, y.dims, dims)
        for x, y, dims in zip(arrays[: op.operands], instruction.inputs, problem.operands)
    ]
    given += arrays[op.operands :]
    kernel: Callable[..., Sequence[Array]]
    if site.platform == "gpu" and suits_cudnn(instruction, op) and _cudnn_works(problem):
        kernel = functools.partial(_by_cudnn, problem, op)
        kernel = jax.custom_batching.sequential_vmap(kernel) if site.folds else kernel
    else:
        kernel = functools.partial(_in_blocks, problem, op, site.platform == "cpu")
    made = zip(kernel(*given), problem.operands[problem.results(op)], instruction.outputs)
    return [arranged(x, dims, y.dims) for x, dims, y in made]


def _in_blocks(problem: Problem, op: ops.Attending, on_cpu: bool, *arrays: Array) -> list[Array]:
    d = problem.dims

    def axes(dims: Dims) -> Axes:
        if d.memory in dims:
            return d.shared, (d.memory,), dims[-1:]
        return d.shared, d.groups, (d.length,), dims[len(d.rows) :]

    def mask(x: Array, dims: Dims) -> blocks.Mask:
        own, groups = among(d.shared, dims), d.groups if among(d.groups, dims) else ()
        table = _pack(x, dims, [own, groups, among([d.length], dims), among([d.memory], dims)])
        numbers = jnp.arange(len(table), dtype=jnp.int32).reshape([dim.local for dim in own])
        return blocks.Mask(table, _pack(numbers, own, [d.shared]))

    operands = [_pack(x, y, axes(y)) for x, y in zip(arrays[: op.operands], problem.operands)]
    masks = [mask(x, dims) for x, (dims, _) in zip(arrays[op.operands :], problem.masks)]
    kernel = blocks.forward if isinstance(op, ops.Attention) else blocks.backward
    results = kernel(blocks.Form(op.scale, op.causal, on_cpu), operands, masks)
    return [_unpack(x, axes(y), y) for x, y in zip(results, problem.operands[problem.results(op)])]


def _by_cudnn(problem: Problem, op: ops.Attending, *arrays: Array) -> list[Array]:
    d, batch = problem.dims, problem.batch
    heads = (*without(d.shared, batch), *d.groups)

    def axes(dims: Dims) -> Axes:
        if dims == d.rows:
            return batch, heads, (d.length,)
        return batch, among([d.length, d.memory], dims), among(heads, dims[:-1]), dims[-1:]

    bias = None
    for x, (dims, _) in zip(arrays[op.operands :], problem.masks):
        leading = (own if among(own, dims) else () for own in (batch, heads))
        bias = _pack(x, dims, [*leading, (d.length,), (d.memory,)])
    operands = [_pack(x, y, axes(y)) for x, y in zip(arrays[: op.operands], problem.operands)]
    results = cudnn.attend(op, operands, bias)
    return [_unpack(x, axes(y), y) for x, y in zip(results, problem.operands[problem.results(op)])]


def _pack(x: Array, dims: Dims, axes: Axes) -> Array:
    return arranged(x, dims, sum(axes, ())).reshape([entries(own) for own in axes])


def _unpack(x: Array, axes: Axes, dims: Dims) -> Array:
    flat = sum(axes, ())
    return arranged(x.reshape([dim.local for dim in flat]), flat, dims)


@functools.cache
def _cudnn_works(problem: Problem) -> bool:
    """What it takes depends on the card and on three libraries, so it is tried on this problem."""
    try:
        with ThreadPoolExecutor(1) as pool:  # Another thread is outside of the caller's trace.
            pool.submit(_try_cudnn, problem).result()
    except Exception as error:
        shape = ", ".join(f"{dim.name}={dim.local}" for dim in problem.operands[0])
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        text = "Attention on [%s] runs without cuDNN's fused kernel, which is slower: %s"
        _LOG.warning(text, shape, reason)
        return False
    return True


def _has_gpu() -> bool:
    return jax.default_backend() == "gpu"


def _try_cudnn(problem: Problem) -> None:
    """Raises an error unless both its passes compile, and agree with the plain kernels."""
    op, dtype = problem.forward, problem.dtype
    gradient = ops.AttentionGradient(op.length, op.scale, op.causal)

    def both(kernel: Callable[..., list[Array]], *arrays: Array) -> list[Array]:
        q, k, v, slope, *masks = arrays
        results = kernel(op, q, k, v, *masks)
        return [*results, *kernel(gradient, q, k, v, *results, slope, *masks)]

    fused = functools.partial(both, functools.partial(_by_cudnn, problem))
    plain = functools.partial(both, lambda op, *xs: _in_blocks(problem, op, False, *xs))
    given = [*((dims, dtype) for dims in problem.operands[:4]), *problem.masks]
    types = [jax.ShapeDtypeStruct([dim.local for dim in x], y.value) for x, y in given]
    jax.eval_shape(fused, *types)
    if not _has_gpu():  # The program is only lowered here.
        return
    rng = np.random.default_rng(0)
    # Scores of about 1, so that no weight is so large that the others go unseen.
    spreads = [(op.scale**2 * problem.dims.key.size) ** -0.5] + [1.0] * len(types)
    arrays = [
        (rng.standard_normal(x.shape, np.float32) * spread).astype(x.dtype)
        for x, spread in zip(types, spreads)
    ]
    found, expected = (
        jax.jit(x).lower(*types).compile(settings.compiler_options("gpu"))(*arrays)
        for x in (fused, plain)
    )
    for pair in zip(found, expected):
        x, y = (np.asarray(z).astype(np.float32) for z in pair)
        if not np.abs(x - y).max() <= _TOLERANCE * np.abs(y).max():
            raise ArithmeticError("Its results differ from those of plain operations.")
