"""Predicts the most memory that the steps of a schedule hold at once, besides the variables.

It follows the steps in order, and frees each tensor after its last use. TensorFlow runs whatever
is ready, so its order differs in detail.
"""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from meshipu.plan import timetable
from meshipu.plan.layout import Mesh
from meshipu.plan.program import Block, Instruction, Value
from meshipu.plan.rules.convolution import ROLES
from meshipu.plan.timing import Bytes, Clock, steps_of
from meshipu.plan.traffic import Scheduler

# The allocator hands out a free block of up to twice the size asked for, rather than split it.
ALLOCATOR_SLACK = 0.2


class Footprint:
    """Follows the memory of one device of each stage."""

    def __init__(self, clock: Clock, mesh: Mesh, scheduler: Scheduler, sizes: Bytes) -> None:
        self._clock, self._mesh, self._scheduler, self._sizes = clock, mesh, scheduler, sizes

    def peaks(
        self, steps: Sequence[Instruction], results: Iterable[Value], given: Iterable[Value] = ()
    ) -> dict[int, int]:
        """The peak at each place. `given` values lie at the first step's, until they are used."""
        kernels = list(_kernels(steps))
        buffers: dict[Value, Value] = {}
        ends: dict[Value, int] = {}
        for position, kernel in enumerate(kernels):
            for x in kernel.inputs:
                ends[buffers.get(x, x)] = position
            buffers.update((y, buffers.get(x, x)) for x, y in _views(kernel))
        ends.update((buffers.get(x, x), len(kernels)) for x in results)

        held: dict[int, int] = collections.defaultdict(int)
        freed: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)

        def allocate(x: Value, size: int, place: int, position: int) -> None:
            held[place] += size
            freed[ends.get(x, position)].append((place, size))

        for x in given:
            allocate(x, self._sizes[x], steps[0].place if steps else 0, 0)
        peaks = collections.defaultdict(int, held)
        for position, kernel in enumerate(kernels):
            if kernel.kind == "map":  # It writes over an operand that it is the last to use.
                size = self._sizes[kernel.output]
                if (kernel.place, size) in freed[position]:
                    freed[position].remove((kernel.place, size))
                    held[kernel.place] -= size
            for x in kernel.outputs:
                if x not in buffers and kernel.kind != "read":
                    allocate(x, self._sizes[x] // self._sharers(kernel), kernel.place, position)
            for place, extra in self._inside(kernel).items():
                peaks[place] = max(peaks[place], held[place] + extra)
            for place, size in freed.pop(position, ()):
                held[place] -= size
        return peaks

    def _sharers(self, kernel: Instruction) -> int:
        if kernel.kind in ("all_gather", "all_reduce"):
            axes = kernel.attrs["axes"]
            if self._clock.shares_results(axes):
                return math.prod(self._mesh.sizes[axis] for axis in axes)
        return 1

    def _inside(self, kernel: Instruction) -> dict[int, int]:
        """What an instruction holds at each place only while it runs."""
        if kernel.kind == "pipeline":
            return self._pipeline(kernel)
        if kernel.kind == "loop":
            body = kernel.attrs["body"]
            peaks = self.peaks(steps_of(body, self._scheduler), body.results)
            return {kernel.place: max(peaks.values(), default=0)}
        # A convolution works on copies of its tensors, in the blocked order that it needs.
        # Devices that share cores take turns at that.
        copies = (*kernel.inputs, *kernel.outputs) if kernel.kind in ROLES else ()
        return {kernel.place: sum(self._sizes[x] for x in copies) // self._clock.sharers}

    def _pipeline(self, pipeline: Instruction) -> dict[int, int]:
        """One task is at work, while other micro-batches wait for their backward pass."""
        work = pipeline.attrs["work"]
        run = timetable.simulate(pipeline.attrs["timetable"], pipeline.inputs[0].literal)
        received = {
            task: [x for w in work.values() for x in w.sends.get(task, ())] for task in work
        }
        peaks: dict[int, int] = collections.defaultdict(int)
        for task, own in work.items():
            stage, totals = task[0], own.block.parameters[1:]
            steps = steps_of(own.block, self._scheduler)
            peak = self.peaks(steps, own.block.results, [*totals, *received[task]])
            waiting = self._distinct_bytes(received.get((stage, "B"), ()), work[stage, "F"].block)
            extra = sum(peak.values()) - sum(self._sizes[x] for x in totals)
            peaks[stage] = max(peaks[stage], extra + (run.peak_activations[stage] - 1) * waiting)
        return peaks

    def _distinct_bytes(self, values: Iterable[Value], maker: Block) -> int:
        buffers: dict[Value, Value] = {}
        for instruction in maker.instructions:
            buffers.update((y, buffers.get(x, x)) for x, y in _views(instruction))
        return sum(self._sizes[x] for x in {buffers.get(x, x) for x in values})


def _kernels(steps: Iterable[Instruction]) -> Iterator[Instruction]:
    """A call keeps its arguments until it returns, so each stage ends by using them again."""
    for step in steps:
        if step.kind == "stage":
            yield from step.attrs["body"]
            yield replace(step, outputs=())
        else:
            yield step


def _views(kernel: Instruction) -> Iterable[tuple[Value, Value]]:
    """Pairs of an input and the output that takes its place in memory."""
    if kernel.kind == "pipeline":
        return zip(kernel.inputs[1:], kernel.outputs)
    return zip(kernel.inputs, kernel.outputs) if kernel.kind in ("after", "reshape") else ()
