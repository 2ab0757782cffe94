"""How many cores this process has, and whether lowered programs share out work among them."""

import os

from meshipu.errors import UserError

SWITCH = "MESHIPU_REWRITES"
# With more cores than this, lanes would be too thin, and kernels keep their own threads.
_LANE_CORES = 4


def rewrites_enabled() -> bool:
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise UserError(f"{SWITCH} is {setting!r}. Set it to 0 for no rewrites, or to 1.")
    return setting == "1"


def has_lanes(cores: int) -> bool:
    """Whether lanes and devices keep all cores busy, so that a kernel should use only one."""
    return rewrites_enabled() and cores <= _LANE_CORES


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
