"""The two moments at which meshipu has to act on a session that it did not make."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.client import session
from tensorflow.python.eager import context

# A program may open its session before it says how many devices it wants. Spare ones cost nothing.
CPU_DEVICES = 64


def reroute_sessions(listener: Callable[[Any, Any], None]) -> Callable[[], None]:
    """Gives every new session at least `CPU_DEVICES` logical CPU devices.

    Args:
        listener: Is told the graph and the `ConfigProto` of each new session.

    Returns:
        A function that undoes this.
    """
    stock = session.BaseSession.__init__

    @functools.wraps(stock)
    def initialize(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        if config is None or isinstance(config, tf.ConfigProto):
            given, config = config, tf.ConfigProto()
            config.CopyFrom(context.context().config if given is None else given)
            config.device_count["CPU"] = max(CPU_DEVICES, config.device_count.get("CPU", 0))
        stock(self, target, graph, config)
        listener(self.graph, config)

    session.BaseSession.__init__ = initialize
    return functools.partial(setattr, session.BaseSession, "__init__", stock)


def before_runs(graph: Any, prepare: Callable[[list[Any]], None]) -> None:
    """Calls `prepare` with the ops that no session has seen, before each run of `graph`.

    That is the last moment at which they can be changed. If there are any, `prepare` may also add
    ops, even to a finalized graph.
    """
    stock, lock = graph._session_run_lock, threading.RLock()
    seen, version = 0, -1

    def session_run_lock() -> Any:
        nonlocal seen, version
        with lock:
            if version == graph.version:
                prepare([])
            else:
                with _open(graph):
                    prepare(graph.get_operations()[seen:])
                seen, version = len(graph.get_operations()), graph.version
        return stock()

    graph._session_run_lock = session_run_lock


@contextlib.contextmanager
def _open(graph: Any) -> Iterator[None]:
    """Enters the top level of a graph, free of whatever scopes surround the run."""
    finalized = graph.finalized
    graph._unsafe_unfinalize()
    attributes, graph._attr_scope_map = graph._attr_scope_map, {}
    try:
        with (
            graph.as_default(),
            graph.control_dependencies(None),
            graph.colocate_with(None, ignore_existing=True),
            graph.device(None),
            graph.name_scope(None),
        ):
            yield
    finally:
        graph._attr_scope_map = attributes
        if finalized:
            graph.finalize()
