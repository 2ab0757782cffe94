"""What one device computes from its own slices. Each function defines the op that it takes."""

import itertools
from collections.abc import Callable

import numpy as np

from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, expect
from meshipu.ir.interpreter.arrays import COMBINE, Array, aligned, cast, part_of, run_of, zeros
from meshipu.ir.interpreter.functions import function_of
from meshipu.ir.types import Dim, Dims, union, without

# A variable's new value, from its old one and what is written.
UPDATES: dict[ops.Mode, Callable[[Array, Array], Array]] = {
    ops.Mode.SET: lambda old, given: given,
    ops.Mode.ADD: np.add,
    ops.Mode.SUB: np.subtract,
}


def elementwise(op: ops.Map, instruction: Instruction, *operands: Array) -> Array:
    """16-bit floats are widened, so that the result is rounded only once."""
    result, pairs = instruction.output, zip(operands, instruction.inputs)
    wide = (aligned(cast(x, y.dtype.accumulator), y.dims, result.dims) for x, y in pairs)
    return function_of(op.fn, op.parameters, result.dtype)(*wide)


def reduce(op: ops.Reduce, instruction: Instruction, x: Array) -> Array:
    dims, kept = instruction.inputs[0].dims, instruction.output.dims
    return COMBINE[op.how].reduce(x, tuple(map(dims.index, without(dims, kept))))


def accumulate(op: ops.Accumulate, instruction: Instruction, x: Array, now: Array = None) -> Array:
    """Its operands have one more axis in front, along which lie the micro-batches."""
    if op.how:
        return COMBINE[op.how].reduce(x)
    stack = zeros(instruction.output)
    for part, is_own in zip(x, now):
        stack[is_own] = part
    return stack


def cumsum(op: ops.Cumsum, instruction: Instruction, x: Array) -> Array:
    order = slice(None, None, -1 if op.reverse else 1)
    sums = np.cumsum(np.moveaxis(x, op.position, 0)[order], 0)
    if op.exclusive:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[order], 0, op.position)


def contract(op: ops.Contract, instruction: Instruction, a: Array, b: Array) -> Array:
    dims, dtype = union(*(x.dims for x in instruction.inputs)), instruction.output.dtype
    left, right, result = ([*map(dims.index, x.dims)] for x in instruction.values)
    return np.einsum(cast(a, dtype), left, cast(b, dtype), right, result, optimize=True)


def convolve(op: ops.Convolve, instruction: Instruction, a: Array, b: Array) -> Array:
    """Wherever a response sees the image through a tap, two of the three add to the third."""
    result, dtype, rank = zeros(instruction.output), instruction.output.dtype, len(op.strides)
    image, kernel, response = op.computes.sorted([cast(a, dtype), cast(b, dtype), result])
    batch = list(range(2, image.ndim - rank + 1))
    left, right, made = op.computes.sorted([[*batch, 0], [0, 1], [*batch, 1]])
    places, taps = np.ndindex(response.shape[-1 - rank : -1]), np.ndindex(kernel.shape[:rank])
    for at, tap in itertools.product(places, taps):
        seen = [i * stride - lead + j for i, j, stride, lead in zip(at, tap, op.strides, op.leads)]
        if all(0 <= i < size for i, size in zip(seen, image.shape[-1 - rank :])):
            x, y, z = op.computes.sorted([image[..., *seen, :], kernel[tap], response[..., *at, :]])
            z += np.einsum(x, left, y, right, made)
    return result


def lookup(op: ops.Lookup, instruction: Instruction, table: Array, indices: Array) -> Array:
    table_dims, index_dims, dims = (x.dims for x in instruction.values)
    found, entries = _entries(table_dims, op.dim, aligned(indices, index_dims, dims), dims)
    return np.where(found, table[entries], np.zeros((), table.dtype))


def segment_sum(op: ops.SegmentSum, instruction: Instruction, rows: Array, indices: Array) -> Array:
    row_dims, index_dims, table_dims = (x.dims for x in instruction.values)
    dims, table = union(row_dims, index_dims), zeros(instruction.output)
    found, entries = _entries(table_dims, op.dim, aligned(indices, index_dims, dims), dims)
    np.add.at(table, entries, np.where(found, aligned(rows, row_dims, dims), 0))
    return table


def _entries(table: Dims, dim: Dim, indices: Array, dims: Dims) -> tuple[Array, tuple[Array, ...]]:
    """For each position in `dims`, whether its index is in range, and its entry of a table."""
    found = (indices >= 0) & (indices < dim.size)
    positions = dict(zip(dims, np.indices([x.size for x in dims])))
    return found, tuple(np.where(found, indices, 0) if x == dim else positions[x] for x in table)


def gather(op: ops.Gather, instruction: Instruction, table: Array, indices: Array) -> Array:
    found = (indices >= 0) & (indices < table.shape[op.position])
    expect(found.all(), "A gather is given an index that is out of range.")
    result = zeros(instruction.output)
    for at in np.ndindex(table.shape[: op.batch]):
        result[at] = table[at].take(indices[at], op.position - op.batch)
    return result


def scatter(op: ops.Scatter, instruction: Instruction, rows: Array, indices: Array) -> Array:
    result = zeros(instruction.output)
    for at in np.ndindex(indices.shape[: op.batch]):
        result[at] = update_rows(np.add, result[at], rows[at], indices[at])
    return result


def overwrite(
    op: ops.Overwrite, instruction: Instruction, table: Array, rows: Array, indices: Array
) -> Array:
    result = table.copy()
    for at, index in np.ndenumerate(indices):
        if 0 <= index < table.shape[indices.ndim]:
            result[(*at, index)] = rows[at]
    return result


def update_rows(
    update: Callable[[Array, Array], Array], table: Array, rows: Array, indices: Array
) -> Array:
    """A copy of `table` that is updated by each row in turn, unless its index is negative."""
    table = table.copy()
    for at, index in np.ndenumerate(indices):
        if index >= 0:
            table[index] = update(table[index], rows[at])
    return table


def top_k(op: ops.TopK, instruction: Instruction, keys: Array) -> Array:
    # Inverting the bits reverses the order, and cannot overflow.
    ranking = np.argsort(~np.moveaxis(keys, op.position, -1), kind="stable")
    return ranking[..., : instruction.output.shape[-1]]


def check_range(op: ops.CheckRange, instruction: Instruction, indices: Array) -> Array:
    bad = indices[(indices < op.lowest) | (indices >= op.size)]
    if bad.size:
        raise UserError(op.complaint(bad[0]))
    return indices


def arrange(op: ops.Arrange, instruction: Instruction, x: Array) -> Array:
    operand, result = instruction.values
    return np.broadcast_to(aligned(x, operand.dims, result.dims), result.shape)


def window(op: ops.Window, instruction: Instruction, *operands: Array) -> Array:
    result = zeros(instruction.output)
    for operand, source, length, target in op.copies:
        run = run_of(operands[operand], op.position, source, length)
        run_of(result, op.position, target, length)[...] = run
    return result


def split(op: ops.Split, instruction: Instruction, x: Array, coordinate: Array) -> Array:
    whole, _, result = instruction.values
    (dim,) = without(result.dims, whole.dims)
    return part_of(x, result.dims.index(dim), dim.local, int(coordinate))
