"""Gathers sharded weights just before each use, so that they are never all whole at once.

The users of weights are taken in *groups* of neighbours. A group's weights are gathered while the
group before it computes, and dropped after its last user. Going backward they are gathered again,
but only once the gradients of the groups before that have been scattered.
"""

import collections
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.program import Program
from meshipu.ir.types import Value
from meshipu.passes.memory.deferral import Deferral, Gate, is_repeatable
from meshipu.passes.options import Context
from meshipu.passes.partition.state import shard_axes

# A group is full at this share of the weights, or at this size if that is less.
_GROUPS, _GROUP_BYTES = 16, 2**24


@dataclass
class _Group:
    """`start` is what exists when its first user can begin. `scattered` is made after that."""

    gate: Gate
    start: list[Value]
    scattered: list[Value] = field(default_factory=list)
    names: dict[Value, Value] = field(default_factory=dict)
    bytes: int = 0


def gather_weights_late(program: Program, context: Context) -> Program:
    """Adds late gathers, and has the users of weights read those."""
    axes, instructions = shard_axes(context.layout, context.options), program.instructions
    if context.options.shard_level != "weights" or not axes:
        return program
    fixed, gathers, whole = _weights(instructions, axes)
    total = sum(x.output.bytes for x in gathers if x.origin.phase != Phase.OUTPUT)
    limit, new = min(_GROUP_BYTES, total // _GROUPS), Deferral(program)
    live = set(new.live)
    for instruction in (x for x in instructions if x.outputs[0] in fixed):
        new.append(instruction)
    groups: dict[int, _Group] = {}
    for user in instructions:
        if user.outputs[0] in fixed:
            continue
        turn, data = user.turn, [x for x in user.inputs if x in new.flow.fed]
        if user in live and data and not whole.isdisjoint(user.inputs):
            group = groups.get(turn)
            if group is None or not _can_join(new, group, user, whole, limit):
                # The first group of a pass has no other to overlap with.
                earlier = [*group.start, *list(group.gate.passed)[:1]] if group else []
                gate = new.gate(new.within_reach(earlier, user) or data, user)
                group = groups[turn] = _Group(gate, [*data, *(group.scattered if group else ())])
            user = _gather_for(new, group, user, whole, gathers)
        new.append(user)
        if isinstance(user.op, ops.ReduceScatter) and user in live and turn in groups:
            groups[turn].scattered.append(user.output)
    return new.finish()


def _weights(
    program: Sequence[Instruction], axes: Container[str]
) -> tuple[set[Value], set[Instruction], set[Value]]:
    """The values that variables alone determine, the gathers among them, and what those lead to."""
    fixed: set[Value] = set()
    whole: set[Value] = set()
    gathers = set()
    for instruction in program:
        operands = {x for x in instruction.inputs if x.literal is None}
        op = instruction.op
        is_source = isinstance(op, ops.Read | ops.Coordinate)
        if is_source or (is_repeatable(instruction) and operands <= fixed):
            fixed.update(instruction.outputs)
            if not whole.isdisjoint(operands):
                whole.update(instruction.outputs)
            elif isinstance(op, ops.AllGather) and op.axes[0] in axes:
                whole.update(instruction.outputs)
                gathers.add(instruction)
    return fixed, gathers, whole


def _can_join(
    new: Deferral, group: _Group, user: Instruction, whole: Container[Value], limit: int
) -> bool:
    has_room = group.bytes < limit or all(x in group.names for x in user.inputs if x in whole)
    return has_room and bool(new.within_reach(group.gate.passed, user))


def _gather_for(
    new: Deferral,
    group: _Group,
    user: Instruction,
    whole: Container[Value],
    gathers: Container[Instruction],
) -> Instruction:
    """Returns `user`, as it reads the group's weights."""
    for instruction in new.leading_to(user, lambda x: x in whole and x not in group.names):
        names: collections.ChainMap[Value, Value] = collections.ChainMap(group.names)
        if instruction in gathers:
            (shard,) = instruction.inputs
            names.maps.append({shard: new.through(group.gate, shard)})
            group.bytes += instruction.output.bytes
        new.repeat(instruction, names, user)
    return user.renamed(group.names)
