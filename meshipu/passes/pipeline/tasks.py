"""Shares out the work on one micro-batch among the forward and backward passes of the stages."""

import collections
from collections.abc import Mapping, Sequence

from meshipu.ir.instruction import Instruction, free_values
from meshipu.ir.program import needed
from meshipu.ir.timetable import Task
from meshipu.ir.types import Value
from meshipu.passes import fusible
from meshipu.passes.pipeline.stages import stage_of


def share_out(body: Sequence[Instruction], stages: int) -> dict[Task, list[Instruction]]:
    """The instructions of each task that has any."""
    due: dict[Value, int] = {}
    tasks: dict[Task, list[Instruction]] = collections.defaultdict(list)
    for instruction in reversed(body):
        # What two turns share, such as a mask, is due in the earlier one.
        own = instruction.turn
        turn = min(own, *(due.get(x, own) for x in instruction.outputs))
        due.update({x: min(due.get(x, turn), turn) for x in instruction.inputs})
        # Every schedule has the last stage go back at once, so its two passes are fused.
        tasks[stage_of(turn, stages), "B" if turn > stages else "F"].append(instruction)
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
        self._in_memory = {x for y in body if fusible.reads_from_memory(y) for x in y.inputs}
        self._fusible = {
            y: {x for x in y.inputs if x in owners} for y in body if fusible.is_fusible(y)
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
            if operands <= positions and not x.dtype.is_float:
                positions.add(x)
            if x in positions or (
                owner[0] == task[0] and x.size >= fusible.LARGE and x not in stored
            ):
                at_hand.add(x)
                repeats.append(instruction)
        names: dict[Value, Value] = {}
        copies = [instruction.copied(names) for instruction in needed(repeats, received)]
        return [*copies, *(instruction.renamed(names) for instruction in own)]
