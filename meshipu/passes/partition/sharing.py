"""Decides which dimension is split where the rules give one mesh axis to several that meet."""

import collections
from collections.abc import Iterable, Iterator

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Layout
from meshipu.ir.types import volume


def ranked(layout: Layout, program: Iterable[Instruction]) -> Layout:
    """The same rules in the order of their claim to an axis, and those that they imply.

    A dimension of the weights comes before one of the data, so that weights stay where they are.
    """
    instructions = list(_nested(program))
    weights, fed = collections.Counter[str](), set[str]()
    for instruction in instructions:
        if isinstance(instruction.op, ops.Read):
            dims = instruction.output.dims
            weights.update(dict.fromkeys((dim.name for dim in dims), volume(dims)))
        elif isinstance(instruction.op, ops.Input):
            fed.update(dim.name for dim in instruction.output.dims)
    names = sorted(layout.splits, key=lambda x: (not weights[x], x in fed, -weights[x], x))
    splits = {name: layout.axes_of(name) for name in names}
    # The user knows how these lie, and expects no rule that they did not write.
    foreign = (x for y in instructions if isinstance(y.op, ops.Foreign) for x in y.values)
    settled = {*weights, *(dim.name for x in foreign for dim in x.dims)}
    for name, axes in _remainders(layout, instructions):
        if name not in settled:
            splits.setdefault(name, axes)
    return layout.with_splits(splits)


def _remainders(
    layout: Layout, instructions: Iterable[Instruction]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A dimension that hands only some of its axes to another keeps the rest under its new name.

    A mixture of experts renames `[expert_unsplit, batch]` to `[experts, batch_unsplit]`. With
    `batch:a+b,experts:b`, this leaves `batch_unsplit` on `a`, or all along `a` would repeat it.
    """
    for instruction in (x for x in instructions if isinstance(x.op, ops.Rename)):
        before, after = (x.dims for x in instruction.values)
        taken = {axis for dim in after for axis in layout.axes_of(dim.name)}
        for old, new in zip(before, after):
            axes = layout.axes_of(old.name)
            rest = tuple(axis for axis in axes if axis not in taken)
            if rest and rest != axes:
                yield new.name, rest


def _nested(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    for instruction in instructions:
        yield instruction
        for block in instruction.op.blocks:
            yield from _nested(block.instructions)
