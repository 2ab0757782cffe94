"""The cores and GPUs of this process, and whether lowered programs share out work among cores."""

import functools
import itertools
import os
from pathlib import Path

from meshipu.errors import UserError

SWITCH = "MESHIPU_REWRITES"
# More lanes would be too thin. With more cores than this, kernels keep their threads as well.
MOST_LANES = 4
_DEVICE_FILES = Path("/dev")


def rewrites_enabled() -> bool:
    setting = os.environ.get(SWITCH) or "1"
    if setting not in ("0", "1"):
        raise UserError(f"{SWITCH} is {setting!r}. Set it to 0 for no rewrites, or to 1.")
    return setting == "1"


def lanes_fill(cores: int) -> bool:
    """Whether lanes and devices keep all cores busy, so that a kernel should use only one."""
    return rewrites_enabled() and cores <= MOST_LANES


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def has_avx512() -> bool:
    import numpy as np

    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    return not {"AVX512F", "X86_V4"}.isdisjoint(extensions.get("found", ()))


def gpus() -> list[str]:
    """The NVIDIA GPUs that this process may use, by their ids for CUDA_VISIBLE_DEVICES.

    It loads no driver, which would start threads, and so cannot tell whether CUDA works.
    """
    count = sum(os.access(x, os.R_OK | os.W_OK) for x in _DEVICE_FILES.glob("nvidia[0-9]*"))
    present = [str(number) for number in range(count)]
    if not present or "CUDA_VISIBLE_DEVICES" not in os.environ:
        return present
    named = map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    # CUDA reads the list up to the first entry that names no device.
    return list(itertools.takewhile(lambda x: x in present or x[:4] in ("GPU-", "MIG-"), named))
