"""Orders the ways to run a model, so that the best are among the first to be worked out in full.

Each candidate has a guess and a floor, for its time and for its memory. The guesses decide what
comes next, and each full result corrects the guesses for candidates with like options. Only the
floors rule a candidate out, so a search that runs to its end has found the optimum.
"""

from collections.abc import Sequence

import numpy as np

from meshipu.cost.sketch import Costs
from meshipu.passes.options import Options

# The share of the activations that recomputing keeps on a single stage.
_KEPT = 0.3
# Fusion does not store about half of what the backward pass uses.
_STORED = 0.5

# The positions of a layout and of some options.
Candidate = tuple[int, int]


class Agenda:
    """The candidates that are left: each of some layouts, with each of some options.

    Args:
        costs: The sketch of each layout.
        options: Micro-batches, and ways to save memory.
        batch: The number of examples.
        memory: What a device may hold.
        sections: How many sections the stages share out.
        hides_waiting: As in `Hosting`.
    """

    def __init__(
        self,
        costs: Sequence[Costs],
        options: Sequence[Options],
        batch: int,
        memory: float,
        sections: int,
        hides_waiting: bool,
    ) -> None:
        self._limit = memory
        # Layouts go down the rows of each array, and options along its columns.
        x = Costs(*np.array(costs, np.float32).T[:, :, None])
        count = self._counts = np.array([each.micro_batches for each in options], np.float32)
        recompute = np.array([each.recompute for each in options])
        shards = np.array([each.shard_state is not None for each in options])
        gathers = np.array([each.shard_level == "weights" for each in options])
        stages, replicas = self._stages, _ = np.asarray(x.stages), np.asarray(x.replicas)
        slot_parts, weight_parts = np.where(shards, replicas, 1), np.where(gathers, replicas, 1)

        rows = np.ceil(batch / replicas)
        padding = count * np.ceil(np.ceil(batch / count) / replicas) / rows
        passes = (x.products + x.examples) * padding + count * x.repeated
        passes = passes * np.where(recompute, 4 / 3, 1) + gathers * count * 1.5 * x.gradients
        busiest = np.ceil(sections / stages) * stages / sections
        filling = 1 if hides_waiting else busiest + (stages - 1) / count
        self._time = (passes * filling + x.gradients + x.update / slot_parts) / stages
        self._time_floor = x.products / stages * np.minimum(padding, 1)

        self._state = (x.weights / weight_parts + x.optimizer / slot_parts) / stages
        waiting = np.where(recompute, np.where(stages > 1, 1, _KEPT), np.minimum(stages, count))
        activations = _STORED * x.saved * padding / count * waiting / stages
        sums = x.weights / weight_parts / stages
        # A step is atomic, so the new state and the old exist together.
        self._transient = np.maximum(activations, self._state) + sums

        self._open = (count <= np.maximum(rows, count.min())) & (
            ~shards | (replicas > 1) | shards.all()
        )
        self._kinds = (stages > 1) + 2 * (
            (count > 1) + 2 * (recompute + 2 * (shards * 1 + gathers))
        )
        self._time_ratios: dict[int, float] = {}
        self._memory_ratios: dict[int, float] = {}
        self.size = int(self._open.sum())

    def left(self, slowest: float, smallest: float) -> np.ndarray:
        """The candidates that could beat `slowest`, and fit or else be below `smallest`."""
        small_enough = self._state <= max(self._limit, smallest)
        return self._open & (self._time_floor < slowest) & small_enough

    def take(self, left: np.ndarray, postponed: Sequence[int] = ()) -> Candidate:
        """Removes the fastest that seems to fit, or else the smallest.

        The layouts at the `postponed` positions are taken only if no others seem to fit.
        """
        memory = self._state + self._transient * self._ratios(self._memory_ratios)
        fitting = left & (memory <= self._limit)
        others = fitting.copy()
        others[list(postponed)] = False
        fitting = others if others.any() else fitting
        if fitting.any():
            scores = np.where(fitting, self._time * self._ratios(self._time_ratios), np.inf)
        else:
            scores = np.where(left, memory, np.inf)
        candidate = divmod(int(scores.argmin()), scores.shape[1])
        self._open[candidate] = False
        return candidate

    def _ratios(self, known: dict[int, float]) -> np.ndarray:
        """Options that have not been tried get the benefit of the doubt."""
        default = min(known.values(), default=1.0)
        return np.array([known.get(kind, default) for kind in range(self._kinds.max() + 1)])[
            self._kinds
        ]

    def learn(self, candidate: Candidate, seconds: float, memory: float) -> None:
        kind, transient = int(self._kinds[candidate]), memory - self._state[candidate]
        self._time_ratios[kind] = seconds / self._time[candidate]
        self._memory_ratios[kind] = transient / self._transient[candidate]

    def refuse(self, candidate: Candidate) -> None:
        """Puts last all that have the stages and micro-batches of one that the compiler refused."""
        stages, count = self._stages[candidate[0]], self._counts[candidate[1]]
        self._transient[(self._stages == stages) & ((self._counts > 1) == (count > 1))] = 1e30
