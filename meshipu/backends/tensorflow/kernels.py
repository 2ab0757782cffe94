"""The TensorFlow ops for each instruction that a device computes alone."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, assert_never

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.convolution import convolve
from meshipu.backends.tensorflow.products import Products
from meshipu.compat.internals.graphs import create_op
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Dims, DType, Value, among, without
from meshipu.runtime import random, slicing
from meshipu.runtime.elementwise import OP_TYPES
from meshipu.runtime.functions import Tensor

_REDUCTIONS = {"sum": tf.reduce_sum, "max": tf.reduce_max, "min": tf.reduce_min}


def emit_kernel(
    instruction: Instruction,
    op: ops.AnyKernel,
    operands: Sequence[Tensor],
    products: Products,
    compiled: bool,
) -> Tensor:
    """Adds the ops of one instruction. `compiled` says that XLA is going to compile them."""
    result = instruction.output
    match op:
        case ops.Iota():
            return tf.range(result.size)
        case ops.Map():
            return _map(instruction, op, operands, compiled)
        case ops.Reduce():
            return _reduce(instruction, op.how, operands[0], compiled)
        case ops.Contract():
            return _contract(instruction, operands, products)
        case ops.Convolve():
            return convolve(instruction, op, operands, products.onednn)
        case ops.Cumsum():
            return tf.cumsum(operands[0], op.position, op.exclusive, op.reverse)
        case ops.Gather():
            table, indices = operands
            return tf.raw_ops.GatherV2(
                params=table, indices=indices, axis=op.position, batch_dims=op.batch
            )
        case ops.Scatter():
            return _scatter(result, op.batch, *operands)
        case ops.Overwrite():
            return _overwrite(instruction.inputs[2], result, *operands)
        case ops.TopK():
            return tf.math.top_k(operands[0], result.shape[-1]).indices
        case ops.Arrange():
            return _broadcast(operands[0], instruction.inputs[0], result)
        case ops.Reshape():
            return _shaped(operands[0], result.shape)
        case ops.Split():
            return _split(instruction, *operands)
        case ops.Window():
            return _window(instruction, op, *operands)
        case _:
            assert_never(op)


def constant(value: Value) -> Tensor:
    if value.dtype == DType.STRING:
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


def _extremum(is_maximum: bool, a: Tensor, b: Tensor) -> Tensor:
    """Keeps a NaN, which XLA's own maximum, and so its ReLU, would lose."""
    return tf.where_v2((a > b if is_maximum else a < b) | tf.not_equal(a, a), a, b)


@functools.cache
def _raw_op(fn: Fn) -> tuple[Callable[..., Tensor], tuple[str, ...]]:
    function = vars(tf.raw_ops)[OP_TYPES[fn]]
    return function, tuple(inspect.signature(function).parameters)


def _map(
    instruction: Instruction, op: ops.Map, operands: Sequence[Tensor], compiled: bool
) -> Tensor:
    result = instruction.output
    xs = [_aligned(x, value.dims, result.dims) for x, value in zip(operands, instruction.inputs)]
    if _too_ragged(instruction.inputs, result):
        xs = [_broadcast(x, value, result) for x, value in zip(operands, instruction.inputs)]
    match op.fn:
        case Fn.CAST:
            y = tf.cast(xs[0], result.dtype)
        case Fn.MAXIMUM | Fn.MINIMUM if compiled:
            y = _extremum(op.fn == Fn.MAXIMUM, *xs)
        case Fn.RELU if compiled:
            y = tf.where_v2(xs[0] <= 0, tf.zeros([], result.dtype), xs[0])
        case Fn.SORT_KEY:
            y = _sort_key(xs[0], tf.as_dtype(result.dtype))
        case Fn.FOLD_KEY:
            y = random.fold(*xs)
        case fn if fn.is_random:
            distribution, sizes = fn.label.removeprefix("random_"), list(map(int, op.parameters))
            y = random.draw(distribution, xs[0], xs[1:], sizes, result.dtype)
        case fn if result.dtype.is_float and not op.parameters:
            # These are most of a model's ops, and need nothing that a wrapper does.
            y = create_op(OP_TYPES[fn], xs, {}, OP_TYPES[fn]).outputs[0]
        case fn:
            function, names = _raw_op(fn)
            y = function(**dict(zip(names, [*xs, *op.parameters])))
    return _shaped(y, result.shape)


def _reduce(instruction: Instruction, how: ops.Reduction, x: Tensor, compiled: bool) -> Tensor:
    dims, kept = instruction.inputs[0].dims, instruction.output.dims
    if compiled and how != ops.Reduction.SUM:
        places = [[slice(None)] if dim in kept else range(dim.local) for dim in dims]
        entries = [x[place] for place in itertools.product(*places)]
        return functools.reduce(functools.partial(_extremum, how == ops.Reduction.MAX), entries)
    # TensorFlow is several times slower at reducing dimensions that lie apart in one go.
    runs = itertools.groupby(range(len(dims)), key=lambda position: dims[position] in kept)
    for axes in reversed([list(run) for is_kept, run in runs if not is_kept]):
        x = _REDUCTIONS[how](x, axes)
    return x


def _contract(instruction: Instruction, operands: Sequence[Tensor], products: Products) -> Tensor:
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
    return _shaped(
        products.multiply(matrices[0], matrices[1], not sums_last[0], sums_last[1]), result.shape
    )


def _scatter(result: Value, batch: int, rows: Tensor, indices: Tensor) -> Tensor:
    groups, length = _extent(result.dims[:batch]), result.dims[batch].local
    indices = tf.reshape(indices, [groups, -1])
    if groups > 1:
        indices = tf.where_v2(indices < 0, -1, indices + tf.range(groups)[:, None] * length)
    rows = tf.reshape(rows, [groups, -1, _extent(result.dims[batch + 1 :])])
    return _shaped(tf.math.unsorted_segment_sum(rows, indices, groups * length), result.shape)


def _overwrite(at: Value, result: Value, table: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    """Of TensorFlow's scatters only this one works in place, so the old rows are subtracted."""
    length, indices = result.shape[len(at.dims)], tf.reshape(indices, [-1, 1])
    inside = tf.clip_by_value(indices, 0, length - 1)
    places = inside + np.arange(at.size)[:, None] * length
    flat, is_kept = tf.reshape(table, [at.size * length, -1]), tf.equal(inside, indices)
    for terms in (-tf.gather_nd(flat, places), tf.reshape(rows, [at.size, -1])):
        terms = tf.where_v2(is_kept, terms, tf.zeros([], result.dtype))
        flat = tf.raw_ops.ScatterNdNonAliasingAdd(input=flat, indices=places, updates=terms)
    return _shaped(flat, result.shape)


def _split(instruction: Instruction, x: Tensor, coordinate: Tensor) -> Tensor:
    before, after = instruction.inputs[0].dims, instruction.output.dims
    position = [old != new for old, new in zip(before, after)].index(True)
    old, new = before[position], after[position]
    x = slicing.extend(x, len(after), position, new.local * new.parts // old.parts - old.local)
    begin = coordinate * tf.constant([dim.local * (dim is new) for dim in after])
    return tf.slice(x, begin, instruction.output.shape)


def _window(instruction: Instruction, op: ops.Window, *operands: Tensor) -> Tensor:
    result, position = instruction.output, op.position
    runs = []
    for copy in op.copies:
        x, shape = operands[copy.operand], instruction.inputs[copy.operand].shape
        runs.append((copy, slicing.run_of(x, shape, position, copy.source, copy.length)))
    return slicing.splice(runs, result.shape, position, result.dtype)
