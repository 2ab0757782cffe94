"""Predicts how long the steps of a schedule take.

A kernel takes its arithmetic at the device's rate, plus its bytes at the memory's bandwidth, plus a
fixed latency. Nothing overlaps, except that the stages of a pipeline, and the lanes of a device,
work at the same time.
"""

from collections.abc import Sequence

from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.cost.clock import Clock, Load, Timing
from meshipu.cost.traffic import SEND, Collective
from meshipu.ir import ops, timetable
from meshipu.ir.instruction import Block, Instruction

# The ops that carry one tensor into or out of a branch in a loop.
_PLUMBING = 3


def is_view(kernel: Instruction) -> bool:
    """Whether its result lies in the memory of its operand, as a lane's leading rows do."""
    if isinstance(kernel.op, ops.Window):
        return bool(kernel.lane) and len(kernel.inputs) == 1 and kernel.op.position == 0
    return isinstance(kernel.op, ops.After | ops.Reshape)


class Timer:
    """Adds up the steps of one run."""

    def __init__(self, clock: Clock, schedule: Schedule) -> None:
        self._clock, self._stages, self._schedule = clock, clock.mesh.stages, schedule

    def time(self, steps: Sequence[Instruction], traffic: Sequence[Collective]) -> Timing:
        """`traffic` tells what the stages send each other."""
        loads, runs = [Load() for _ in range(self._stages)], []
        for step in steps:
            if not isinstance(step.op, ops.Pipeline):
                self._add_step(step, loads[step.place])
        for x in (x for x in traffic if x.kind == SEND):
            seconds = self._clock.send(x.bytes * x.times, x.times)
            loads[x.stage].communication += seconds
        outside = max(load.seconds for load in loads)
        for step in steps:
            if isinstance(step.op, ops.Pipeline):
                runs.append(self._add_pipeline(step.op, step.inputs[0].literal, loads))
        if self._clock.hides_waiting:
            seconds = sum(load.seconds for load in loads) / self._stages
        else:
            seconds = outside + sum(run.time for run in runs)
        return Timing(loads, seconds, max(runs, key=lambda run: run.time, default=None))

    def _add_pipeline(
        self, op: ops.Pipeline, count: int, loads: Sequence[Load]
    ) -> timetable.Simulation:
        costs = {}
        for task, work in op.work.items():
            load = self._block(work.block)
            loads[task[0]].add(load, count)
            costs[task] = load.seconds
        if self._clock.hides_waiting:
            # Shrinks the timetable to the time that the cores need for all its work.
            alone = timetable.simulate(op.timetable, count, costs)
            costs = {task: seconds * (1 - alone.idle_share) for task, seconds in costs.items()}
        return timetable.simulate(op.timetable, count, costs)

    def _block(self, block: Block) -> Load:
        load, steps = Load(), self._schedule.steps_inside(block)
        for step in steps:
            self._add_step(step, load)
        crossing = len(block.captures()) + len(block.parameters) + len(block.results)
        load.overhead += self._clock.latency(_PLUMBING * crossing, calls=1)
        return load

    def _add_step(self, step: Instruction, load: Load) -> None:
        clock, size = self._clock, sum(x.bytes for x in step.inputs)
        if isinstance(op := step.op, ops.Collective):
            load.communication += clock.collective(type(op), op.axes, size)
            load.overhead += clock.latency(len(step.inputs))
        elif isinstance(op, ops.Function):
            load.add(self._function(step, op))
        elif isinstance(op, ops.Loop):
            load.add(self._block(op.body))
        else:
            load.compute += clock.memory(2 * size) if isinstance(op, ops.Write) else 0
            load.overhead += clock.latency(len(step.outputs))

    def _function(self, step: Instruction, op: ops.Function) -> Load:
        load = Load(overhead=self._clock.latency(len(step.values), calls=1))
        for kernel in op.body:
            self._add_kernel(kernel, load)
        # Where there are lanes, a kernel has one core. The device's others run the other lanes,
        # and are idle during work that is not shared out.
        cores = max(1.0, min(self._clock.cores, self._schedule.rewrites.lanes))
        if step.lane:
            load.overhead /= cores
        else:
            load.compute *= cores
        return load

    def _add_kernel(self, kernel: Instruction, load: Load) -> None:
        clock, op = self._clock, kernel.op
        if is_view(kernel):
            load.overhead += clock.latency(1)
            return
        if isinstance(op, ops.Tiled):
            for member in op.body * op.count:
                self._add_kernel(member, load)
            load.compute += clock.memory(2 * sum(x.bytes for x in kernel.values))
            load.overhead += clock.latency(0, calls=op.count)
            return
        touched = kernel.outputs * 2 if isinstance(op, ops.Gather) else kernel.values
        size, passes = sum(x.bytes for x in touched), 1
        if operations := kernel.flops:
            load.flops += operations
        elif isinstance(op, ops.Fused):
            operations = sum(map(_element_operations, op.body))
        else:
            operations = _element_operations(kernel)
            # Uncompiled, each operation of a random draw is a pass over memory.
            passes = op.fn.cost if isinstance(op, ops.Map) and op.fn.is_random else 1
        load.compute += clock.arithmetic(operations, type(op)) + clock.memory(passes * size)
        load.overhead += clock.latency(passes, calls=isinstance(op, ops.Fused))


def _element_operations(instruction: Instruction) -> int:
    op = instruction.op
    entries = (instruction.inputs if isinstance(op, ops.Reduce) else instruction.outputs)[0].size
    return entries * (op.fn.cost if isinstance(op, ops.Map) else 1)
