"""The moments at which meshipu has to act on a session that it did not make."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.client import session
from tensorflow.python.eager import context

from meshipu.compat.patching import Undo, replace, together

# A program may open its session before it says how many devices it wants. Spare ones cost nothing.
CPU_DEVICES = 64


@dataclass
class Opening:
    """A session that is about to open. Its config is a copy, and may be changed like its target."""

    target: Any
    graph: Any
    config: Any


def before_opening(adjust: Callable[[Opening], None]) -> Undo:
    """Shows every new session to `adjust`, unless TensorFlow is going to refuse its arguments."""
    stock = session.BaseSession.__init__

    @functools.wraps(stock)
    def initialize(self: Any, target: Any = "", graph: Any = None, config: Any = None) -> None:
        own = tf.get_default_graph() if graph is None else graph
        if isinstance(own, tf.Graph) and isinstance(config, tf.ConfigProto | None):
            opening = Opening(target, own, tf.ConfigProto())
            opening.config.CopyFrom(context.context().config if config is None else config)
            adjust(opening)
            target, config = opening.target, opening.config
        stock(self, target, graph, config)

    return replace(session.BaseSession, "__init__", initialize)


def reroute_sessions(listener: Callable[[Any, Any], None]) -> Undo:
    """Gives every new session at least `CPU_DEVICES` logical CPU devices.

    Args:
        listener: Is told the graph and the `ConfigProto` of each new session.
    """

    def add_devices(opening: Opening) -> None:
        counts = opening.config.device_count
        counts["CPU"] = max(CPU_DEVICES, counts.get("CPU", 0))
        listener(opening.graph, opening.config)

    return before_opening(add_devices)


def around_runs(
    concerns: Callable[[Any], bool], run: Callable[[Any, list[Any], Any, Callable[[Any], Any]], Any]
) -> Undo:
    """Hands each run of the graphs that it `concerns` to `run`.

    That is given the session, the ops that are wanted, the feeds by their tensors' references, and
    what to call with those feeds or others.
    """
    stock, stock_callable = session.BaseSession._do_run, session.BaseSession.make_callable

    @functools.wraps(stock)
    def do_run(self: Any, handle: Any, ops: Any, tensors: Any, feeds: Any, *others: Any) -> Any:
        if not concerns(self.graph):
            return stock(self, handle, ops, tensors, feeds, *others)
        wanted = [*ops, *(x.op for x in tensors)]
        return run(self, wanted, feeds, lambda fed: stock(self, handle, ops, tensors, fed, *others))

    @functools.wraps(stock_callable)
    def make_callable(self: Any, fetches: Any, feed_list: Any = None, *args: Any, **kw: Any) -> Any:
        if feed_list or not concerns(self.graph):
            return stock_callable(self, fetches, feed_list, *args, **kw)
        return functools.partial(self.run, fetches)  # Stock's would go round `_do_run`.

    base = session.BaseSession
    return together(replace(base, "_do_run", do_run), replace(base, "make_callable", make_callable))


def before_closing(notice: Callable[[Any], None]) -> Undo:
    stock = session.BaseSession.close

    @functools.wraps(stock)
    def close(self: Any) -> None:
        try:
            notice(self)
        finally:
            stock(self)

    return replace(session.BaseSession, "close", close)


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
                with reopened(graph):
                    prepare(graph.get_operations()[seen:])
                seen, version = len(graph.get_operations()), graph.version
        return stock()

    graph._session_run_lock = session_run_lock


@contextlib.contextmanager
def reopened(graph: Any) -> Iterator[None]:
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
