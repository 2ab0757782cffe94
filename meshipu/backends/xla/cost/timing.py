"""Predicts how long a compiled function takes.

A kernel takes the longer of its arithmetic and its bytes, plus a latency. An accelerator has two
*streams*, one that computes and one that communicates. Whenever one is free, it starts the earliest
of its kernels whose operands exist. A CPU does both with the same cores.
"""

import collections
import heapq
from collections.abc import Sequence

from meshipu.backends.xla.cost import attention
from meshipu.backends.xla.cost.fusion import PRODUCTS
from meshipu.backends.xla.cost.kernel import Function, Kernel, makers_among
from meshipu.cost.clock import Clock, Load, Passes
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction


class Timer:
    """Prices functions.

    Attributes:
        pipelines: The loops over micro-batches that it has met, which it leaves out of a load.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.pipelines: list[Passes] = []

    def call(self, function: Function) -> Load:
        load = self._run(function)
        load.overhead += self._clock.latency(0, calls=1)
        return load

    def _run(self, function: Function) -> Load:
        total, seconds = Load(), []
        for kernel in function.kernels:
            load = self._kernel(kernel)
            total.add(load)
            seconds.append(load.seconds)
        if total.communication and not self._clock.hardware.shared_cores:
            hidden = total.seconds - _on_two_streams(function.kernels, seconds)
            hidden = min(max(hidden, 0.0), total.communication)
            total.communication -= hidden
            total.hidden += hidden
        return total

    def _kernel(self, kernel: Kernel) -> Load:
        clock, root = self._clock, kernel.root
        if isinstance(op := root.op, ops.Collective):
            return Load(communication=clock.in_tiers(type(op), op.axes, _offered(root)))
        if kernel.body and isinstance(op, ops.Pipeline):
            share, tasks = Load(), op.timetable.tasks
            share.add(self._run(kernel.body), 1 / len(tasks))
            self.pipelines.append(Passes(op, root.inputs[0].literal, dict.fromkeys(tasks, share)))
            return Load()
        if kernel.body:
            return self._run(kernel.body)
        if isinstance(op, ops.After):
            return Load()
        moved: float = sum(x.bytes for x in kernel.writes)
        if not isinstance(op, PRODUCTS):
            # A slice or a lookup reads only as many entries as it writes.
            most = (root.inputs if isinstance(op, ops.Reduce | ops.TopK) else root.outputs)[0].size
            moved += sum(min(x.size, most) * x.dtype.bytes for x in kernel.reads)
            seconds = max(clock.arithmetic(kernel.operations, ops.Map), clock.memory(moved))
            return Load(compute=seconds, overhead=clock.latency(1))
        flops, moved = root.flops, moved + sum(x.bytes for x in kernel.reads)
        effort = attention.Effort(flops, 0, 0, 0, 1)
        if isinstance(op, ops.Attending):
            effort = attention.effort(root, op, clock.hardware)
        is_narrow = all(x.dtype.is_float and x.dtype.bytes == 2 for x in root.inputs[:2])
        seconds = max(clock.arithmetic(effort.products, type(op), is_narrow), clock.memory(moved))
        seconds += max(clock.arithmetic(effort.operations, ops.Map), clock.memory(effort.moved))
        return Load(flops, seconds, overhead=clock.latency(effort.kernels))


def _offered(collective: Instruction) -> float:
    """An exchange sends only the runs that another device needs."""
    if not isinstance(op := collective.op, ops.Exchange):
        return sum(x.bytes for x in collective.inputs)
    routes, result = enumerate(op.routes), collective.output
    most = max(sum(x.length for sender, x in route if sender != own) for own, route in routes)
    return result.bytes * most / result.shape[op.position]


def _on_two_streams(kernels: Sequence[Kernel], seconds: Sequence[float]) -> float:
    """When the last kernel ends. A gate needs no stream."""
    positions = {kernel: i for i, kernel in enumerate(kernels)}
    followers, missing = collections.defaultdict(list), []
    for i, makers in enumerate(makers_among(kernels).values()):
        missing.append(len(makers))
        for maker in makers:
            followers[positions[maker]].append(i)
    kinds = (kernel.root.op for kernel in kernels)
    streams = [2 if isinstance(x, ops.After) else isinstance(x, ops.Collective) for x in kinds]
    ready = [[i for i, own in enumerate(streams) if own == x and not missing[i]] for x in range(3)]
    running: list[tuple[float, int]] = []
    is_busy, now = [False] * 3, 0.0
    while True:
        # Gates open first, since what lies behind them may be the earliest work.
        for stream in (2,) if ready[2] or is_busy[2] else (0, 1):
            if ready[stream] and not is_busy[stream]:
                is_busy[stream], i = True, heapq.heappop(ready[stream])
                heapq.heappush(running, (now + seconds[i], i))
        if not running:
            return now
        now, ended = heapq.heappop(running)
        is_busy[streams[ended]] = False
        for i in followers[ended]:
            missing[i] -= 1
            if not missing[i]:
                heapq.heappush(ready[streams[i]], i)
