"""Finds where a graph can be cut, and groups the sections so that their costs are even."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

from meshipu.errors import UserError

Node = TypeVar("Node", bound=Hashable)


def sections_between(
    sources: Mapping[Node, Sequence[Node]],
    first: Node,
    last: Node,
    may_cut: Callable[[Node, Node], bool],
    whole_nodes: bool = False,
) -> list[list[Node]]:
    """Splits a graph at every edge whose removal would part `first` from `last`.

    Args:
        sources: Each node, with the nodes that feed it. Every node leads to `last`.
        first: A node of the first section.
        last: A node of the last section.
        may_cut: Whether the edge from one node to another may be cut.
        whole_nodes: Whether a cut takes all the edges that leave a node, not just one.
    """
    readers: dict[Node, list[Node]] = {node: [] for node in sources}
    for node, feeders in sources.items():
        for feeder in feeders:
            readers[feeder].append(node)
    # Every cut lies on each path from `first` to `last`, so one path will do.
    path = _path(readers, first, last)
    # Walk the path, flooding all that hangs on to it without going forward from the current node.
    # If the flood has not reached a later node of the path by then, this one is a narrow place.
    position = {node: index for index, node in enumerate(path)}
    sections: list[list[Node]] = [[]]
    seen, reach = set(path), 0

    def flood(starts: Sequence[Node]) -> int:
        farthest, pending = 0, list(starts)
        while pending:
            node = pending.pop()
            farthest = max(farthest, position.get(node, 0))
            if node not in seen:
                seen.add(node)
                sections[-1].append(node)
                pending += [*sources[node], *readers[node]]
        return farthest

    for index, node in enumerate(path):
        sections[-1].append(node)
        reach = max(reach, flood(sources[node]))
        narrow = reach <= index and (whole_nodes or len(readers[node]) == 1)
        if node != last and narrow and all(may_cut(node, reader) for reader in readers[node]):
            sections.append([])
        reach = max(reach, flood(readers[node]))
    return sections


def _path(readers: Mapping[Node, Sequence[Node]], first: Node, last: Node) -> list[Node]:
    """A shortest path, by breadth-first search: a graph with loops has cycles."""
    previous, queue = {first: first}, [first]
    for node in queue:
        for reader in readers[node]:
            if reader not in previous:
                previous[reader] = node
                queue.append(reader)
    path = [last]
    while path[-1] != first:
        path.append(previous[path[-1]])
    return path[::-1]


def balanced_cuts(costs: Sequence[float], groups: int) -> tuple[range, ...]:
    """Returns the indices of each group's sections. No group is empty.

    The dearest group is as cheap as possible. Among such splits the one with the least variance
    wins, and then the one whose cuts come first. It takes `groups * len(costs) ** 2` steps.

    >>> balanced_cuts([4, 1, 1, 2, 3], 3)
    (range(0, 1), range(1, 4), range(4, 5))
    """
    if not 1 <= groups <= len(costs):
        raise UserError(
            f"Cannot cut {len(costs)} sections into {groups} groups that are not empty."
        )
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
    # The best way to cut the sections from each start onwards, into one more group each round.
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
