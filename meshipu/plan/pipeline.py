"""Turns the work of one micro-batch into an instruction that does many, following a timetable."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshipu.plan.program import Block, Instruction, Value, free_values, needed
from meshipu.plan.timetable import Task, Timetable


class Carried(NamedTuple):
    """A value that one task hands from each micro-batch to the next, such as a sum of gradients."""

    initial: Value
    before: Value
    after: Value


class Work(NamedTuple):
    """What one task does for one micro-batch.

    Attributes:
        block: Its instructions. The results are the `after`s of `carried`, then those of `sends`.
        carried: Positions among the pipeline's carried values.
        sends: The values that each later task needs from this one.
    """

    block: Block
    carried: tuple[int, ...]
    sends: Mapping[Task, tuple[Value, ...]]


def pipeline(
    timetable: Timetable,
    count: Value,
    index: Value,
    tasks: Mapping[Task, Sequence[Instruction]],
    carried: Sequence[Carried],
    recompute: bool,
) -> Instruction:
    """Returns a `pipeline` instruction, whose outputs are the final values of `carried`.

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
        "pipeline",
        (count, *(c.initial for c in carried), *outside),
        tuple(c.after.twin() for c in carried),
        {"timetable": timetable, "work": work},
        "pipeline",
    )


def _repeatable(instructions: Sequence[Instruction]) -> list[Instruction]:
    return [x for x in instructions if x.is_pure and not x.attrs.get("keep")]
