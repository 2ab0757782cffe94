"""Gathers sharded weights just before each use, so that they are never all whole at once.

The users of weights are taken in *groups* of neighbours. A group's weights are gathered while the
group before it computes, and dropped after its last user. Going backward they are gathered again,
but only once the gradients of the groups before that have been scattered.
"""

import collections
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from meshipu.plan.deferral import Deferral, is_repeatable
from meshipu.plan.program import Instruction, Value, needed
from meshipu.plan.staging import Staging

# A group is full at this share of the weights, or at this size if that is less.
_GROUPS, _GROUP_BYTES = 16, 2**24


@dataclass
class _Group:
    """`start` is what exists when its first user can begin. `scattered` is made after that."""

    gate: Instruction
    start: list[Value]
    scattered: list[Value] = field(default_factory=list)
    names: dict[Value, Value] = field(default_factory=dict)
    bytes: int = 0


def gather_late(
    program: Sequence[Instruction], staging: Staging, wanted: Sequence[Value], axes: Container[str]
) -> list[Instruction]:
    """Returns the program with late gathers, and rewires the users of weights to them.

    Args:
        program: Local instructions.
        staging: Their turns. The new instructions are added.
        wanted: The values whose computation is to be changed.
        axes: The axes over which weights are sharded.
    """
    fixed, gathers, whole = _weights(program, axes)
    limit = min(_GROUP_BYTES, sum(x.output.bytes for x in gathers) // _GROUPS)
    live, new = set(needed(program, wanted)), Deferral(program, staging)
    followers: dict[Value, list[Instruction]] = collections.defaultdict(list)
    for instruction in filter(_follows_a_sum, program):
        followers[instruction.inputs[0]].append(instruction)
    new.instructions += [x for x in program if x.outputs[0] in fixed]
    groups: dict[int, _Group] = {}
    for user in program:
        if user.outputs[0] in fixed or _follows_a_sum(user):
            continue
        turn, data = staging.turn(user.outputs[0]), list(filter(staging.is_fed, user.inputs))
        if user in live and data and not whole.isdisjoint(user.inputs):
            group = groups.get(turn)
            if group is None or not _can_join(new, group, user, whole, limit):
                # The first group of a pass has no other to overlap with.
                earlier = [*group.start, *group.gate.outputs[:1]] if group else []
                gate = new.gate(new.within_reach(earlier, user) or data, user)
                group = groups[turn] = _Group(gate, [*data, *(group.scattered if group else ())])
            _gather_for(new, group, user, whole, gathers)
        new.instructions.append(user)
        pending = list(user.outputs)
        while pending:
            for follower in followers[pending.pop()]:
                new.instructions.append(follower)
                pending.append(follower.output)
                if follower.kind == "reduce_scatter" and follower in live and turn in groups:
                    groups[turn].scattered.append(follower.output)
    return new.instructions


def _weights(
    program: Sequence[Instruction], axes: Container[str]
) -> tuple[set[Value], set[Instruction], set[Value]]:
    """The values that variables alone determine, the gathers among them, and what those lead to."""
    fixed: set[Value] = set()
    whole: set[Value] = set()
    gathers = set()
    for instruction in program:
        operands = {x for x in instruction.inputs if x.literal is None}
        is_source = instruction.kind in ("read", "coordinate")
        if is_source or (is_repeatable(instruction) and operands <= fixed):
            fixed.update(instruction.outputs)
            if not whole.isdisjoint(operands):
                whole.update(instruction.outputs)
            elif instruction.kind == "all_gather" and instruction.attrs["axes"][0] in axes:
                whole.update(instruction.outputs)
                gathers.add(instruction)
    return fixed, gathers, whole


def _follows_a_sum(instruction: Instruction) -> bool:
    """The optimizer asks for these at the end of the program, but they belong with the gradient."""
    if not (is_repeatable(instruction) and instruction.inputs and instruction.inputs[0].partial):
        return False
    return all(x.literal is not None for x in instruction.inputs[1:])


def _can_join(
    new: Deferral, group: _Group, user: Instruction, whole: Container[Value], limit: int
) -> bool:
    has_room = group.bytes < limit or all(x in group.names for x in user.inputs if x in whole)
    return has_room and bool(new.within_reach(group.gate.outputs, user))


def _gather_for(
    new: Deferral,
    group: _Group,
    user: Instruction,
    whole: Container[Value],
    gathers: Container[Instruction],
) -> None:
    for instruction in new.leading_to(user, lambda x: x in whole and x not in group.names):
        names: collections.ChainMap[Value, Value] = collections.ChainMap(group.names)
        if instruction in gathers:
            (shard,) = instruction.inputs
            names.maps.append({shard: new.through(group.gate, shard, user)})
            group.bytes += instruction.output.bytes
        new.repeat(instruction, names, user)
    new.rewire(user, group.names)
