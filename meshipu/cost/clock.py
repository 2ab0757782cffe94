"""The time that arithmetic, memory and links take on some hardware, whichever back end runs them.

A collective takes a latency for each round of a tree, plus a ring's bytes.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshipu.cost.hardware import Hosting
from meshipu.cost.traffic import SEND, Collective
from meshipu.ir import ops, timetable
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import STAGE_AXIS


@dataclass
class Load:
    """One device's operations, and the seconds that it spends on each kind of work.

    Attributes:
        hidden: Further communication, during which it computes.
    """

    flops: float = 0.0
    compute: float = 0.0
    communication: float = 0.0
    overhead: float = 0.0
    hidden: float = 0.0

    @property
    def seconds(self) -> float:
        return self.compute + self.communication + self.overhead

    def add(self, other: "Load", times: float = 1) -> None:
        own = vars(self)
        for name, amount in vars(other).items():
            own[name] += times * amount


class Passes(NamedTuple):
    """A pipeline, with the load of each of its tasks for one micro-batch."""

    op: ops.Pipeline
    micro_batches: int
    loads: Mapping[timetable.Task, Load]


class Timing(NamedTuple):
    """The load of each stage's devices, the time of the whole run, and its longest pipeline."""

    loads: list[Load]
    seconds: float
    pipeline: timetable.Simulation | None


def element_operations(instruction: Instruction) -> int:
    op = instruction.op
    entries = (instruction.inputs if isinstance(op, ops.Reduce) else instruction.outputs)[0].size
    return entries * (op.fn.cost if isinstance(op, ops.Map) else 1)


class Clock(Hosting):
    """The time that work takes one device of a mesh, while all the others work too."""

    @property
    def _crowding(self) -> float:
        """A small op keeps one core busy, so devices wait for each other only if they are more."""
        return max(1.0, 1 / self.cores)

    def arithmetic(
        self, operations: float, kind: type[ops.AnyOp], is_narrow: bool = False
    ) -> float:
        """`is_narrow` says that a product's operands have 16 bits."""
        hardware = self.hardware
        if not issubclass(kind, ops.Attending | ops.Contract | ops.Convolve):
            return self.sharers * operations / hardware.element_flops
        rate = hardware.convolution_flops if kind is ops.Convolve else hardware.product_flops
        if is_narrow and hardware.half_product_flops:
            rate *= hardware.half_product_flops / hardware.product_flops
        return self.sharers * operations / rate

    def memory(self, size: float) -> float:
        return self.sharers * size / self.hardware.memory_bandwidth

    def latency(self, kernels: float, calls: float = 0) -> float:
        hardware = self.hardware
        return self._crowding * (kernels * hardware.kernel_latency + calls * hardware.call_latency)

    def send(self, offered: float, count: float = 1) -> float:
        """The time of `count` transfers from one stage to another, of so many bytes in all."""
        return self._transfer(
            [STAGE_AXIS], 2, offered * (not self.shares_memory([STAGE_AXIS])), count
        )

    def collective(
        self, kind: type[ops.Collective], axes: Sequence[str], offered: float, count: float = 1
    ) -> float:
        """The time of `count` collectives, to which each device offers so many bytes in all."""
        members = math.prod(self.mesh.sizes[axis] for axis in axes)
        others, shared = (members - 1) / members, self.shares_memory(axes)
        shares: dict[type, float] = {
            ops.AllReduce: 2 * others,
            ops.AllGather: 1 if shared else members - 1,
            # Devices that share memory reduce the whole, and then copy their parts out of it.
            ops.ReduceScatter: 2 * others + 1 / members if shared else others,
        }
        return self._transfer(axes, members, shares.get(kind, others) * offered, count)

    def in_tiers(
        self, kind: type[ops.Collective], axes: Sequence[str], offered: float, count: float = 1
    ) -> float:
        """As `collective`, if the devices of a host meet first, and each takes a part further.

        The tiers work at once, on successive pieces. So their latencies add up, and the slower
        one's bytes count.
        """
        members, near = math.prod(self.mesh.sizes[axis] for axis in axes), self.near(axes)
        hosts, inside, link = members // near, self.hardware.inside_host, self.link(axes)
        if kind is ops.Exchange:
            return count * link.latency + self.sharers * offered / link.bandwidth
        if kind is ops.AllToAll:
            within, across = offered * (near - 1) / members, offered * (hosts - 1) / hosts
        else:
            whole = offered * {ops.AllGather: members, ops.AllReduce: 2}.get(kind, 1)
            within, across = whole * (near - 1) / near, whole * (hosts - 1) / members
        if near > 1 and (dimensions := self.hardware.torus_dimensions):
            # A group has only the links of those dimensions of the torus along which it lies.
            within *= dimensions / max(1, round(dimensions * math.log(near, self.neighbours)))
        waits = math.ceil(math.log2(near)) * inside.latency
        waits += math.ceil(math.log2(hosts)) * link.latency
        sending = max(within / inside.bandwidth, across / link.bandwidth)
        return count * self._crowding * waits + self.sharers * sending

    def add_up(
        self, loads: list[Load], pipelines: Iterable[Passes], traffic: Iterable[Collective]
    ) -> Timing:
        """Adds the pipelines, and what the stages send each other, to each stage's other load."""
        for x in (x for x in traffic if x.kind == SEND):
            loads[x.stage].communication += self.send(x.bytes * x.times, x.times)
        outside = max(load.seconds for load in loads)
        runs = [self._follow(passes, loads) for passes in pipelines]
        if self.hides_waiting:
            seconds = sum(load.seconds for load in loads) / len(loads)
        else:
            seconds = outside + sum(run.time for run in runs)
        return Timing(loads, seconds, max(runs, key=lambda run: run.time, default=None))

    def _follow(self, passes: Passes, loads: Sequence[Load]) -> timetable.Simulation:
        op, count, costs = passes.op, passes.micro_batches, {}
        for task, load in passes.loads.items():
            loads[task[0]].add(load, count)
            costs[task] = load.seconds
        if self.hides_waiting:
            # Shrinks the timetable to the time that the cores need for all its work.
            alone = timetable.simulate(op.timetable, count, costs)
            costs = {task: seconds * (1 - alone.idle_share) for task, seconds in costs.items()}
        return timetable.simulate(op.timetable, count, costs)

    def _transfer(self, axes: Sequence[str], members: int, sent: float, count: float) -> float:
        link, shared = self.link(axes), self.shares_memory(axes)
        rounds = self._crowding if shared else math.ceil(math.log2(members))
        return count * rounds * link.latency + self.sharers * sent / link.bandwidth
