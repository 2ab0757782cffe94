"""Operations that only move entries."""

import itertools
from collections.abc import Sequence
from typing import Any

from meshipu.errors import UserError
from meshipu.ir.ops import Copy
from meshipu.ir.types import Dim, Value, without
from meshipu.named.translation import Translation, dim_of, dims_of


def unchanged(t: Translation, op: Any) -> Value:
    x = op.inputs[0]
    if lost := without(dims_of(x), dims_of(op.outputs[0])):
        raise UserError(
            f"Operation {op.name!r} broadcasts to a shape without dimension {lost[0].name!r} "
            f"of size {lost[0].size}. Keep the dimension, or reduce over it first."
        )
    return t.value(x)


def last_inputs(t: Translation, op: Any) -> Sequence[Value]:
    return t.operands(op)[-len(op.outputs) :]


def reshape(t: Translation, op: Any) -> Value:
    return t.regroup(t.operands(op)[0], dims_of(op.inputs[0]), dims_of(op.outputs[0]))


def take_slice(t: Translation, op: Any) -> Value:
    dim, size = dims_of(op.inputs[0])[op._axis], op._slice_dim.size
    if not 0 <= op._begin <= op._begin + size <= dim.size:
        raise UserError(
            f"Operation {op.name!r} takes {size} entries from {op._begin} of dimension "
            f"{dim.name!r}, which has only {dim.size}."
        )
    return t.resize(t.operands(op)[0], dim, size, op._begin)


def pad(t: Translation, op: Any) -> Value:
    if min(op._paddings) < 0:
        raise UserError(f"Operation {op.name!r} pads by {op._paddings}. To crop, use mtf.slice.")
    dim = dims_of(op.inputs[0])[op._axis]
    return t.resize(t.operands(op)[0], dim, op._output_dim.size, -op._paddings[0])


def split(t: Translation, op: Any) -> Sequence[Value]:
    (x,), dim, sizes = t.operands(op), dim_of(op._split_dim), op._output_sizes
    starts = itertools.accumulate(sizes, initial=0)
    return [t.resize(x, dim, size, start) for size, start in zip(sizes, starts)]


def unstack(t: Translation, op: Any) -> Sequence[Value]:
    (x,), dim = t.operands(op), dim_of(op._dim)
    rows = [t.resize(x, dim, 1, start) for start in range(dim.size)]
    return [t.reshape(row, without(row.dims, [Dim(dim.name, 1)])) for row in rows]


def concat(t: Translation, op: Any) -> Value:
    return _join(t, op, t.operands(op), [dims_of(x)[op._axis] for x in op.inputs])


def stack(t: Translation, op: Any) -> Value:
    one = Dim(op._new_dim.name, 1)
    rows = [t.reshape(x, (one, *x.dims)) for x in t.operands(op)]
    return _join(t, op, rows, [one] * len(rows))


def _join(t: Translation, op: Any, operands: Sequence[Value], along: Sequence[Dim]) -> Value:
    dims = dims_of(op.outputs[0])
    starts = itertools.accumulate((dim.size for dim in along), initial=0)
    copies = [Copy(i, 0, dim.size, start) for i, (dim, start) in enumerate(zip(along, starts))]
    target = next(dim for dim in dims if dim.name == along[0].name)
    return t.window(operands, (*along, target), dims, copies)


def shift(t: Translation, op: Any) -> Value:
    (x,), dim = t.operands(op), dim_of(op._dim)
    if not op._wrap:
        return t.resize(x, dim, dim.size, -op._offset)
    offset = op._offset % dim.size
    copies = [Copy(0, dim.size - offset, offset, 0), Copy(0, 0, dim.size - offset, offset)]
    return t.window([x], (dim, dim), dims_of(op.outputs[0]), copies)
