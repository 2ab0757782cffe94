"""A model of 100 million parameters, measured in the processes that train it."""

import numpy as np
import pytest

from benchmarks import memory
from tests.cluster.running import require_namespaces


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_each_of_four_workers_holds_a_quarter_and_its_peak_shows_it():
    """The peaks cover starting, training, saving, verifying and resuming."""
    require_namespaces()
    alone, shared = memory.sharded(None), memory.sharded("weights")
    state = shared["state"]
    assert shared["parameters"] >= 10**8 and state == 3 * 4 * shared["parameters"]
    np.testing.assert_allclose(shared["losses"], alone["losses"], rtol=0, atol=1e-4)
    assert alone["held"] == [state]
    assert len(shared["held"]) == 4 and max(shared["held"]) <= 0.3 * state
    *workers, _ = memory.growth(shared)
    assert len(workers) == 4 and max(workers) < state
    assert memory.growth(alone)[0] - max(workers) > 0.7 * 2 * state
