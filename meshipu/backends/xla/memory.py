"""The arrays of one run, and the sites that have a copy of each."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from meshipu.backends.xla import arrays
from meshipu.backends.xla.arrays import Held
from meshipu.backends.xla.sites import Site
from meshipu.ir.types import Value


class Memory:
    """Keeps each value where it was made, and wherever it has been fetched since.

    Args:
        sites: That of each place.
        fed: Whole arrays on the host, which go straight to each place that asks.
        outer: Has the values that this one lacks.
    """

    def __init__(
        self, sites: Sequence[Site], fed: Mapping[Value, np.ndarray], outer: "Memory | None" = None
    ) -> None:
        self.sites, self._fed, self._outer = sites, fed, outer
        self._copies: dict[Value, dict[int, Held]] = {}

    def __contains__(self, x: Value) -> bool:
        return x in self._copies or x in self._fed

    def store(self, values: Iterable[Value], held: Iterable[Held], place: int) -> None:
        self._copies.update((x, {place: array}) for x, array in zip(values, held))

    def drop(self, values: Iterable[Value]) -> None:
        for x in values:
            self._copies.pop(x, None)

    def fetch(self, values: Sequence[Value], place: int) -> list[Held]:
        """Their arrays at a place. What has to come from one other place travels together."""
        own = [x for x in values if self._outer is None or x in self]
        elsewhere = collections.defaultdict(list)
        for x in dict.fromkeys(own):
            if place in (copies := self._copies.setdefault(x, {})):
                continue
            if x in self._fed:
                copies[place] = arrays.feed(self.sites[place], x, self._fed[x])
            else:
                elsewhere[next(iter(copies))].append(x)
        for source, moving in elsewhere.items():
            held = [self._copies[x][source] for x in moving]
            moved = arrays.move(held, moving, self.sites[source], self.sites[place])
            for x, array in zip(moving, moved):
                self._copies[x][place] = array
        if self._outer is None:
            return [self._copies[x][place] for x in values]
        others = iter(self._outer.fetch([x for x in values if x not in self], place))
        return [self._copies[x][place] if x in self else next(others) for x in values]
