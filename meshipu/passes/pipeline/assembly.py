"""Turns the work of one micro-batch into an instruction that does many, following a timetable."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshipu.ir.instruction import Block, Instruction, Origin, free_values
from meshipu.ir.ops import Native, Pipeline, Work
from meshipu.ir.program import needed
from meshipu.ir.timetable import Task, Timetable
from meshipu.ir.types import Value


class Carried(NamedTuple):
    """A value that one task hands from each micro-batch to the next, such as a sum of gradients."""

    initial: Value
    before: Value
    after: Value


def pipeline(
    timetable: Timetable,
    count: Value,
    index: Value,
    tasks: Mapping[Task, Sequence[Instruction]],
    carried: Sequence[Carried],
    recompute: bool,
) -> Instruction:
    """Returns a `Pipeline` instruction, whose outputs are the final values of `carried`.

    Args:
        timetable: When and where each task runs.
        count: The number of micro-batches, an int32 scalar.
        index: Stands for the micro-batch's number.
        tasks: Local instructions. They may use `index`, values of earlier tasks and values from
            outside. Those that no carried value needs are dropped.
        carried: Each `before` belongs to the task that makes the `after`. Nothing starts before
            every `initial` is there.
        recompute: Whether a backward pass computes its stage's activations again. Only the
            stage's inputs, and results of side effects, then wait for it in memory.
    """
    order = timetable.tasks
    lists = {task: list(tasks.get(task, ())) for task in order}
    makers = {x: task for task in order for member in lists[task] for x in member.outputs}
    if recompute:
        for stage in range(len(timetable.places) - 1):
            if (stage, "B") in lists:
                lists[stage, "B"][:0] = _repeatable(lists[stage, "F"])
    sends: dict[Task, dict[Task, list[Value]]] = {task: {} for task in order}
    work: dict[Task, Work] = {}
    outside: dict[Value, None] = {}
    for task in reversed(order):
        # A value that no task makes, as when a stage passes its input through, goes with the last.
        own = [i for i, c in enumerate(carried) if makers.get(c.after, order[-1]) == task]
        results = (*(carried[i].after for i in own), *(x for v in sends[task].values() for x in v))
        instructions = tuple(needed(lists[task], results))
        given = (index, *(carried[i].before for i in own))
        for x in free_values(instructions, results, given=set(given)):
            if x in makers:
                sends[makers[x]].setdefault(task, []).append(x)
            else:
                outside[x] = None
        sent = {receiver: tuple(values) for receiver, values in sends[task].items()}
        work[task] = Work(Block(given, instructions, results), tuple(own), sent)
    return Instruction(
        Pipeline(timetable, work),
        (count, *(c.initial for c in carried), *outside),
        tuple(c.after.twin() for c in carried),
        Origin("pipeline"),
    )


def _repeatable(instructions: Sequence[Instruction]) -> list[Instruction]:
    pure = (x for x in instructions if x.op.is_pure)
    return [x for x in pure if not (isinstance(x.op, Native) and x.op.keep)]
