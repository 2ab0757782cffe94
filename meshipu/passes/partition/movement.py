"""Rules for instructions that only move entries."""

import itertools
import operator
from collections.abc import Sequence

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.ops import Copy
from meshipu.ir.types import Dim, Dims, Value
from meshipu.passes.partition.partitioner import Partitioner
from meshipu.passes.partition.sharding import Placement


def arrange(p: Partitioner, instruction: Instruction) -> Value:
    """Broadcasts. A mere transposition waits for a consumer that cares about the order."""
    (x,), result = instruction.inputs, instruction.output
    if len(x.dims) == len(result.dims):
        return _settled(p, x)
    placement = p.place(result)
    return p.arrange(p.fetch(x, placement), tuple(placement.values()))


def rename(p: Partitioner, instruction: Instruction) -> Value:
    """Changes names and leaves the entries where they are."""
    (whole,), result = instruction.inputs, instruction.output
    names = dict(zip(whole.dims, result.dims))
    x = _settled(p, whole)
    return p.reshape(x, tuple(dim._replace(name=names[dim.whole].name) for dim in x.dims))


def reshape(p: Partitioner, instruction: Instruction) -> Value:
    """Keeps every split that cuts the flattened tensor at the same places before and after."""
    (whole,), new = instruction.inputs, instruction.output.dims
    x, wanted = _settled(p, whole), p.place(instruction.output)
    held = {dim.whole: dim for dim in x.dims}
    old = tuple(held[dim] for dim in whole.dims)
    placement = {dim: dim for dim in whole.dims}
    carried: dict[Dim, Dim] = {}
    for position, dim in enumerate(old):
        if not dim.axes:
            continue
        # A split that the result cannot inherit may move to a dimension from which it can.
        spare = [i for i, d in enumerate(old) if not d.axes and placement[d] == d]
        for source in (position, *spare):
            candidate = old[source]._replace(axes=dim.axes, parts=dim.parts)
            heirs = [d for d in _heirs(candidate, old[:source], new, wanted) if d not in carried]
            if heirs and (source == position or wanted[heirs[0]].axes == dim.axes):
                placement[candidate.whole] = candidate
                carried[heirs[0]] = heirs[0]._replace(axes=dim.axes, parts=dim.parts)
                break
    if set(placement.values()) != set(x.dims):
        x = p.move(x, placement, whole.dtype)
    x = p.arrange(x, tuple(placement.values()))
    return p.reshape(x, tuple(carried.get(dim, dim) for dim in new))


def _settled(p: Partitioner, whole: Value) -> Value:
    x = p.peek(whole)
    return p.unfinished(whole) or (p.fetch(whole) if x.partial else x)


def _heirs(dim: Dim, before: Dims, new: Dims, wanted: Placement) -> list[Dim]:
    """The new dimensions whose split would equal that of `dim`, those on its axes first."""
    outer = _strides(before)[-1]
    heirs = [
        heir
        for heir, start in zip(new, _strides(new))
        if start == outer and (heir.size == dim.size or not (dim.padded or heir.size % dim.parts))
    ]
    return sorted(heirs, key=lambda heir: wanted[heir].axes != dim.axes)


def _strides(dims: Dims) -> list[int]:
    return list(itertools.accumulate((dim.size for dim in dims), operator.mul, initial=1))


def window(p: Partitioner, instruction: Instruction, op: ops.Window) -> Value:
    """Slices, pads, joins or shifts. Along a split dimension, sends only what changes device."""
    position, copies = op.position, op.copies
    cut = [x.dims[position] for x in (*instruction.inputs, instruction.output)]
    held = [dim for x in instruction.inputs for dim in p.peek(x).dims if dim.whole in cut]
    whole = () if any(dim.axes for dim in held) else cut
    inputs = [p.exact(x, p.place(x, whole=whole)) for x in instruction.inputs]
    dims = tuple(p.place(instruction.output, whole=whole).values())
    return assemble(p, inputs, dims, position, copies)


def assemble(
    p: Partitioner, inputs: Sequence[Value], dims: Dims, position: int, copies: Sequence[Copy]
) -> Value:
    """Builds a local value from `copies`, which count entries of the whole dimensions."""
    target = dims[position]
    if not target.axes:
        return p.emit(ops.Window(position, tuple(copies)), inputs, dims)
    routes: list[list[tuple[int, Copy]]] = [[] for _ in range(target.parts)]
    for operand, source, length, start in copies:
        stride = inputs[operand].dims[position].local
        while length:
            (sender, begin), (receiver, end) = divmod(source, stride), divmod(start, target.local)
            count = min(length, stride - begin, target.local - end)
            routes[receiver].append((sender, Copy(operand, begin, count, end)))
            source, length, start = source + count, length - count, start + count
    table = tuple(map(tuple, routes))
    return p.emit(ops.Exchange(target.axes, position, table), inputs, dims)
