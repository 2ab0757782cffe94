"""Tells a graph's stand-ins which session runs them, and which of them that run has fetched.

A step is compiled as a whole, so it has to know at its start all that the run will want of it. Its
op takes every input of the program, each through a *gate*. Feeding the gates that the run does not
need keeps TensorFlow from computing them, or from asking for their placeholders.
"""

import functools
import re
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.backends.bridge import hosts
from meshipu.compat.internals.sessions import around_runs, before_closing
from meshipu.runtime import servers
from meshipu.runtime.functions import Tensor


class Gated(Protocol):
    """One step's op."""

    op: Any
    gates: list[Tensor]


class Ask(NamedTuple):
    """What a run wants of a step if it reaches a certain op: something, which needs some gates."""

    step: Gated
    number: int
    gates: Sequence[Tensor]


class Bridge:
    """What the stand-ins of one graph share.

    Attributes:
        session: The number of the session that is running.
        plan: A number for `asked`.
    """

    def __init__(self) -> None:
        with tf.name_scope(None), tf.device(None), tf.device("CPU:0"), tf.name_scope("xla"):
            # No placeholders, which would pass for inputs that the user has to feed.
            self.session, self.plan = (tf.identity(np.int64(0), x) for x in ("session", "plan"))
        self.asks: dict[Any, Ask] = {}
        self._lock = threading.Lock()
        self._asked: list[Mapping[Gated, frozenset[int]]] = [{}]
        self._feeds: dict[Hashable, Mapping[Any, np.ndarray]] = {}

    @classmethod
    def current(cls) -> "Bridge":
        _watch_sessions()
        with tf.init_scope():
            graph = tf.get_default_graph()
            if not hasattr(graph, "meshipu_bridge"):
                graph.meshipu_bridge = cls()
        return graph.meshipu_bridge

    def asked(self, plan: int, step: Gated) -> frozenset[int] | None:
        """The numbers of the asks that a run has reached. None for a step inside a function."""
        return self._asked[plan].get(step)

    def feeds(self, wanted: Iterable[Any], fed: Collection[Any]) -> Mapping[Any, np.ndarray]:
        """What to add to a run of some ops, given the references of the tensors that it feeds."""
        key = frozenset(wanted), frozenset(fed)
        with self._lock:
            if key not in self._feeds:
                reached = self._reach(*key)
                self._asked.append({x: frozenset(y.number for y in reached[x]) for x in reached})
                needed = {x.ref() for asks in reached.values() for ask in asks for x in ask.gates}
                self._feeds[key] = {self.plan.ref(): np.array(len(self._asked) - 1)} | {
                    x.ref(): np.zeros((), x.dtype.as_numpy_dtype)
                    for step in reached
                    for x in step.gates
                    if x.ref() not in needed
                }
        return self._feeds[key]

    def _reach(self, wanted: Iterable[Any], fed: Collection[Any]) -> dict[Gated, list[Ask]]:
        reached: dict[Gated, list[Ask]] = {}
        pending, seen = list(wanted), set()
        while pending:
            if (op := pending.pop()) in seen:
                continue
            seen.add(op)
            inputs = op.inputs
            if ask := self.asks.get(op):
                reached.setdefault(ask.step, []).append(ask)
                inputs = [*inputs, *ask.gates]
                if ask.step.gates:
                    seen.add(ask.step.op)
                    pending += ask.step.op.control_inputs
            pending += [*(x.op for x in inputs if x.ref() not in fed), *op.control_inputs]
        return reached


_numbers = weakref.WeakKeyDictionary[Any, int]()


@functools.cache
def _watch_sessions() -> None:
    around_runs(lambda graph: hasattr(graph, "meshipu_bridge"), _run)
    before_closing(_free)


def _run(
    session: Any, wanted: Sequence[Any], feeds: Mapping[Any, Any], run: Callable[[Any], Any]
) -> Any:
    bridge = session.graph.meshipu_bridge
    if session not in _numbers:
        number = _numbers.setdefault(session, hosts.new_number())
        weakref.finalize(session, hosts.forget, number).atexit = False
    hosts.make_room()
    own = {bridge.session.ref(): np.array(_numbers[session])}
    try:
        return run({**feeds, **bridge.feeds(wanted, feeds.keys()), **own})
    except tf.errors.OpError as error:
        # Python's errors reach here as text, from this process or from a worker.
        if lost := re.search(rf"{hosts.LOST}.*|.*\b(Gloo|NCCL) .* failed", error.message):
            servers.report_break(lost[0])
        for pattern, kind in _ERRORS.items():
            if found := re.search(pattern, error.message):
                raise kind(None, None, found[1]) from None
        raise


_ERRORS = {
    r"Uninitialized: (.*)": tf.errors.FailedPreconditionError,
    r"RESOURCE_EXHAUSTED: (.*)": tf.errors.ResourceExhaustedError,
}


def _free(session: Any) -> None:
    if number := _numbers.pop(session, None):
        hosts.forget(number)
