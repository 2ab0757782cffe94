"""The time that a workload's matrix products would take at the best rate that NumPy reaches."""

import time
from typing import Any

import numpy as np

from benchmarks.workloads import Workload

# Side of the square matrices: tries in each turn.
_TRIES = {1024: 8, 2048: 3}


class Floor:
    def __init__(self, flops: int) -> None:
        self._flops = flops
        rng = np.random.default_rng(0)
        self._matrices = {side: rng.random((3, side, side), np.float32) for side in _TRIES}

    def check(self) -> dict[str, Any]:
        """It computes none of the workload, so it has no results to compare."""
        return {}

    def step(self, count: int) -> dict[str, Any]:
        rate = max(self._rate(side) for side, tries in _TRIES.items() for _ in range(tries))
        return {"seconds": count * self._flops / rate}

    def _rate(self, side: int) -> float:
        left, right, product = self._matrices[side]
        began = time.perf_counter()
        np.matmul(left, right, out=product)
        return 2 * side**3 / (time.perf_counter() - began)


def build(workload: Workload, devices: int) -> Floor:
    """NumPy has all the cores, which any number of devices share."""
    return Floor(workload.flops())
