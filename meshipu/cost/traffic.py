"""What a run sends between devices."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from meshipu.ir import ops
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.layout import STAGE_AXIS
from meshipu.ir.program import Program, makers_of
from meshipu.ir.types import Value

# The kind of a transfer from one pipeline stage to another.
SEND = "send"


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


def bytes_by_axis(traffic: Iterable[Collective]) -> dict[str, int]:
    sent: dict[str, int] = collections.Counter()
    for collective in traffic:
        for axis in collective.axes:
            sent[axis] += collective.bytes * collective.times
    return sent


def traffic(
    request: Program, steps: Sequence[Instruction], inside: Callable[[Block], Sequence[Instruction]]
) -> list[Collective]:
    """What a request's steps send, outside of `Loop` instructions. `inside` gives a task's."""
    # Inputs and keys come from the host, which is no stage.
    makers = makers_of(
        x for x in request.instructions if isinstance(x.op, ops.Read) or not x.op.is_source
    )
    found: list[Collective] = []
    for step in steps:
        if not isinstance(step.op, ops.Pipeline):
            continue
        for task in step.op.timetable.tasks:
            block, carried, _ = step.op.work[task]
            found += _traffic(inside(block), makers, step.inputs[0].literal)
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
