"""Keeps TensorFlow's graph optimizer away from lowered graphs, in sessions that a program makes."""

import tensorflow.compat.v1 as tf

from meshipu.compat.patching import Undo
from meshipu.compat.sessions import Opening, before_opening

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_lowered",)


def mark_lowered() -> None:
    if not tf.executing_eagerly():
        tf.add_to_collection(_KEY, True)


def skip_lowered_graphs() -> Undo:
    """A config that has optimizer settings of its own is left alone."""

    def switch_off(opening: Opening) -> None:
        options = opening.config.graph_options.rewrite_options
        chosen = {field.name for field, _ in options.ListFields()}
        # Estimator's default config sets the number of iterations.
        if opening.graph.get_collection(_KEY) and chosen <= {"meta_optimizer_iterations"}:
            options.disable_meta_optimizer = True

    return before_opening(switch_off)
