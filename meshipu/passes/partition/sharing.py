"""Decides which dimension is split where the rules give one mesh axis to several that meet."""

import collections
import functools
from collections.abc import Container, Iterable, Iterator, Sequence

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Layout
from meshipu.ir.program import every_instruction
from meshipu.ir.types import Value, volume
from meshipu.passes.partition.sharding import settle

# Their operands do not meet.
_APART = ops.After | ops.Foreign | ops.Loop | ops.Print | ops.Write


def ranked(layout: Layout, program: Sequence[Instruction]) -> Layout:
    """The same rules in the order of their claim to an axis, and those that they imply.

    A dimension of the weights comes before one of the data, so that weights stay where they are.
    """
    instructions = list(every_instruction(program))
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


def kept_coarse(layout: Layout, program: Sequence[Instruction]) -> dict[Instruction, Layout]:
    """The rules of instructions that do without an axis which their neighbours give to another.

    With `length:t,heads:t`, attention needs its mask for the whole length, and with `vocab:t` the
    softmax has a sum for each position. Split by length, those would only be gathered again.
    """
    axes = [axis for own in layout.splits.values() for axis in own]
    if len(axes) == len(set(axes)):
        return {}
    instructions = [x for x in every_instruction(program) if not isinstance(x.op, _APART)]
    settled = functools.cache(functools.partial(settle, layout))
    losers: dict[tuple[str, tuple[str, ...]], set[Instruction]] = collections.defaultdict(set)
    for instruction in instructions:
        is_renaming = isinstance(instruction.op, ops.Rename | ops.Reshape)
        names = _names(instruction.outputs if is_renaming else instruction.values)
        for name, own in settled(names).items():
            if own != layout.splits[name]:
                losers[name, own].add(instruction)
    weights = _names(x.output for x in instructions if isinstance(x.op, ops.Read))
    found: dict[Instruction, Layout] = {}
    for (name, own), inner in losers.items():
        coarse = layout.with_splits({**layout.splits, name: own})
        found |= dict.fromkeys(_beside(instructions, name, inner, weights), coarse)
    return found


def _beside(
    instructions: Sequence[Instruction],
    name: str,
    inner: Container[Instruction],
    weights: frozenset[str],
) -> Iterator[Instruction]:
    """The instructions that should hold the dimension `name` as the `inner` ones do.

    They have no other dimension of the `weights`, so they are small beside activations. They can
    have their operands without a collective. And they either serve an inner instruction, or follow
    one and make nothing larger.
    """

    def having(values: Iterable[Value]) -> list[Value]:
        return [x for x in values if any(dim.name == name for dim in x.dims)]

    at_hand: set[Value] = set()
    able, barred = [], weights | {name}
    for x in instructions:
        if x in inner or isinstance(x.op, ops.Input | ops.Iota):
            at_hand.update(x.outputs)
        elif at_hand.issuperset(having(x.inputs)) and _names(x.values) & barred == {name}:
            at_hand.update(x.outputs)
            able.append(x)
    wanted = {value for x in instructions if x in inner for value in having(x.inputs)}
    for x in reversed(able):
        if not wanted.isdisjoint(x.outputs):
            wanted.update(having(x.inputs))
    held = wanted | {value for x in instructions if x in inner for value in x.outputs}
    for x in able:
        largest = max((y.size for y in having(x.inputs) if y in held), default=0)
        if not wanted.isdisjoint(x.outputs) or x.outputs[0].size <= largest:
            held.update(x.outputs)
            yield x


def _names(values: Iterable[Value]) -> frozenset[str]:
    return frozenset(dim.name for x in values for dim in x.dims)
