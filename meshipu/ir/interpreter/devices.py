"""How a tensor lies on the devices of a mesh, and what each gets when they meet."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, expect
from meshipu.ir.interpreter.arrays import COMBINE, Array, Slices, cast, part_of, run_of, zeros
from meshipu.ir.layout import Mesh
from meshipu.ir.types import Value, split_position

C = TypeVar("C", bound=ops.Collective)


def cut(whole: Array, value: Value, mesh: Mesh) -> Slices:
    """Each device's slice of a whole array."""
    slices = [cast(whole, value.dtype)] * mesh.size
    for position, dim in enumerate(value.dims):
        if dim.axes:
            numbers = mesh.positions(dim.axes)
            slices = [part_of(x, position, dim.local, n) for x, n in zip(slices, numbers)]
    return slices


def join(slices: Slices, value: Value, mesh: Mesh) -> Array:
    """The whole array. Along each mesh axis, the slices are its parts, its terms or its copies."""
    splits = {dim.axes: (position, dim.size) for position, dim in enumerate(value.dims) if dim.axes}
    for axes in (*splits, *((axis,) for axis in value.partial)):
        groups = ([slices[n] for n in group] for group in mesh.groups(axes))
        slices = [_concatenate(x, *splits[axes]) if axes in splits else sum(x) for x in groups]
        mesh = Mesh(tuple(other for other in mesh.axes if other[0] not in axes))
    whole, *copies = slices
    agree = all(np.array_equal(whole, x, equal_nan=whole.dtype != object) for x in copies)
    expect(agree, "Devices that hold the same entries of a value disagree about them.")
    return whole


def meet(
    collective: Callable[[C, Value, Value, Slices], Slices],
    op: C,
    instruction: Instruction,
    inputs: Sequence[Slices],
    mesh: Mesh,
) -> list[Slices]:
    """Applies a `collective` to each operand, in each group of devices."""
    outputs: list[Slices] = []
    for x, result, slices in zip(instruction.inputs, instruction.outputs, inputs):
        received: dict[int, Array] = {}
        for group in _groups(op, mesh):
            received.update(zip(group, collective(op, x, result, [slices[n] for n in group])))
        outputs.append([received[n] for n in range(mesh.size)])
    return outputs


def all_reduce(op: ops.AllReduce, x: Value, result: Value, offered: Slices) -> Slices:
    return [COMBINE[op.how].reduce(offered)] * len(offered)


def reduce_scatter(op: ops.ReduceScatter, x: Value, result: Value, offered: Slices) -> Slices:
    return _deal(np.add.reduce(offered), result, op.axes, len(offered))


def all_gather(op: ops.AllGather, x: Value, result: Value, offered: Slices) -> Slices:
    return [_gather(offered, x, op.axes)] * len(offered)


def all_to_all(op: ops.AllToAll, x: Value, result: Value, offered: Slices) -> Slices:
    return _deal(_gather(offered, x, op.axes), result, op.axes, len(offered))


def exchange(
    op: ops.Exchange, instruction: Instruction, inputs: Sequence[Slices], mesh: Mesh
) -> Slices:
    results = [zeros(instruction.output) for _ in range(mesh.size)]
    for group in _groups(op, mesh):
        for receiver, route in zip(group, op.routes):
            for sender, (operand, source, length, target) in route:
                run = run_of(inputs[operand][group[sender]], op.position, source, length)
                run_of(results[receiver], op.position, target, length)[...] = run
    return results


def _groups(op: ops.Collective, mesh: Mesh) -> list[list[int]]:
    groups = mesh.groups(op.axes)
    size = op.group_size or len(groups[0])
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _concatenate(parts: Slices, position: int, length: int) -> Array:
    """Joins the parts of a dimension, and drops the padding beyond `length`."""
    return run_of(np.concatenate(parts, position), position, 0, length)


def _gather(parts: Slices, x: Value, axes: tuple[str, ...]) -> Array:
    """Joins the dimension of `x` that `axes` split."""
    position = split_position(x.dims, axes)
    dim = x.dims[position]
    return _concatenate(parts, position, dim.size if dim.axes == axes else dim.local * len(parts))


def _deal(whole: Array, value: Value, axes: tuple[str, ...], count: int) -> Slices:
    """Cuts the dimension that `axes` are to split."""
    position = split_position(value.dims, axes)
    return [part_of(whole, position, value.shape[position], number) for number in range(count)]
