"""Predicts the most memory that the steps of a schedule hold at once, besides the variables.

It follows the steps in order, and frees each tensor after its last use. TensorFlow runs whatever
is ready, so its order differs in detail.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from meshipu.backends.tensorflow.cost.timing import is_view
from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.cost.hardware import Hosting
from meshipu.ir import ops, timetable
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.types import Value

# The allocator hands out a free block of up to twice the size asked for, rather than split it.
ALLOCATOR_SLACK = 0.2
_MEETINGS = ops.Collective | ops.Loop | ops.Pipeline


@dataclass(slots=True)
class _Buffer:
    """`end` is the position of the last kernel that uses it."""

    place: int
    size: int
    end: int


class Footprint:
    """Follows the memory of one device of each stage."""

    def __init__(self, hosting: Hosting, schedule: Schedule) -> None:
        self._hosting, self._schedule = hosting, schedule
        # The axes along which devices hold one copy of an update's results.
        self._shared: dict[Instruction, tuple[str, ...]] = {}

    def peaks(
        self, steps: Sequence[Instruction], results: Iterable[Value], given: Iterable[Value] = ()
    ) -> dict[int, int]:
        """The peak at each place. `given` values lie at the first step's, until they are used."""
        kernels, first = list(_kernels(steps)), steps[0].place if steps else 0
        for step in steps:
            if isinstance(step.op, ops.Function):
                self._shared |= dict.fromkeys(
                    step.op.body, self._schedule.repeats.shared_along(step)
                )
        made = self._buffers(kernels, results, {x: _Buffer(first, x.bytes, 0) for x in given})
        held: dict[int, int] = collections.defaultdict(int)
        freed: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
        levels: dict[int, list[tuple[int, bool]]] = collections.defaultdict(list)

        def allocate(buffers: Iterable[_Buffer]) -> None:
            for buffer in buffers:
                held[buffer.place] += buffer.size
                freed[buffer.end].append((buffer.place, buffer.size))

        allocate(next(made))
        levels[first].append((held[first], True))
        for position, (kernel, buffers) in enumerate(zip(kernels, made)):
            if isinstance(
                kernel.op, ops.Map
            ):  # It writes over an operand that it is the last to use.
                size = kernel.output.bytes
                if (kernel.place, size) in freed[position]:
                    freed[position].remove((kernel.place, size))
                    held[kernel.place] -= size
            allocate(buffers)
            for place, extra in self._inside(kernel).items():
                levels[place].append((held[place] + extra, isinstance(kernel.op, _MEETINGS)))
            for place, size in freed.pop(position, ()):
                held[place] -= size
        running = min(self._hosting.cores, 1.0)
        peaks = {x: _taking_turns([*own, (held[x], True)], running) for x, own in levels.items()}
        return collections.defaultdict(int, peaks)

    def _buffers(
        self, kernels: Sequence[Instruction], results: Iterable[Value], homes: dict[Value, _Buffer]
    ) -> Iterator[list[_Buffer]]:
        """Those that exist at the start, then those that each kernel makes.

        A value that fusion has dissolved may be computed twice, and then has two buffers.
        """
        made = [list(homes.values())]
        for position, kernel in enumerate(kernels):
            for x in kernel.inputs:
                if x in homes:
                    homes[x].end = position
            made.append([])
            views = {y: x for x, y in _views(kernel)}
            for y in () if isinstance(kernel.op, ops.Read) else kernel.outputs:
                if y not in views:
                    homes[y] = _Buffer(kernel.place, y.bytes // self._sharers(kernel), position)
                    made[-1].append(homes[y])
                elif views[y] in homes:
                    homes[y] = homes[views[y]]
        for x in results:
            if x in homes:
                homes[x].end = len(kernels)
        return iter(made)

    def _sharers(self, kernel: Instruction) -> int:
        axes = self._shared.get(kernel, ())
        if isinstance(kernel.op, ops.AllGather | ops.AllReduce):
            axes = kernel.op.axes
        return self._hosting.mesh.count(axes) if axes and self._hosting.shares_memory(axes) else 1

    def _inside(self, kernel: Instruction) -> dict[int, int]:
        """What an instruction holds at each place only while it runs."""
        op, lanes = kernel.op, self._schedule.rewrites.lanes
        copies = sum(x.bytes for x in kernel.values)
        if isinstance(op, ops.Pipeline):
            return self._pipeline(op, kernel.inputs[0].literal)
        if isinstance(op, ops.Loop):
            peaks = self.peaks(self._schedule.steps_inside(op.body), op.body.results)
            return {kernel.place: max(peaks.values(), default=0)}
        if isinstance(op, ops.Tiled):
            # Besides one tile's work, there are the cut operands and the results yet to be joined.
            peak = max(self.peaks([op.tile], op.tile.outputs).values()) + copies
            return {kernel.place: peak * (lanes if kernel.lane else 1)}
        if not isinstance(op, ops.Convolve):
            return {kernel.place: 0}
        # A convolution works on copies of its tensors, in the blocked order that it needs. Those
        # of all lanes are ready at the same moment, and so are its two gradients.
        ready = lanes if kernel.lane else 1 if op.computes == ops.Role.RESPONSE else 2
        return {kernel.place: min(ready, math.ceil(self._hosting.cores)) * copies}

    def _pipeline(self, op: ops.Pipeline, count: int) -> dict[int, int]:
        """One task is at work, while other micro-batches wait for their backward pass."""
        work, run = op.work, timetable.simulate(op.timetable, count)
        received = {task: op.received_by(task) for task in work}
        peaks: dict[int, int] = collections.defaultdict(int)
        for task, own in work.items():
            stage, totals = task[0], own.block.parameters[1:]
            steps = self._schedule.steps_inside(own.block)
            peak = self.peaks(steps, own.block.results, [*totals, *received[task]])
            waiting = self._distinct_bytes(received.get((stage, "B"), ()), work[stage, "F"].block)
            extra = sum(peak.values()) - sum(x.bytes for x in totals)
            peaks[stage] = max(peaks[stage], extra + (run.peak_activations[stage] - 1) * waiting)
        return peaks

    def _distinct_bytes(self, values: Iterable[Value], maker: Block) -> int:
        buffers: dict[Value, Value] = {}
        for instruction in maker.instructions:
            buffers.update((y, buffers.get(x, x)) for x, y in _views(instruction))
        return sum(x.bytes for x in {buffers.get(x, x) for x in values})


def _taking_turns(levels: Iterable[tuple[int, bool]], running: float) -> int:
    """A device's part of the peak of all, if only the share `running` of them have a core.

    The others wait where devices meet: they have yet to leave one meeting, or are at the next.

    Args:
        levels: What a device holds at each kernel, and whether it meets the others there.
        running: From 0 to 1.
    """
    peak, start, top = 0.0, 0, 0
    for level, meets in levels:
        top = max(top, level)
        if meets:
            peak = max(peak, running * top + (1 - running) * max(start, level))
            start = top = level
    return round(peak)


def _kernels(steps: Iterable[Instruction]) -> Iterator[Instruction]:
    """Lanes advance side by side."""
    for _, run in itertools.groupby(steps, lambda step: bool(step.lane)):
        lanes: dict[int, list[Instruction]] = collections.defaultdict(list)
        for step in run:
            if isinstance(step.op, ops.Function):
                # A call keeps its arguments until it returns, so it ends by using them again.
                lanes[step.lane] += [*step.op.body, replace(step, outputs=())]
            else:
                lanes[step.lane].append(step)
        yield from filter(None, itertools.chain(*itertools.zip_longest(*lanes.values())))


def _views(kernel: Instruction) -> Iterable[tuple[Value, Value]]:
    """Pairs of an input and the output that takes its place in memory."""
    if isinstance(kernel.op, ops.Pipeline):
        return zip(kernel.inputs[1:], kernel.outputs)
    return zip(kernel.inputs, kernel.outputs) if is_view(kernel) else ()
