"""Cuts a sequence of pieces into consecutive groups whose costs are as even as can be."""

import itertools
import math
from collections.abc import Callable, Sequence

from meshipu.errors import UserError


def balanced_cuts(costs: Sequence[float], groups: int) -> tuple[range, ...]:
    """Returns the indices of each group's pieces. No group is empty.

    The dearest group is as cheap as possible. Among such splits the one with the least variance
    wins, and then the one whose cuts come first. It takes `groups * len(costs) ** 2` steps.

    >>> balanced_cuts([4, 1, 1, 2, 3], 3)
    (range(0, 1), range(1, 4), range(4, 5))
    """
    if not 1 <= groups <= len(costs):
        raise UserError(f"Cannot cut {len(costs)} pieces into {groups} groups that are not empty.")
    if not all(0 <= cost < math.inf for cost in costs):
        raise UserError(f"Costs must be finite and not negative, but they are {list(costs)}.")
    sums = [0, *itertools.accumulate(costs)]
    # The two aims cannot share one search: the best tail for the first is often not the best for
    # the second. The total is fixed, so the least sum of squares is the least variance.
    limit, _ = _search(sums, groups, max)
    _, ends = _search(
        sums, groups, lambda cost, rest: cost**2 + rest if cost <= limit else math.inf
    )
    return tuple(itertools.starmap(range, itertools.pairwise((0, *ends))))


def _search(
    sums: Sequence[float], groups: int, score: Callable[[float, float], float]
) -> tuple[float, tuple[int, ...]]:
    """The least score and its groups' ends. `score` joins a group's cost to the later groups'."""
    count = len(sums) - 1
    # The best way to cut the pieces from each start onwards, into one more group each round.
    best: dict[int, tuple[float, tuple[int, ...]]] = {count: (0, ())}
    for made in range(1, groups + 1):
        earlier = {}
        for start in range(groups - made, count - made + 1):
            value, end = min(
                (score(sums[end] - sums[start], rest), end)
                for end, (rest, _) in best.items()
                if end > start
            )
            earlier[start] = value, (end, *best[end][1])
        best = earlier
    return best[0]
