"""Sends the sessions of this process to a TensorFlow server."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.client import session
from tensorflow.python.eager import context

from meshipu.compat.patching import Undo, replace


def redirect_sessions(address: str, configure: Callable[[Any], None]) -> Undo:
    """Has each new session that names no target open on `address`.

    Estimators, hooks and programs all open sessions of their own, and few take a target.

    Args:
        address: A server's target.
        configure: Changes a copy of the session's `ConfigProto`.
    """
    stock = session.BaseSession.__init__

    @functools.wraps(stock)
    def initialize(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        if target in ("", None, "local") and isinstance(config, tf.ConfigProto | None):
            target, given, config = address, config, tf.ConfigProto()
            config.CopyFrom(context.context().config if given is None else given)
            configure(config)
        stock(self, target, graph, config)

    return replace(session.BaseSession, "__init__", initialize)
