"""Keeps TensorFlow's graph optimizer away from lowered graphs, in sessions that a program makes."""

import functools
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.client import session
from tensorflow.python.eager import context

from meshipu.compat.patching import Undo, replace

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_lowered",)


def mark_lowered() -> None:
    if not tf.executing_eagerly():
        tf.add_to_collection(_KEY, True)


def skip_lowered_graphs() -> Undo:
    """A config that has optimizer settings of its own is left alone."""
    stock = session.BaseSession.__init__

    @functools.wraps(stock)
    def initialize(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        own = tf.get_default_graph() if graph is None else graph
        if isinstance(own, tf.Graph) and own.get_collection(_KEY) and _leaves_it_open(config):
            given, config = config, tf.ConfigProto()
            config.CopyFrom(context.context().config if given is None else given)
            config.graph_options.rewrite_options.disable_meta_optimizer = True
        stock(self, target, graph, config)

    return replace(session.BaseSession, "__init__", initialize)


def _leaves_it_open(config: Any) -> bool:
    if not isinstance(config, tf.ConfigProto):
        return config is None
    chosen = {field.name for field, _ in config.graph_options.rewrite_options.ListFields()}
    return chosen <= {"meta_optimizer_iterations"}  # Estimator's default config sets this.
