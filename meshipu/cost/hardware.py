"""The few numbers about a machine that predictions rest on. Units are bytes and seconds."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from meshipu.cores import usable_cores
from meshipu.errors import UserError
from meshipu.ir.layout import STAGE_AXIS, Layout, Mesh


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
        devices_per_host: None puts all devices on one host. For TPUs, those of a slice.
        half_product_flops: The rate of a product of 16-bit operands, if that is another.
            Convolutions gain as much.
        peak_flops: The maker's best rate. It only serves to report a step's share of it.
        torus_dimensions: For TPUs, those of the grid that joins a slice. `inside_host` is then the
            sum of a device's links.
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
    half_product_flops: float | None = None
    peak_flops: float | None = None
    torus_dimensions: int | None = None


def assumed_hardware() -> Hardware:
    """This machine's cores and memory, at the speeds of an ordinary core."""
    cores = usable_cores()
    return Hardware(
        name=f"this machine's {cores} core{'s' * (cores > 1)}, at assumed speeds",
        memory=machine_memory(),
        product_flops=7e10 * cores,
        convolution_flops=5e10 * cores,
        element_flops=2e10 * cores,
        memory_bandwidth=2e10 * math.sqrt(cores),
        kernel_latency=2e-6,
        call_latency=3e-5,
        inside_host=Link(1e10 * math.sqrt(cores), 3e-5),
        shared_cores=cores,
    )


class Hosting:
    """How a mesh lies on the hardware's hosts. Its first axis is the outermost.

    Attributes:
        neighbours: How many of its devices share a host.
        sharers: Among how many devices a host's memory and rates are divided.
        cores: Each device's share of the cores. An accelerator counts as one core.
        hides_waiting: Whether a stage that waits leaves its cores to all the others.
    """

    def __init__(self, hardware: Hardware, mesh: Mesh) -> None:
        self.hardware, self.mesh = hardware, mesh
        self.neighbours = neighbours = min(mesh.size, hardware.devices_per_host or mesh.size)
        self.sharers = neighbours if hardware.shared_cores else 1
        self.cores = (hardware.shared_cores or 1) / self.sharers
        self.hides_waiting = self.sharers == mesh.size
        self._crossing, self._near, reach = set(), {}, 1
        for axis, size in reversed(mesh.axes):
            self._near[axis] = 1 if neighbours % reach else math.gcd(size, neighbours // reach)
            reach *= size
            if neighbours < mesh.size and neighbours % reach:
                self._crossing.add(axis)

    def shares_memory(self, axes: Iterable[str]) -> bool:
        """Whether the devices along `axes` use one copy of what they reduce or gather."""
        return bool(self.hardware.shared_cores) and self._crossing.isdisjoint(axes)

    def near(self, axes: Iterable[str]) -> int:
        """How many of the devices along `axes` share a host."""
        return math.prod(self._near.get(axis, 1) for axis in axes)

    @property
    def peak_flops(self) -> float:
        """That of all the devices. Without a maker's figure, it is the profile's best rate."""
        hardware = self.hardware
        each = hardware.peak_flops or hardware.half_product_flops or hardware.product_flops
        return each * self.mesh.size / self.sharers

    def link(self, axes: Iterable[str]) -> Link:
        hardware = self.hardware
        if self._crossing.isdisjoint(axes):
            return hardware.inside_host
        if hardware.between_hosts is None:
            raise UserError(
                f"{self.mesh.size} devices need several hosts of {hardware.devices_per_host}, but "
                "the hardware profile has no [between_hosts]. Add its bandwidth and latency."
            )
        return hardware.between_hosts


def quietest_first(layout: Layout, sent: Mapping[str, float]) -> Mesh:
    """The mesh as it lies on hosts: the axis that carries the most bytes crosses the fewest."""
    batch = layout.axes_of("batch")

    def loudness(axis: tuple[str, int]) -> tuple[float, bool, bool]:
        return sent.get(axis[0], 0), axis[0] not in batch, axis[0] != STAGE_AXIS

    return Mesh(tuple(sorted((axis for axis in layout.mesh.axes if axis[1] > 1), key=loudness)))


def machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
