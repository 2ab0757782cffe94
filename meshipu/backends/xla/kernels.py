"""The JAX operations for each instruction that a device computes alone."""

import functools
from collections.abc import Callable, Sequence
from typing import assert_never

import jax
from jax import Array, lax
from jax import numpy as jnp

from meshipu.backends.xla.elementwise import function_of
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Dims, DType, Value, among, without

_REDUCTIONS = {"sum": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}
# By default a GPU would multiply float32 as TF32, and a TPU as bfloat16.
EXACT = lax.Precision.HIGHEST


def emit_kernel(instruction: Instruction, op: ops.AnyKernel, *operands: Array) -> Array:
    result = instruction.output
    match op:
        case ops.Iota():
            return lax.iota(jnp.int32, result.size)
        case ops.Map():
            function = function_of(op.fn, op.parameters, result.dtype)
            return elementwise(instruction, function, operands)
        case ops.Reduce():
            dims = instruction.inputs[0].dims
            return _REDUCTIONS[op.how](operands[0], [*map(dims.index, without(dims, result.dims))])
        case ops.Contract():
            return _contract(instruction, *operands)
        case ops.Convolve():
            return _convolve(instruction, op, *(cast(x, result.dtype) for x in operands))
        case ops.Cumsum():
            return _cumsum(op, *operands)
        case ops.Gather():
            return _gather(instruction, op, *operands)
        case ops.Overwrite():
            return _with_rows(lax.scatter, *operands, batch=operands[2].ndim)
        case ops.Scatter():
            return add_rows(zeros(result), operands[0], operands[1], op.batch)
        case ops.TopK():
            (keys,), count = operands, result.shape[-1]
            if count == 1:
                return lax.argmax(keys, keys.ndim - 1, jnp.int32)[..., None]
            return lax.top_k(keys, count)[1]
        case ops.Arrange():
            return arranged(operands[0], instruction.inputs[0].dims, result.dims)
        case ops.Reshape():
            return lax.reshape(operands[0], result.shape)
        case ops.Split():
            (dim,) = without(result.dims, instruction.inputs[0].dims)
            (x, coordinate), position = operands, result.dims.index(dim)
            x = resized(
                x, position, dim.local * dim.parts // instruction.inputs[0].dims[position].parts
            )
            return lax.dynamic_slice_in_dim(x, coordinate * dim.local, dim.local, position)
        case ops.Window():
            return _window(result, op, operands)
        case _:
            assert_never(op)


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype == dtype.value else lax.convert_element_type(x, dtype.value)


def zeros(value: Value) -> Array:
    return lax.full(value.shape, 0, value.dtype.value)


def arranged(x: Array, dims: Dims, target: Dims) -> Array:
    """Transposes and broadcasts `x`, which has `dims`."""
    order = among(target, dims)
    if order != dims:
        x = lax.transpose(x, [*map(dims.index, order)])
    if order == target:
        return x
    return lax.broadcast_in_dim(x, [dim.local for dim in target], [*map(target.index, order)])


def resized(x: Array, position: int, length: int) -> Array:
    """Cuts one axis short, or fills it up with zeros."""
    extra = length - x.shape[position]
    if extra <= 0:
        return lax.slice_in_dim(x, 0, length, axis=position) if extra else x
    return lax.pad(x, x.dtype.type(0), [(0, extra * (i == position), 0) for i in range(x.ndim)])


def add_rows(table: Array, rows: Array, indices: Array, batch: int = 0) -> Array:
    """Adds each row where its index says, unless that is negative."""
    return _with_rows(lax.scatter_add, table, rows, indices, batch=batch)


def _with_rows(scatter: Callable[..., Array], *operands: Array, batch: int) -> Array:
    table, rows, indices = operands
    leading = tuple(range(batch))
    numbers = lax.ScatterDimensionNumbers(
        tuple(range(indices.ndim, rows.ndim)), (batch,), (batch,), leading, leading
    )
    return scatter(table, indices[..., None], rows, numbers, mode="drop")


def elementwise(
    instruction: Instruction, function: Callable[..., Array], operands: Sequence[Array]
) -> Array:
    """16-bit floats are widened, so that the result is rounded only once."""
    result = instruction.output
    wide = (
        arranged(cast(x, value.dtype.accumulator), value.dims, result.dims if value.dims else ())
        for x, value in zip(operands, instruction.inputs)
    )
    return cast(function(*wide), result.dtype)


def _contract(instruction: Instruction, a: Array, b: Array) -> Array:
    left, right, result = (x.dims for x in instruction.values)
    shared, dtype = among(left, right), instruction.output.dtype
    batch, summed = among(shared, result), without(shared, result)
    if not (a.dtype == b.dtype and instruction.inputs[0].dtype.accumulator == dtype):
        a, b = cast(a, dtype), cast(b, dtype)
    pairs = [([*map(left.index, dims)], [*map(right.index, dims)]) for dims in (summed, batch)]
    product = lax.dot_general(a, b, (pairs[0], pairs[1]), EXACT, dtype.value)
    return arranged(product, (*batch, *without(left, shared), *without(right, shared)), result)


def padding_of(instruction: Instruction, op: ops.Convolve) -> list[tuple[int, int]]:
    """The zeros before and after the image, along each dimension of space. Below 0, it is cut."""
    image, kernel, response = (x.shape for x in op.computes.sorted(instruction.values))
    space = slice(-len(op.strides) - 1, -1)
    extents = zip(image[space], response[space], kernel, op.strides, op.leads)
    return [(lead, (n - 1) * step + taps - size - lead) for size, n, taps, step, lead in extents]


def _convolve(instruction: Instruction, op: ops.Convolve, a: Array, b: Array) -> Array:
    """Each gradient is the transpose of the convolution, which is linear in both operands."""
    image, _, response = op.computes.sorted(instruction.values)
    rank, padding = len(op.strides), padding_of(instruction, op)
    space = "DHW"[-rank:]
    names = f"N{space}C", f"{space}IO", f"N{space}C"

    def respond(x: Array, taps: Array) -> Array:
        x = x.reshape(-1, *image.shape[-rank - 1 :])
        y = lax.conv_general_dilated(
            x, taps, op.strides, padding, dimension_numbers=names, precision=EXACT
        )
        return y.reshape(response.shape)

    like = jax.ShapeDtypeStruct(instruction.output.shape, a.dtype)
    if op.computes == ops.Role.IMAGE:
        return jax.linear_transpose(functools.partial(respond, taps=b), like)(a)[0]
    if op.computes == ops.Role.FILTER:
        return jax.linear_transpose(functools.partial(respond, a), like)(b)[0]
    return respond(a, b)


def _cumsum(op: ops.Cumsum, x: Array) -> Array:
    if op.exclusive:
        shift = (-1, 1, 0) if op.reverse else (1, -1, 0)
        padding = [shift if i == op.position else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, x.dtype.type(0), padding)
    return lax.cumsum(x, op.position, op.reverse)


def _gather(instruction: Instruction, op: ops.Gather, table: Array, indices: Array) -> Array:
    leading, picked = tuple(range(op.batch)), indices.ndim - op.batch
    kept = (*range(op.batch, op.position), *range(op.position + picked, table.ndim + picked - 1))
    numbers = lax.GatherDimensionNumbers(kept, (op.position,), (op.position,), leading, leading)
    sizes = [1 if i in (*leading, op.position) else n for i, n in enumerate(table.shape)]
    return lax.gather(table, indices[..., None], numbers, sizes, mode="promise_in_bounds")


def _window(result: Value, op: ops.Window, operands: Sequence[Array]) -> Array:
    position, runs = op.position, []
    ends = [copy.target for copy in op.copies] + [result.shape[position]]
    if ends[0] or not op.copies:
        runs.append(resized(zeros(result), position, ends[0]))
    for (operand, source, length, target), end in zip(op.copies, ends[1:]):
        run = lax.slice_in_dim(operands[operand], source, source + length, axis=position)
        runs.append(resized(run, position, end - target))
    return lax.concatenate(runs, position)
