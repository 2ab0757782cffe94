"""Lists what the steps of a run send between devices."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.cost.traffic import SEND, Collective
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import STAGE_AXIS
from meshipu.ir.program import Program, makers_of
from meshipu.ir.types import Value


def traffic(request: Program, schedule: Schedule) -> list[Collective]:
    """What computing the request's results sends, outside of `Loop` instructions."""
    # Inputs and keys come from the host, which is no stage.
    makers = makers_of(
        x for x in request.instructions if isinstance(x.op, ops.Read) or not x.op.is_source
    )
    steps = schedule.steps(request)
    found: list[Collective] = []
    for step in steps:
        if not isinstance(step.op, ops.Pipeline):
            continue
        for task in step.op.timetable.tasks:
            block, carried, _ = step.op.work[task]
            found += _traffic(schedule.steps_inside(block), makers, step.inputs[0].literal)
            makers |= makers_of(block.instructions)
            makers |= {step.outputs[i]: makers[x] for i, x in zip(carried, block.results)}
    outside = [step for step in steps if not isinstance(step.op, ops.Pipeline)]
    return [*found, *_traffic(outside, makers, 1)]


def _traffic(
    steps: Sequence[Instruction], makers: Mapping[Value, Instruction], times: int
) -> Iterator[Collective]:
    crossing: dict[tuple[int, int], dict[Value, None]] = collections.defaultdict(dict)
    own = {x for step in steps for x in step.outputs} if times > 1 else ()
    for step in steps:
        if isinstance(step.op, ops.Collective):
            size, axes = sum(x.bytes for x in step.inputs), step.op.axes
            yield Collective(
                step.op.name, axes, len(step.inputs), size, step.origin.name, step.place, times
            )
        for x in step.inputs:
            if x in makers and x not in own and makers[x].place != step.place:
                crossing[makers[x].place, step.place][x] = None
    for (stage, _), values in crossing.items():
        size, origin = (
            sum(x.bytes for x in values),
            makers[max(values, key=lambda x: x.bytes)].origin.name,
        )
        yield Collective(SEND, (STAGE_AXIS,), len(values), size, origin, stage, times)
