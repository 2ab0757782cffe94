"""Orders the ways to run a model, so that the best are among the first to be worked out in full.

Each candidate has a guess and a floor, for its time and for its memory. A guess is a sum of terms,
such as products, gathers of weights or saved activations. Full results correct each term by itself,
so what one candidate shows about a term is not held against another that lacks it. That is also how
the guesses come to follow a back end that fuses work or hides transfers.

The guesses decide what comes next. Only the floors rule a candidate out, so a search that runs to
its end has found the optimum.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from meshipu.cost.sketch import Costs
from meshipu.passes.options import Options

# Fusion does not store about half of what the backward pass uses.
_STORED = 0.5
# The forward pass's share of the work, which recomputation repeats.
_FORWARD = 1 / 3
# Doubling a term's weight is as unlikely as an error of this share in one result.
_INERTIA = 0.1
# However the results fall, no term counts for less.
_LEAST_WEIGHT = 0.02
# Other options for a layout that has a plan already must seem this much better than a new layout.
_NOVELTY = 0.03


class Result(NamedTuple):
    """What a candidate turned out to cost.

    Attributes:
        communication: What compute does not hide of the `traffic`.
        seconds: The whole step.
    """

    compute: float
    communication: float
    overhead: float
    traffic: float
    seconds: float
    memory: float


class Agenda:
    """The candidates, which are numbered: some layouts, each with some options.

    Args:
        costs: The sketch of each layout.
        options: Micro-batches, and ways to save memory.
        allowed: For each layout, whether it goes with each of the options.
        batch: The number of examples.
        memory: What a device may hold.
        sections: How many sections the stages share out.
        hides_waiting: As in `Hosting`.

    Attributes:
        rows: The position of each candidate's layout.
        columns: That of its options.
        seconds: The guess of its step time.
        memory: That of its peak.
        state: The floor of its peak.
    """

    def __init__(
        self,
        costs: Sequence[Costs],
        options: Sequence[Options],
        allowed: np.ndarray,
        batch: int,
        memory: float,
        sections: int,
        hides_waiting: bool,
    ) -> None:
        self._limit, table = memory, np.array(costs, float)
        counts = np.array([each.micro_batches for each in options])
        shares = np.ceil(batch / np.array([each.replicas for each in costs]))
        useful = counts <= np.maximum(shares, counts.min())[:, None]
        self.rows, self.columns = rows, columns = np.nonzero(allowed & useful)
        x = Costs(*table[rows].T)
        count = self._counts = counts[columns]
        recompute = np.array([each.recompute for each in options])[columns]
        shards = np.array([each.shard_level is not None for each in options])[columns]
        gathers = np.array([each.shard_level == "weights" for each in options])[columns]
        stages = self._stages = np.asarray(x.stages)
        slot_parts, weight_parts = np.where(shards, x.shards, 1), np.where(gathers, x.shards, 1)

        padding = count * np.ceil(np.ceil(batch / count) / x.replicas) / shares[rows]
        again, sums = recompute * _FORWARD, count > 1
        compute = [
            (1 + again) * padding * own for own in (x.products, x.attention, x.scoring, x.examples)
        ]
        compute += [x.update / slot_parts]
        compute += [2 * count * x.sweep, 3 * sums * count * x.sweep / weight_parts]
        communication = [
            (1 + again) * padding * x.moves,
            (1 + again) * count * x.meetings,
            2 * (stages - 1) * x.send * padding,
            ~shards * x.gradients,
            (shards & ~gathers) * (x.scatters + x.gathers),
            gathers * count * (x.scatters + 2 * x.gathers),
        ]
        overhead = [(1 + again) * count * x.kernels, np.asarray(x.kernels)]
        self._parts = [
            np.stack(own, 1) / stages[:, None]
            for own in (compute, communication, overhead, communication)
        ]
        busiest = np.ceil(sections / stages) * stages / sections
        self._filling = 1 if hides_waiting else busiest + (stages - 1) / count
        self._time_floor = x.products / stages * np.minimum(padding, 1)

        self.state = (x.weights / weight_parts + x.optimizer / slot_parts) / stages
        part = padding / count
        # With recomputation, a stage of a pipeline is repeated as a whole.
        repeated = np.where(sums & (stages > 1), 1 / stages, 1 / x.segments)
        held = _STORED * part * np.where(recompute, repeated, np.minimum(stages, count) / stages)
        peak = [
            self.state,
            x.weights / weight_parts / stages,  # The gradients.
            # A step is atomic, so the new state and the old exist together.
            self.state * np.where(held * x.saved > self.state, 0.1, 0.5),
            held * x.scores,
            held * x.saved,
            recompute * x.kept * part / stages,
            2 * x.largest * part,
            gathers * x.weights / min(sections, 16),
        ]
        self._peak = np.stack(peak, 1)

        self._kinds = (stages > 1) + 2 * (sums + 2 * (recompute + 2 * (shards * 1 + gathers)))
        self._families = 2 * rows + recompute
        self._open = np.ones(len(rows), bool)
        self._refused = np.zeros(len(rows), bool)
        self._results: dict[int, Result] = {}
        self._guess()

    def left(self, slowest: float, smallest: float) -> np.ndarray:
        """The candidates that could beat `slowest`, and fit or else be below `smallest`."""
        small_enough = self.state <= max(self._limit, smallest)
        return self._open & (self._time_floor < slowest) & small_enough

    def choose(
        self, left: np.ndarray, fastest: float | None, planned: Collection[int], fill: bool
    ) -> int:
        """The fastest that seems to fit and to beat the best, or else the nearest to that.

        Args:
            fastest: The time of the best plan so far.
            planned: The layouts that have a plan. To `fill` a ranking, they come last.
        """
        excess = np.log(np.maximum(self.memory / self._limit, 1))
        if fastest is None:
            scores = np.where(excess > 0, excess, -1 / (1 + self.seconds / self.seconds.min()))
        else:
            lag = np.log(self.seconds / fastest)
            scores = np.where(excess > 0, np.maximum(lag, 0) + (4 if fill else 2) * excess, lag)
        has_plan = np.isin(self.rows, list(planned))
        scores = (
            scores + has_plan * (1e3 if fill else _NOVELTY * (scores > 0)) + 1e6 * self._refused
        )
        return int(np.where(left, scores, np.inf).argmin())

    def learn(self, candidate: int, result: Result) -> None:
        self._open[candidate], self._results[candidate] = False, result
        self._guess()

    def refuse(self, candidate: int) -> None:
        """Puts last all that have the stages and micro-batches of one that the compiler refused."""
        stages, count = self._stages[candidate], self._counts[candidate]
        self._open[candidate] = False
        self._refused |= (self._stages == stages) & ((self._counts > 1) == (count > 1))

    def _guess(self) -> None:
        known = np.array(list(self._results), int)
        *parts, seconds, memory = (
            np.array(list(self._results.values())).reshape(-1, len(Result._fields)).T
        )
        *shown, traffic = (_fitted(x, known, own, seconds) for x, own in zip(self._parts, parts))
        busy = np.maximum(sum(shown), traffic)
        self.seconds = self._corrected(busy * self._filling, known, seconds)
        self.memory = self._corrected(_fitted(self._peak, known, memory, memory), known, memory)

    def _corrected(self, guesses: np.ndarray, known: np.ndarray, true: np.ndarray) -> np.ndarray:
        """Puts what the terms leave unexplained down to the options, and the rest to the layout."""
        guesses = np.maximum(guesses, np.finfo(np.float32).tiny)
        for groups, doubt in ((self._kinds, 1), (self._families, 0.1)):
            own, size = groups[known], groups.max(initial=0) + 1
            errors = np.bincount(own, np.log(true / guesses[known]), size)
            guesses = guesses * np.exp(errors / (np.bincount(own, minlength=size) + doubt))[groups]
        return guesses


def _fitted(
    terms: np.ndarray, known: np.ndarray, true: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Sums the terms, with weights near 1 that bring the `known` rows near to `true`."""
    seen = terms[known] / scale[:, None]
    errors = true / scale - seen.sum(1)
    changes = np.linalg.solve(seen.T @ seen + _INERTIA**2 * np.eye(terms.shape[1]), seen.T @ errors)
    return terms @ np.maximum(1 + changes, _LEAST_WEIGHT)
