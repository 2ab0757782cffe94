"""The TensorFlow ops for each instruction that a device computes alone."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.engine.convolution import convolve
from meshipu.plan.program import Dims, Instruction, Value, among, without
from meshipu.runtime import random, slicing
from meshipu.runtime.functions import Tensor

_REDUCTIONS = {"sum": tf.reduce_sum, "max": tf.reduce_max, "min": tf.reduce_min}


def constant(value: Value) -> Tensor:
    if value.dtype == "string":
        return tf.constant(value.literal, tf.string)
    return tf.constant(np.array(value.literal).astype(tf.as_dtype(value.dtype).as_numpy_dtype))


def _shaped(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape.as_list() == list(shape) else tf.reshape(x, tf.constant(shape, tf.int64))


def _extent(dims: Dims) -> int:
    return math.prod(dim.local for dim in dims)


def _aligned(x: Tensor, dims: Dims, target: Dims) -> Tensor:
    """Transposes `x` and inserts dimensions of size 1, so that it broadcasts to `target`."""
    if not dims:
        return x
    order = among(target, dims)
    moving = [dim for dim in dims if dim.local > 1]
    if moving != [dim for dim in order if dim.local > 1]:
        x = tf.transpose(x, [dims.index(dim) for dim in order])
    return _shaped(x, [dim.local if dim in dims else 1 for dim in target[target.index(order[0]) :]])


def _too_ragged(operands: Sequence[Value], result: Value) -> bool:
    """TensorFlow broadcasts over at most five runs of dimensions that behave alike."""
    patterns = (tuple(dim in x.dims for x in operands) for dim in result.dims if dim.local > 1)
    return len(list(itertools.groupby(patterns))) > 5


def _broadcast(x: Tensor, value: Value, result: Value) -> Tensor:
    """Brings `x`, the tensor of `value`, to the shape of `result`."""
    x = _aligned(x, value.dims, result.dims)
    if value.size != result.size and not _too_ragged([value], result):
        return tf.broadcast_to(x, result.shape)
    for position, dim in enumerate(result.dims):
        if dim not in value.dims and dim.local > 1:
            x = tf.tile(tf.reshape(x, [_extent(result.dims[:position]), -1]), [1, dim.local])
    return _shaped(x, result.shape)


def _sort_key(x: Tensor, dtype: Any) -> Tensor:
    """Integers in the order of `x`, with NaN above everything and the two zeros equal."""
    if x.dtype == tf.uint64:
        return tf.bitwise.bitwise_xor(tf.bitcast(x, dtype), dtype.min)
    if not x.dtype.is_floating:
        return tf.cast(x, dtype)
    x = x if x.dtype == tf.float64 else tf.cast(x, tf.float32)
    magnitude = tf.bitwise.bitwise_and(tf.bitcast(x, dtype), dtype.max)
    signed = tf.where_v2(tf.bitcast(x, dtype) < 0, -magnitude, magnitude)
    return tf.where_v2(tf.math.is_nan(x), tf.constant(dtype.max, dtype), signed)


def _extremum(how: str, a: Tensor, b: Tensor) -> Tensor:
    """Keeps a NaN, which XLA's own maximum, and so its ReLU, would lose."""
    return tf.where_v2((a > b if how == "max" else a < b) | tf.not_equal(a, a), a, b)


@functools.cache
def _raw_op(name: str) -> tuple[Callable[..., Tensor], tuple[str, ...]]:
    function = getattr(tf.raw_ops, name)
    return function, tuple(inspect.signature(function).parameters)


def _map(instruction: Instruction, *operands: Tensor, compiled: bool = False) -> Tensor:
    result, attrs = instruction.output, dict(instruction.attrs)
    xs = [_aligned(x, value.dims, result.dims) for x, value in zip(operands, instruction.inputs)]
    if _too_ragged(instruction.inputs, result):
        xs = [_broadcast(x, value, result) for x, value in zip(operands, instruction.inputs)]
    match attrs.pop("op"):
        case "Cast":
            y = tf.cast(xs[0], result.dtype)
        case "Maximum" | "Minimum" as op if compiled:
            y = _extremum(op[:3].lower(), *xs)
        case "Relu" if compiled:
            y = tf.where_v2(xs[0] <= 0, tf.zeros([], result.dtype), xs[0])
        case "SortKey":
            y = _sort_key(xs[0], tf.as_dtype(result.dtype))
        case "FoldKey":
            y = random.fold(*xs)
        case "Random":
            y = random.draw(attrs["distribution"], xs[0], xs[1:], attrs["sizes"], result.dtype)
        case name:
            function, parameters = _raw_op(name)
            y = function(**dict(zip(parameters, xs)), **attrs)
    return _shaped(y, result.shape)


def _reduce(instruction: Instruction, x: Tensor, compiled: bool = False) -> Tensor:
    how, dims, kept = instruction.attrs["how"], instruction.inputs[0].dims, instruction.output.dims
    if compiled and how != "sum":
        places = [[slice(None)] if dim in kept else range(dim.local) for dim in dims]
        entries = [x[place] for place in itertools.product(*places)]
        return functools.reduce(functools.partial(_extremum, how), entries)
    # TensorFlow is several times slower at reducing dimensions that lie apart in one go.
    runs = itertools.groupby(range(len(dims)), key=lambda position: dims[position] in kept)
    for axes in reversed([list(run) for is_kept, run in runs if not is_kept]):
        x = _REDUCTIONS[how](x, axes)
    return x


def contract(
    instruction: Instruction, *operands: Tensor, product: Callable[..., Tensor] = tf.matmul
) -> Tensor:
    """Each operand is `[batch..., free..., summed...]` or `[batch..., summed..., free...]`."""
    left, right = (value.dims for value in instruction.inputs)
    result = instruction.output
    batch, summed = among(among(left, right), result.dims), without(left, result.dims)
    leading = [_extent(batch)] if _extent(batch) > 1 else []
    matrices, sums_last = [], []
    for x, dims in zip(operands, (left, right)):
        sizes = [_extent(without(dims, (*batch, *summed))), _extent(summed)]
        sums_last.append(dims[-1] in summed)
        x = tf.cast(x, result.dtype)
        matrices.append(_shaped(x, leading + (sizes if sums_last[-1] else sizes[::-1])))
    return _shaped(product(*matrices, not sums_last[0], sums_last[1]), result.shape)


def _gather(instruction: Instruction, table: Tensor, indices: Tensor) -> Tensor:
    position, batch = instruction.attrs["position"], instruction.attrs["batch"]
    return tf.raw_ops.GatherV2(params=table, indices=indices, axis=position, batch_dims=batch)


def _scatter(instruction: Instruction, rows: Tensor, indices: Tensor) -> Tensor:
    """Rows are `[batch..., summed..., rest...]`. Those with a negative index are dropped."""
    result, batch = instruction.output, instruction.attrs["batch"]
    groups, length = _extent(result.dims[:batch]), result.dims[batch].local
    indices = tf.reshape(indices, [groups, -1])
    if groups > 1:
        indices = tf.where_v2(indices < 0, -1, indices + tf.range(groups)[:, None] * length)
    rows = tf.reshape(rows, [groups, -1, _extent(result.dims[batch + 1 :])])
    return _shaped(tf.math.unsorted_segment_sum(rows, indices, groups * length), result.shape)


def _split(instruction: Instruction, x: Tensor, coordinate: Tensor) -> Tensor:
    before, after = instruction.inputs[0].dims, instruction.output.dims
    changed = [new if new != old else None for old, new in zip(before, after)]
    if any(dim and dim.padded for dim in changed):
        x = tf.pad(x, [[0, dim.local * dim.parts - dim.size if dim else 0] for dim in changed])
    begin = coordinate * tf.constant([dim.local if dim else 0 for dim in changed])
    return tf.slice(x, begin, instruction.output.shape)


def _window(instruction: Instruction, *operands: Tensor) -> Tensor:
    result, position = instruction.output, instruction.attrs["position"]
    runs = []
    for piece in instruction.attrs["pieces"]:
        x, shape = operands[piece.operand], instruction.inputs[piece.operand].shape
        runs.append((piece, slicing.run_of(x, shape, position, piece.source, piece.length)))
    return slicing.splice(runs, result.shape, position, result.dtype)


def _cumsum(instruction: Instruction, x: Tensor) -> Tensor:
    attrs = instruction.attrs
    return tf.cumsum(x, attrs["position"], attrs["exclusive"], attrs["reverse"])


def _top_k(instruction: Instruction, keys: Tensor) -> Tensor:
    return tf.math.top_k(keys, instruction.output.shape[-1]).indices


KERNELS: dict[str, Callable[..., Tensor]] = {
    "arrange": lambda instruction, x: _broadcast(x, instruction.inputs[0], instruction.output),
    "call": lambda instruction, *operands: instruction.attrs["function"](instruction, *operands),
    "contract": contract,
    "conv": convolve,
    "conv_filter": convolve,
    "conv_input": convolve,
    "cumsum": _cumsum,
    "gather": _gather,
    "iota": lambda instruction: tf.range(instruction.output.size),
    "map": _map,
    "reduce": _reduce,
    "reshape": lambda instruction, x: _shaped(x, instruction.output.shape),
    "scatter": _scatter,
    "split": _split,
    "top_k": _top_k,
    "window": _window,
}

COMPILED_KERNELS = KERNELS | {
    kind: functools.partial(KERNELS[kind], compiled=True) for kind in ("map", "reduce")
}
