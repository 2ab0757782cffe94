"""The few numbers about a machine that predictions rest on. Units are bytes and seconds."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from meshipu.errors import UserError
from meshipu.plan.layout import STAGE_AXIS, Layout, Mesh


@dataclass(frozen=True)
class Link:
    """How fast one device sends, and how long a message takes however short it is."""

    bandwidth: float
    latency: float


@dataclass(frozen=True)
class Hardware:
    """Identical devices on identical hosts.

    Attributes:
        memory: What one device can hold.
        product_flops: Operations a second in a large matrix product.
        convolution_flops: The same in a convolution.
        element_flops: The same in a compiled chain of element-wise operations.
        memory_bandwidth: Bytes read and written a second.
        kernel_latency: The time that the smallest op takes.
        call_latency: The time that calling the smallest function takes.
        shared_cores: For logical CPU devices, the cores of a host. Its devices then share the
            memory, the rates and the bandwidths, so more devices are no faster than one.
        devices_per_host: None puts all devices on one host.
    """

    name: str
    memory: float
    product_flops: float
    convolution_flops: float
    element_flops: float
    memory_bandwidth: float
    kernel_latency: float
    call_latency: float
    inside_host: Link
    between_hosts: Link | None = None
    shared_cores: int | None = None
    devices_per_host: int | None = None

    @classmethod
    def assumed(cls) -> "Hardware":
        """This machine's cores and memory, at the speeds of an ordinary core."""
        cores = usable_cores()
        return cls(
            name=f"this machine's {cores} core{'s' * (cores > 1)}, at assumed speeds",
            memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
            product_flops=7e10 * cores,
            convolution_flops=5e10 * cores,
            element_flops=2e10 * cores,
            memory_bandwidth=2e10 * math.sqrt(cores),
            kernel_latency=2e-6,
            call_latency=3e-5,
            inside_host=Link(1e10 * math.sqrt(cores), 3e-5),
            shared_cores=cores,
        )

    def neighbours(self, devices: int) -> int:
        """How many of a mesh's devices are on one host."""
        return min(devices, self.devices_per_host or devices)

    def sharers(self, devices: int) -> int:
        """Among how many devices the memory and the rates are divided."""
        return self.neighbours(devices) if self.shared_cores else 1

    def compiles(self, devices: int) -> bool:
        """Whether the engine fuses instructions for a mesh of this size."""
        return worth_compiling(self.sharers(devices), self.shared_cores or 1)

    def is_inside_host(self, mesh: Mesh, axes: Collection[str]) -> bool:
        """Whether devices that differ only along `axes` share a host. The first is outermost."""
        neighbours, order = self.neighbours(mesh.size), list(mesh.sizes)
        outermost = min(map(order.index, axes))
        reach = math.prod(mesh.sizes[axis] for axis in order[outermost:])
        return neighbours == mesh.size or neighbours % reach == 0

    def link(self, mesh: Mesh, axes: Collection[str]) -> Link:
        if self.is_inside_host(mesh, axes):
            return self.inside_host
        if self.between_hosts is None:
            raise UserError(
                f"{mesh.size} devices need several hosts of {self.devices_per_host}, but the "
                "hardware profile has no [between_hosts]. Add its bandwidth and latency."
            )
        return self.between_hosts


def quietest_first(layout: Layout, sent: Mapping[str, float]) -> Mesh:
    """The mesh as it lies on hosts: the axis that carries the most bytes crosses the fewest."""
    batch = layout.axis_of("batch")

    def loudness(axis: tuple[str, int]) -> tuple[float, bool, bool]:
        return sent.get(axis[0], 0), axis[0] != batch, axis[0] != STAGE_AXIS

    return Mesh(tuple(sorted((axis for axis in layout.mesh.axes if axis[1] > 1), key=loudness)))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worth_compiling(cpu_devices: int, cores: int) -> bool:
    """Each device compiles for itself. Far more CPU devices than cores only imitate a mesh, and
    would spend longer compiling than they could gain.
    """
    return cpu_devices <= max(4, cores)
