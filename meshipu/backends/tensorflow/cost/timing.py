"""Predicts how long the steps of a schedule take.

A kernel takes its arithmetic at the device's rate, plus its bytes at the memory's bandwidth, plus a
fixed latency. Nothing overlaps, except that the stages of a pipeline, and the lanes of a device,
work at the same time.
"""

from collections.abc import Sequence

from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.cores import lanes_fill
from meshipu.cost.clock import Clock, Load, Passes, Timing, element_operations
from meshipu.cost.traffic import Collective
from meshipu.ir import ops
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
        loads, pipelines = [Load() for _ in range(self._stages)], []
        for step in steps:
            if isinstance(op := step.op, ops.Pipeline):
                passes = {task: self._block(work.block) for task, work in op.work.items()}
                pipelines.append(Passes(op, step.inputs[0].literal, passes))
            else:
                self._add_step(step, loads[step.place])
        return self._clock.add_up(loads, pipelines, traffic)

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
        # Where lanes fill the cores, a kernel has one. The device's others run the other lanes,
        # and are idle during work that is not shared out.
        cores = max(1.0, min(self._clock.cores, self._schedule.rewrites.lanes))
        if step.lane:
            load.overhead /= cores
        elif lanes_fill(self._clock.hardware.shared_cores or 1):
            load.compute *= cores
        axes = self._schedule.repeats.shared_along(step)
        if self._clock.shares_memory(axes):
            load.compute /= self._clock.mesh.count(axes)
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
            operations = sum(map(element_operations, op.body))
        else:
            operations = element_operations(kernel)
            # Uncompiled, each operation of a random draw is a pass over memory.
            passes = op.fn.cost if isinstance(op, ops.Map) and op.fn.is_random else 1
        load.compute += clock.arithmetic(operations, type(op)) + clock.memory(passes * size)
        load.overhead += clock.latency(passes, calls=isinstance(op, ops.Fused))
