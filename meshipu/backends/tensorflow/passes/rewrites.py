"""Decides which rewrites for speed a mesh gets. None of them changes more than rounding."""

from typing import NamedTuple

from meshipu.cores import has_lanes, rewrites_enabled
from meshipu.cost.hardware import Hosting


class Rewrites(NamedTuple):
    """What happens to a local program before it is cut into steps. The default is nothing.

    Attributes:
        fuse: Whether to compile groups of instructions.
        tiles: Whether to work through bulky values in tiles that fit a processor's cache.
        lanes: How many cores each device keeps busy, with a part of each large instruction.
    """

    fuse: bool = False
    tiles: bool = False
    lanes: int = 1

    @classmethod
    def for_cpus(cls, devices: int, at_once: int, cores: int) -> "Rewrites":
        """For so many logical devices on one host, of which `at_once` always work together.

        Each device compiles for itself. Far more devices than cores only imitate a mesh, and
        would spend longer compiling than they could gain.
        """
        if not rewrites_enabled():
            return cls()
        lanes = -(-cores // at_once) if has_lanes(cores) else 1
        return cls(fuse=devices <= max(4, cores), tiles=True, lanes=lanes)

    @classmethod
    def for_accelerators(cls) -> "Rewrites":
        return cls(fuse=rewrites_enabled())

    @classmethod
    def for_hosting(cls, hosting: Hosting) -> "Rewrites":
        """Those that the executor would choose on some other hardware."""
        mesh, cores = hosting.mesh, hosting.hardware.shared_cores
        if not cores:
            return cls.for_accelerators()
        rewrites = cls.for_cpus(hosting.neighbours, mesh.of_one_stage.size, cores)
        return rewrites.for_workers() if hosting.neighbours < mesh.size else rewrites

    def for_workers(self) -> "Rewrites":
        """A worker's kernels keep their threads, so it gets no lanes."""
        return self._replace(lanes=1)
