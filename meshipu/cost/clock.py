"""The time that arithmetic, memory and links take on some hardware, whichever back end runs them.

A collective takes a latency for each round of a tree, plus a ring's bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshipu.cost.hardware import Hosting
from meshipu.ir import ops, timetable
from meshipu.ir.layout import STAGE_AXIS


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

    def arithmetic(self, operations: float, kind: type[ops.AnyOp]) -> float:
        hardware = self.hardware
        rates = {ops.Contract: hardware.product_flops, ops.Convolve: hardware.convolution_flops}
        kind = ops.Contract if issubclass(kind, ops.Attending) else kind
        return self.sharers * operations / rates.get(kind, hardware.element_flops)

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

    def _transfer(self, axes: Sequence[str], members: int, sent: float, count: float) -> float:
        link, shared = self.link(axes), self.shares_memory(axes)
        rounds = self._crowding if shared else math.ceil(math.log2(members))
        return count * rounds * link.latency + self.sharers * sent / link.bandwidth
