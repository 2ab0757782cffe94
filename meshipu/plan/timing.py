"""Predicts how long the steps of a schedule take.

A kernel takes its arithmetic at the device's rate, plus its bytes at the memory's bandwidth, plus a
fixed latency. A collective takes a latency for each round of a tree, plus a ring's bytes. Nothing
overlaps, except that the stages of a pipeline, and the lanes of a device, work at the same time.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshipu.plan import timetable
from meshipu.plan.hardware import Hosting
from meshipu.plan.program import COLLECTIVES, Block, Instruction
from meshipu.plan.rules.convolution import ROLES
from meshipu.plan.schedule import steps_for
from meshipu.plan.staging import cost
from meshipu.plan.traffic import Collective, Scheduler

# What an entry costs, in additions. Uncompiled, "Random" is that many passes over memory.
_COSTLY = dict.fromkeys(("Erf", "Exp", "Log", "Log1p", "Pow", "Sigmoid", "Softplus", "Tanh"), 10)
_COSTLY |= {"Random": 20, "RealDiv": 4, "Rsqrt": 4, "Sqrt": 4}
# The ops that carry one tensor into or out of a branch in a loop.
_PLUMBING = 3


def flops(instruction: Instruction) -> float:
    """The operations of a matrix product or a convolution. By convention nothing else counts."""
    if instruction.kind == "loop":
        return sum(map(flops, instruction.attrs["body"].instructions))
    return cost(instruction) if instruction.kind == "contract" or instruction.kind in ROLES else 0.0


def is_view(kernel: Instruction) -> bool:
    """Whether its result lies in the memory of its operand, as a lane's leading rows do."""
    if kernel.kind == "window":
        return bool(kernel.lane) and len(kernel.inputs) == 1 and kernel.attrs["position"] == 0
    return kernel.kind in ("after", "reshape")


def steps_of(block: Block, scheduler: Scheduler) -> list[Instruction]:
    """The steps that the executor makes of a task or of a loop's body."""
    ports = scheduler(block.instructions).provide(block.results)
    return [step.instruction for step in steps_for(ports)]


@dataclass
class Load:
    """One device's operations, and the seconds that it spends on each kind of work."""

    flops: float = 0.0
    compute: float = 0.0
    communication: float = 0.0
    overhead: float = 0.0

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.overhead

    def add(self, other: "Load", times: float = 1) -> None:
        for name, amount in vars(other).items():
            setattr(self, name, getattr(self, name) + times * amount)


class Timing(NamedTuple):
    """The load of each stage's devices, the time of the whole run, and its longest pipeline."""

    loads: list[Load]
    seconds: float
    pipeline: timetable.Simulation | None


class Clock(Hosting):
    """The time that work takes one device of a mesh, while all the others work too."""

    @property
    def _crowding(self) -> float:
        """A small op keeps one core busy, so devices wait for each other only if they are more."""
        return max(1.0, 1 / self.cores)

    def arithmetic(self, operations: float, kind: str) -> float:
        hardware = self.hardware
        rate = hardware.convolution_flops if kind in ROLES else hardware.element_flops
        return self.sharers * operations / (hardware.product_flops if kind == "contract" else rate)

    def memory(self, size: float) -> float:
        return self.sharers * size / self.hardware.memory_bandwidth

    def latency(self, kernels: float, calls: float = 0) -> float:
        hardware = self.hardware
        return self._crowding * (kernels * hardware.kernel_latency + calls * hardware.call_latency)

    def collective(self, kind: str, axes: Sequence[str], offered: float, count: float = 1) -> float:
        """The time of `count` collectives, to which each device offers so many bytes in all."""
        link, shared = self.link(axes), self.shares_memory(axes)
        members = 2 if kind == "send" else math.prod(self.mesh.sizes[axis] for axis in axes)
        others = (members - 1) / members
        share = {
            "all_reduce": 2 * others,
            "all_gather": 1 if shared else members - 1,
            # Devices that share memory reduce the whole, and then copy their parts out of it.
            "reduce_scatter": 2 * others + 1 / members if shared else others,
            "send": 0 if shared else 1,
        }.get(kind, others)
        rounds = self._crowding if shared else math.ceil(math.log2(members))
        return count * rounds * link.latency + self.sharers * share * offered / link.bandwidth


class Timer:
    """Adds up the steps of one run."""

    def __init__(self, clock: Clock, stages: int, scheduler: Scheduler) -> None:
        self._clock, self._stages, self._scheduler = clock, stages, scheduler

    def time(self, steps: Sequence[Instruction], traffic: Sequence[Collective]) -> Timing:
        """`traffic` tells what the stages send each other."""
        loads, runs = [Load() for _ in range(self._stages)], []
        for step in steps:
            if step.kind != "pipeline":
                self._add_step(step, loads[step.place])
        for x in (x for x in traffic if x.kind == "send"):
            seconds = self._clock.collective(x.kind, x.axes, x.bytes * x.times, x.times)
            loads[x.stage].communication += seconds
        outside = max(load.seconds for load in loads)
        for step in steps:
            if step.kind == "pipeline":
                runs.append(self._add_pipeline(step, loads))
        if self._clock.hides_waiting:
            seconds = sum(load.seconds for load in loads) / self._stages
        else:
            seconds = outside + sum(run.time for run in runs)
        return Timing(loads, seconds, max(runs, key=lambda run: run.time, default=None))

    def _add_pipeline(self, step: Instruction, loads: Sequence[Load]) -> timetable.Simulation:
        count, costs = step.inputs[0].literal, {}
        for task, work in step.attrs["work"].items():
            load = self._block(work.block)
            loads[task[0]].add(load, count)
            costs[task] = load.seconds
        if self._clock.hides_waiting:
            # Shrinks the timetable to the time that the cores need for all its work.
            alone = timetable.simulate(step.attrs["timetable"], count, costs)
            costs = {task: seconds * (1 - alone.idle_share) for task, seconds in costs.items()}
        return timetable.simulate(step.attrs["timetable"], count, costs)

    def _block(self, block: Block) -> Load:
        load, steps = Load(), steps_of(block, self._scheduler)
        for step in steps:
            self._add_step(step, load)
        crossing = len(block.captures()) + len(block.parameters) + len(block.results)
        load.overhead += self._clock.latency(_PLUMBING * crossing, calls=1)
        return load

    def _add_step(self, step: Instruction, load: Load) -> None:
        clock, size = self._clock, sum(x.bytes for x in step.inputs)
        if step.kind in COLLECTIVES:
            load.communication += clock.collective(step.kind, step.attrs["axes"], size)
            load.overhead += clock.latency(len(step.inputs))
        elif step.kind == "stage":
            load.add(self._stage(step))
        elif step.kind == "loop":
            load.add(self._block(step.attrs["body"]))
        else:
            load.compute += clock.memory(2 * size) if step.kind == "write" else 0
            load.overhead += clock.latency(len(step.outputs))

    def _stage(self, stage: Instruction) -> Load:
        load = Load(overhead=self._clock.latency(len(stage.inputs) + len(stage.outputs), calls=1))
        for kernel in stage.attrs["body"]:
            self._add_kernel(kernel, load)
        # Where there are lanes, a kernel has one core. The device's others run the other lanes,
        # and are idle during work that is not shared out.
        cores = max(1.0, min(self._clock.cores, self._clock.rewrites.lanes))
        if stage.lane:
            load.overhead /= cores
        else:
            load.compute *= cores
        return load

    def _add_kernel(self, kernel: Instruction, load: Load) -> None:
        clock, kind = self._clock, kernel.kind
        if is_view(kernel):
            load.overhead += clock.latency(1)
            return
        if kind == "pieces":
            for member in kernel.attrs["piece"].attrs["body"] * kernel.attrs["count"]:
                self._add_kernel(member, load)
            copied = sum(x.bytes for x in (*kernel.inputs, *kernel.outputs))
            load.compute += clock.memory(2 * copied)
            load.overhead += clock.latency(0, calls=kernel.attrs["count"])
            return
        touched = kernel.outputs * 2 if kind == "gather" else (*kernel.inputs, *kernel.outputs)
        size, passes = sum(x.bytes for x in touched), 1
        if operations := flops(kernel):
            load.flops += operations
        elif kind == "fused":
            operations = sum(map(_element_operations, kernel.attrs["body"]))
        else:
            operations = _element_operations(kernel)
            passes = _COSTLY["Random"] if kernel.attrs.get("op") == "Random" else 1
        load.compute += clock.arithmetic(operations, kind) + clock.memory(passes * size)
        load.overhead += clock.latency(passes, calls=kind == "fused")


def _element_operations(instruction: Instruction) -> int:
    entries = (instruction.inputs if instruction.kind == "reduce" else instruction.outputs)[0].size
    return entries * _COSTLY.get(instruction.attrs.get("op", ""), 1)
