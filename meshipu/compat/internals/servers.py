"""Sends the sessions of this process to a TensorFlow server, and watches their runs."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.client import session
from tensorflow.python.ops import script_ops

from meshipu.compat.internals.sessions import Opening, before_opening
from meshipu.compat.patching import Undo, replace

# TensorFlow refers to these only weakly.
_offered: dict[str, Callable[..., Any]] = {}


def redirect_sessions(address: str, configure: Callable[[Any], None]) -> Undo:
    """Has each new session that names no target open on `address`.

    Estimators, hooks and programs all open sessions of their own, and few take a target.

    Args:
        address: A server's target.
        configure: Changes a copy of the session's `ConfigProto`.
    """

    def redirect(opening: Opening) -> None:
        if opening.target in ("", None, "local"):
            opening.target = address
            configure(opening.config)

    return before_opening(redirect)


def pin_python_ops(task: str) -> Undo:
    """Places each later `py_func` on `task`. Without inputs, it would follow its consumer."""
    stock = script_ops._internal_py_func

    @functools.wraps(stock)
    def make(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() or tf.get_default_graph().building_function:
            return stock(*args, **kwargs)
        with tf.device(task):
            return stock(*args, **kwargs)

    return replace(script_ops, "_internal_py_func", make)


def offer_python_op(token: str, function: Callable[..., Any]) -> None:
    """Has this process call `function` for each `PyFunc` op with `token`, whoever built the op."""
    _offered[token] = script_ops._py_funcs._funcs[token] = function


def watch_runs(
    address: str, on_break: Callable[[str], object], after_first: Callable[[], object]
) -> Undo:
    """Looks at each run of the sessions on `address`.

    Args:
        address: A server's target.
        on_break: Is given the message of an error that means a broken connection or a lost
            session, before the caller of `run` can catch that error.
        after_first: Is called when a session has run some fetches for the first time.
    """
    stock, target = session.BaseSession._do_run, tf.compat.as_bytes(address)

    @functools.wraps(stock)
    def run(self: Any, handle: Any, ops: Any, tensors: Any, *others: Any) -> Any:
        if self.sess_str != target:
            return stock(self, handle, ops, tensors, *others)
        try:
            results = stock(self, handle, ops, tensors, *others)
        except (tf.errors.AbortedError, tf.errors.UnavailableError) as error:
            # The session has wrapped the server's own words in the op's traceback.
            on_break(getattr(error.__context__, "message", error.message))
            raise
        seen = vars(self).setdefault("meshipu_fetches", set())
        if (fetches := frozenset(x.name for x in (*ops, *tensors))) not in seen:
            seen.add(fetches)
            after_first()
        return results

    return replace(session.BaseSession, "_do_run", run)
