"""Chooses the seeds that TensorFlow's random ops and shuffles are built with."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import random_seed

from meshipu.compat.patching import replace

# Each function numbers its random ops from 0, so two functions would draw the same numbers.
_OPS_IN_A_FUNCTION = 2**16

_stock = random_seed.get_seed
# Several threads may each be building a graph.
_chooser = contextvars.ContextVar[Callable[..., Any]]("seed_chooser", default=_stock)
replace(random_seed, "get_seed", lambda op_seed: _chooser.get()(op_seed))


class Seeds:
    """Gives the current graph a seed, without changing what an op's own `seed=` means.

    A program may rely on that to shuffle alike in training and evaluation, and so split its data.

    Args:
        seed: For ops that have none of their own, unless the program sets the graph's.
        explicit: The graph seed under which to read an op's own seed.

    Attributes:
        given: The pairs of seeds that were given to ops without a seed of their own.
    """

    def __init__(self, seed: int, explicit: int | None) -> None:
        self._graph, self._explicit = tf.get_default_graph(), explicit
        self._graph.seed = self._seed = seed
        self._functions: list[Any] = []
        self.given: set[tuple[int, int]] = set()

    @contextlib.contextmanager
    def moved_by(self, offset: int, explicit_in_functions: bool = False) -> Iterator[None]:
        """Adds `offset` to the graph's seed for the unseeded ops that are built inside."""

        def get_seed(op_seed: int | None) -> Any:
            graph = tf.get_default_graph()
            seed, nested = graph.seed, graph.building_function
            if tf.executing_eagerly() or seed is None or not (nested or graph is self._graph):
                return _stock(op_seed)
            if op_seed is None:
                graph.seed = seed + offset
            elif seed == self._seed:
                graph.seed = self._explicit
            try:
                first, second = _stock(op_seed)
            finally:
                graph.seed = seed
            if op_seed is not None:
                return first + (offset if nested and explicit_in_functions else 0), second
            if nested:
                graph._seed_used = False  # Or tf.data warns of a seed that the user never set.
                self._functions += [] if graph in self._functions else [graph]
                second += _OPS_IN_A_FUNCTION * self._functions.index(graph)
            self.given.add((first, second))
            return first, second

        before = _chooser.set(get_seed)
        try:
            yield
        finally:
            _chooser.reset(before)
