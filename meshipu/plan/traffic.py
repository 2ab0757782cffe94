"""Lists what the steps of a run send between devices."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from meshipu.plan.layout import STAGE_AXIS
from meshipu.plan.program import COLLECTIVES, SOURCES, Instruction, Value
from meshipu.plan.schedule import Schedule, steps_for

Scheduler = Callable[[Sequence[Instruction]], Schedule]


class Collective(NamedTuple):
    """One collective of a run: `tensors` travel together, and each device offers `bytes`.

    The devices of `stage` take part, `times` times a run. The kind "send" goes from that stage
    to another.
    """

    kind: str
    axes: tuple[str, ...]
    tensors: int
    bytes: int
    operation: str
    stage: int = 0
    times: int = 1


def traffic(
    program: Sequence[Instruction], schedule: Schedule, wanted: Sequence[Value], plan: Scheduler
) -> list[Collective]:
    """What computing `wanted` sends, outside of `loop` instructions.

    Args:
        program: Local instructions.
        schedule: Their schedule.
        wanted: Values of the program.
        plan: Schedules the tasks of a pipeline, as the executor does.
    """
    # Inputs and keys come from the host, which is no stage.
    makers = {x: y for y in program for x in y.outputs if y.kind == "read" or y.kind not in SOURCES}
    steps = [step.instruction for step in steps_for(schedule.provide(wanted))]
    found: list[Collective] = []
    for step in (step for step in steps if step.kind == "pipeline"):
        count, work = step.inputs[0].literal, step.attrs["work"]
        for task in step.attrs["timetable"].tasks:
            block, carried = work[task].block, work[task].carried
            inner = [
                x.instruction for x in steps_for(plan(block.instructions).provide(block.results))
            ]
            found += _traffic(inner, makers, count)
            makers |= {x: member for member in block.instructions for x in member.outputs}
            makers |= {step.outputs[i]: makers[x] for i, x in zip(carried, block.results)}
    return [*found, *_traffic([step for step in steps if step.kind != "pipeline"], makers, 1)]


def _traffic(
    steps: Sequence[Instruction], makers: Mapping[Value, Instruction], times: int
) -> Iterator[Collective]:
    crossing: dict[tuple[int, int], dict[Value, None]] = collections.defaultdict(dict)
    own = {x for step in steps for x in step.outputs} if times > 1 else ()
    for step in steps:
        if step.kind in COLLECTIVES:
            size, axes = sum(x.bytes for x in step.inputs), step.attrs["axes"]
            yield Collective(
                step.kind, axes, len(step.inputs), size, step.origin, step.place, times
            )
        for x in step.inputs:
            if x in makers and x not in own and makers[x].place != step.place:
                crossing[makers[x].place, step.place][x] = None
    for (stage, _), values in crossing.items():
        size, origin = (
            sum(x.bytes for x in values),
            makers[max(values, key=lambda x: x.bytes)].origin,
        )
        yield Collective("send", (STAGE_AXIS,), len(values), size, origin, stage, times)
