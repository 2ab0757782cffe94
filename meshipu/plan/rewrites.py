"""Decides which rewrites for speed a mesh gets. None of them changes more than rounding."""

import os
from typing import NamedTuple

from meshipu.errors import UserError

SWITCH = "MESHIPU_REWRITES"
# With more cores than this, lanes would be too thin, and kernels keep their own threads.
_LANE_CORES = 4


class Rewrites(NamedTuple):
    """What happens to a local program before it is cut into steps. The default is nothing.

    Attributes:
        fuse: Whether to compile groups of instructions.
        pieces: Whether to work through bulky values in pieces that fit a processor's cache.
        lanes: How many cores each device keeps busy, with a part of each large instruction.
    """

    fuse: bool = False
    pieces: bool = False
    lanes: int = 1

    @classmethod
    def for_cpus(cls, devices: int, at_once: int, cores: int) -> "Rewrites":
        """For so many logical devices on one host, of which `at_once` always work together.

        Each device compiles for itself. Far more devices than cores only imitate a mesh, and
        would spend longer compiling than they could gain.
        """
        if not enabled():
            return cls()
        lanes = -(-cores // at_once) if has_lanes(cores) else 1
        return cls(fuse=devices <= max(4, cores), pieces=True, lanes=lanes)

    @classmethod
    def for_accelerators(cls) -> "Rewrites":
        return cls(fuse=enabled())


def enabled() -> bool:
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise UserError(f"{SWITCH} is {setting!r}. Set it to 0 for no rewrites, or to 1.")
    return setting == "1"


def has_lanes(cores: int) -> bool:
    """Whether lanes and devices keep all cores busy, so that a kernel should use only one."""
    return enabled() and cores <= _LANE_CORES


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
