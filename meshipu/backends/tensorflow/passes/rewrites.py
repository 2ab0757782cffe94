"""Decides which rewrites for speed a mesh gets. None of them changes more than rounding."""

from typing import NamedTuple

from meshipu.cores import MOST_LANES, rewrites_enabled
from meshipu.cost.hardware import Hosting


class Rewrites(NamedTuple):
    """What happens to a local program before it is cut into steps. The default is nothing.

    Attributes:
        fuse: Whether to compile groups of instructions.
        tiles: Whether to work through bulky values in tiles that fit a processor's cache.
        lanes: How many cores each device keeps busy, with a part of each large instruction.
        shares_updates: Whether replicas that share memory take turns at the optimizer's step.
        crowding: How many times as large as usual some work must be to get compiled.
    """

    fuse: bool = False
    tiles: bool = False
    lanes: int = 1
    shares_updates: bool = False
    crowding: float = 1.0

    @classmethod
    def for_cpus(cls, devices: int, at_once: int, cores: int) -> "Rewrites":
        """For so many logical devices on one host, of which `at_once` always work together.

        Each device compiles for itself. So the more of them share a core, the less is compiled.
        """
        if not rewrites_enabled():
            return cls()
        lanes = min(-(-cores // at_once), MOST_LANES)
        crowding = max(1, devices / max(4, cores)) ** 2
        return cls(fuse=True, tiles=True, lanes=lanes, shares_updates=True, crowding=crowding)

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
