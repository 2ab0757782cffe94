"""Suits the sessions that a program makes to its lowered graphs."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.sessions import before_opening
from meshipu.compat.patching import Undo

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_lowered",)


def mark_lowered() -> None:
    if not tf.executing_eagerly():
        tf.add_to_collection(_KEY, True)


def configure_lowered_graphs(adjust: Callable[[Any], None]) -> Undo:
    """Calls `adjust` with the config of each new session that has a lowered graph."""
    return before_opening(lambda x: adjust(x.config) if x.graph.get_collection(_KEY) else None)


def skip_graph_optimizer(config: Any) -> None:
    """A config that has optimizer settings of its own is left alone."""
    options = config.graph_options.rewrite_options
    # Estimator's default config sets the number of iterations.
    if {field.name for field, _ in options.ListFields()} <= {"meta_optimizer_iterations"}:
        options.disable_meta_optimizer = True
