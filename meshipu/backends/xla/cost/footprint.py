"""Predicts the most memory that each place holds at once, besides the variables."""

import collections
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from meshipu.backends.xla.cost import attention
from meshipu.backends.xla.cost.kernel import Function, Kernel
from meshipu.cost.hardware import Hardware
from meshipu.ir import ops, timetable
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Value


@dataclass(eq=False, slots=True)
class _Buffer:
    """It exists from the start of one kernel to the end of another."""

    size: int
    start: int
    end: int


def during(function: Function, hardware: Hardware) -> int:
    """What a call holds besides its arguments: its new results, and its peak of temporaries."""
    kernels, homes, buffers = function.kernels, dict[Value, _Buffer](), []
    results = {x for x in function.results.values() if x not in function.in_place}
    for position, kernel in enumerate(kernels):
        for x in kernel.reads:
            if x in homes:
                homes[x].end = position
        taken_over = _taken_over(kernel)
        homes.update((y, homes[x]) for y, x in taken_over.items() if x in homes)
        for y in kernel.writes:
            if y not in taken_over and y not in results and y not in function.in_place:
                homes[y] = _Buffer(y.bytes, position, position)
                buffers.append(homes[y])
    changes = [0] * (len(kernels) + 1)
    for buffer in buffers:
        changes[buffer.start] += buffer.size
        changes[buffer.end + 1] -= buffer.size
    peak = 0
    for position, (kernel, level) in enumerate(zip(kernels, itertools.accumulate(changes))):
        if isinstance(op := kernel.root.op, ops.Attending):
            level += attention.effort(kernel.root, op, hardware).held
        elif kernel.body:
            level += during(kernel.body, hardware)
        elif isinstance(op, ops.Map) and (own := homes.get(kernel.writes[0])):
            # It writes over an operand that it is the last to use.
            spent = (homes[x] for x in kernel.reads if x in homes and homes[x].end == position)
            level -= own.size * any(x.size == own.size for x in spent)
        peak = max(peak, level)
    return peak + sum(x.bytes for x in results)


def _taken_over(kernel: Kernel) -> dict[Value, Value]:
    """Its results that lie in an operand's memory, each with that operand."""
    op = kernel.root.op
    if isinstance(op, ops.After | ops.Loop | ops.Pipeline):
        return dict(zip(kernel.writes, kernel.reads[isinstance(op, ops.Pipeline) :]))
    return {}


class Footprint:
    """Follows the arrays that the host keeps between calls, as `Memory` does.

    Args:
        variables: Their values, each with its place.
    """

    def __init__(self, hardware: Hardware, variables: Iterable[tuple[int, Value]]) -> None:
        self._hardware = hardware
        self._variables = set(variables)
        self._places: dict[Value, set[int]] = collections.defaultdict(set)
        self._held: dict[int, int] = collections.Counter()
        self.peaks: dict[int, int] = collections.Counter()

    def call(self, function: Function, place: int) -> None:
        self._store(function.inputs, place)
        self._reach(place, during(function, self._hardware))
        self._store((x for x, y in function.results.items() if y not in function.in_place), place)

    def drop(self, values: Iterable[Value]) -> None:
        for x in values:
            for place in self._places.pop(x, ()):
                self._held[place] -= x.bytes

    def pipeline(
        self, instruction: Instruction, op: ops.Pipeline, tasks: Mapping[timetable.Task, Function]
    ) -> None:
        """A micro-batch's arrays stay, at each place that has used them, until their last use."""
        places = op.timetable.places
        own = {x for work in op.work.values() for x in work.block.parameters}
        sent = {x for work in op.work.values() for x in work.block.results[len(work.carried) :]}
        last_uses = {x: task for task, function in tasks.items() for x in function.inputs}
        copies: dict[Value, set[int]] = collections.defaultdict(set)
        fetched, made = collections.Counter[timetable.Task](), collections.Counter[timetable.Task]()
        for task, function in tasks.items():
            place = places[task[0]]
            self._store((instruction.inputs[1 + i] for i in op.work[task].carried), place)
            self._store((x for x in function.inputs if x not in own and x not in sent), place)
            for counts, values in (fetched, function.inputs), (made, function.results):
                for x in values:
                    counts[task] += x.bytes * (x in sent and place not in copies[x])
                    copies[x].add(place)
        freed = {task: collections.Counter[int]() for task in tasks}
        for x in sent & last_uses.keys():
            freed[last_uses[x]].update(dict.fromkeys(copies[x], x.bytes))
        extra = {task: during(function, self._hardware) for task, function in tasks.items()}
        spans = timetable.simulate(op.timetable, instruction.inputs[0].literal).spans
        for span in sorted(spans, key=lambda x: x.start):
            if (task := (span.stage, span.phase)) in tasks:
                self._held[place := places[span.stage]] += fetched[task]
                self._reach(place, extra[task])
                self._held[place] += made[task]
                for other, size in freed[task].items():
                    self._held[other] -= size
        self.drop(instruction.inputs[1 : 1 + len(instruction.outputs)])
        for task in tasks:
            self._store((instruction.outputs[i] for i in op.work[task].carried), places[task[0]])

    def _store(self, values: Iterable[Value], place: int) -> None:
        for x in values:
            if place not in self._places[x] and (place, x) not in self._variables:
                self._places[x].add(place)
                self._held[place] += x.bytes

    def _reach(self, place: int, extra: int) -> None:
        self.peaks[place] = max(self.peaks[place], self._held[place] + extra)
