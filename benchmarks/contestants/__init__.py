"""The workloads, written once for each framework. A process imports only one of these modules."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

_CHECKED_STEPS = 3


class Contestant:
    """Takes steps, and answers the commands of `benchmarks.contest`."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self.batches = batches
        self._coming = itertools.cycle(batches)

    def run(self, batch: Any) -> Any:
        """One step. Returns its loss or its tokens, as anything that NumPy can wait for."""
        raise NotImplementedError

    def check(self) -> dict[str, Any]:
        """Steps on one batch, so that the losses show what the updates did."""
        results = [np.asarray(self.run(self.batches[0])) for _ in range(_CHECKED_STEPS)]
        return {"results": np.stack(results).tolist()}

    def step(self, count: int) -> dict[str, Any]:
        for batch in itertools.islice(self._coming, count):
            result = self.run(batch)
        if not np.isfinite(np.asarray(result)).all():
            raise FloatingPointError("Training has diverged, so its timings mean nothing.")
        return {}
