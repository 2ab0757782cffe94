"""Shares out the work on one micro-batch among the forward and backward passes of the stages."""

import collections
from collections.abc import Mapping, MutableMapping, Sequence

from meshipu.plan import fusion
from meshipu.plan.program import Block, Instruction, Value, free_values, needed
from meshipu.plan.staging import Staging
from meshipu.plan.timetable import Task


def share_out(body: Sequence[Instruction], staging: Staging) -> dict[Task, list[Instruction]]:
    """The instructions of each task that has any."""
    due: dict[Value, int] = {}
    tasks: dict[Task, list[Instruction]] = collections.defaultdict(list)
    for instruction in reversed(body):
        # What two turns share, such as a mask, is due in the earlier one.
        own = staging.turn(instruction.outputs[0])
        turn = min(own, *(due.get(x, own) for x in instruction.outputs))
        due.update({x: min(due.get(x, turn), turn) for x in instruction.inputs})
        # Every schedule has the last stage go back at once, so its two passes are fused.
        tasks[staging.stage(turn), "B" if turn > staging.stages else "F"].append(instruction)
    owners = {x: task for task, own in tasks.items() for y in own for x in y.outputs}
    repeats = _Repeats(body, owners)
    return {task: repeats.added_to(own[::-1], task) for task, own in tasks.items()}


class _Repeats:
    """Has a task compute again what is not worth sending to it, or keeping for it.

    That is arithmetic on positions, and element-wise work that fuses with its use and reads only
    what the task gets anyway, such as a dropout mask or the inside of a GELU.
    """

    def __init__(self, body: Sequence[Instruction], owners: Mapping[Value, Task]) -> None:
        self._owners = owners
        self._in_memory = {x for y in body if fusion.reads_from_memory(y) for x in y.inputs}
        self._fusible = {
            y: {x for x in y.inputs if x in owners} for y in body if fusion.is_fusible(y)
        }

    def added_to(self, own: list[Instruction], task: Task) -> list[Instruction]:
        received = {x for x in free_values(own) if x in self._owners}
        stored = self._in_memory | {x for y in own if y not in self._fusible for x in y.inputs}
        positions: set[Value] = set()
        at_hand, repeats = set(received), []
        for instruction, operands in self._fusible.items():
            if not operands <= at_hand or (owner := self._owners[instruction.output]) == task:
                continue
            x = instruction.output
            if operands <= positions and "float" not in x.dtype:
                positions.add(x)
            if x in positions or (
                owner[0] == task[0] and x.size >= fusion.LARGE and x not in stored
            ):
                at_hand.add(x)
                repeats.append(instruction)
        names: dict[Value, Value] = {}
        copies = [copied(instruction, names) for instruction in needed(repeats, received)]
        return [*copies, *(renamed(instruction, names) for instruction in own)]


def move(instruction: Instruction, place: int) -> None:
    instruction.place = place
    for block in _blocks(instruction).values():
        for member in block.instructions:
            move(member, place)


def copied(instruction: Instruction, names: MutableMapping[Value, Value]) -> Instruction:
    """A `renamed` copy with outputs of its own, which it adds to `names`."""
    copy = renamed(instruction, names)
    copy.outputs = tuple(x.twin() for x in instruction.outputs)
    names.update(zip(instruction.outputs, copy.outputs))
    return copy


def renamed(instruction: Instruction, names: Mapping[Value, Value]) -> Instruction:
    """A copy that has other inputs, also inside a loop."""

    def rename(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(names.get(x, x) for x in values)

    blocks = {
        name: Block(
            x.parameters, tuple(renamed(y, names) for y in x.instructions), rename(x.results)
        )
        for name, x in _blocks(instruction).items()
    }
    attrs = {**instruction.attrs, **blocks} if blocks else instruction.attrs
    kind, inputs, outputs = instruction.kind, rename(instruction.inputs), instruction.outputs
    return Instruction(kind, inputs, outputs, attrs, instruction.origin, instruction.place)


def _blocks(instruction: Instruction) -> dict[str, Block]:
    return {name: x for name, x in instruction.attrs.items() if isinstance(x, Block)}
