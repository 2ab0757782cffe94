"""Random graphs, cut into stages and micro-batches, give the values and gradients of an oracle."""

from unittest import mock

import pytest

from meshipu.ir.timetable import SCHEDULES
from meshipu.passes.pipeline import micro_batches, stages, totals
from tests.named import compound_kinds  # noqa: F401  (Registers its kinds.)
from tests.named.operation_kinds import KINDS
from tests.named.random_graphs import Case, error_of

pytestmark = pytest.mark.conformance

# The last takes the ranks of a top_k for its batch.
QUICK = [*range(0, len(KINDS), 4), 63]
FULL = [seed for seed in range(2 * len(KINDS)) if seed not in QUICK]


class Pipelined(Case):
    """Any one dimension stands for the batch, and half of all inputs are weights."""

    def __init__(self, seed):
        super().__init__(seed, KINDS)
        dims = [dim for v in self.values for dim in v.tensor.shape.dims]
        self.batch = self.choice([dim for dim in dims if dim.size > 1] or dims).name
        self.mesh_shape = f"stage:{self.choice([1, 2, 3])},{self.mesh_shape}"
        self.pipelining = {
            "micro_batches": self.choice([1, 2, 2, 3, 3, 4]),
            "schedule": self.choice(SCHEDULES),
            "recompute": self.chance(0.5),
        }

    def choice(self, options):
        return super().choice(["import", "variable"] if "replicated" in options else options)

    def _placement(self):
        while (placement := super()._placement())[0].count(":") > 2:
            pass
        return placement

    def run_pipelined(self):
        self.options = {**self.options, **self.pipelining}
        # Graphs this small would seldom start to split, or be refused as not worth it.
        with (
            mock.patch.object(micro_batches, "BATCH", self.batch),
            mock.patch.object(
                micro_batches._MicroBatches, "_has_weights", lambda *_: self.chance(0.7)
            ),
            mock.patch.object(micro_batches, "largest_batch", return_value=8),
            mock.patch.object(stages, "_check_work"),
            mock.patch.object(totals, "_check_sweeps"),
        ):
            return self.run(self.results)


@pytest.mark.parametrize("seed", [*QUICK, *(pytest.param(s, marks=pytest.mark.full) for s in FULL)])
def test_values_and_gradients_match_the_oracle(seed):
    case = Pipelined(seed)
    if case.is_random:
        twin = Pipelined(seed)
        expected = twin.run(twin.results, one_device=True)
    else:
        expected = [v.expected for v in case.results] + list(case.final_variables.values())
    try:
        found = case.run_pipelined()
    except Exception as error:
        error.add_note(f"batch {case.batch}, {case}")
        raise
    errors = [error_of(*pair, case) for pair in zip(found, expected, strict=True)]
    assert max(errors) <= 1, f"batch {case.batch}, {case}"
