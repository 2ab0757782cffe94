"""What an estimator tells the code that builds its graph. `loop.notes` carries the answer."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.estimator.loop.position import Position


@dataclass(frozen=True)
class Caller:
    """The estimator for which a graph is being built. The defaults say that there is none.

    It cannot be an argument. Stock Estimator and the user's own model function stand between the
    estimator and our specs and hooks, and they pass on only the arguments that they know.

    Attributes:
        estimator: The Estimator that runs the graph, if its checkpoints are in our care.
        checkpoint_path: The checkpoint that will be restored, if it is known.
        keeps_mesh: The inputs are placeholders, but this is not an export.
        position: Training's place in its input. None unless this is `train`.
        steps_per_run: The most steps that one host call may take; None for no fixed limit.
    """

    estimator: Any = None
    checkpoint_path: str | None = None
    keeps_mesh: bool = False
    position: Position | None = None
    steps_per_run: int | None = 1

    @classmethod
    def current(cls) -> "Caller":
        graph, caller = _current.get()
        # A hook may build a graph of its own while the estimator's is running.
        return caller if graph is tf.get_default_graph() else cls()

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Makes this the caller of the default graph."""
        before = _current.set((tf.get_default_graph(), self))
        try:
            yield
        finally:
            _current.reset(before)


_NOBODY = None, Caller()
_current = contextvars.ContextVar[tuple[tf.Graph | None, Caller]]("caller", default=_NOBODY)
