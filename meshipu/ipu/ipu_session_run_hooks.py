"""Hooks that can see into an on-device loop."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue

__all__ = ["IPULoggingTensorHook"]


class IPULoggingTensorHook(tf.train.SessionRunHook):
    """Logs tensors of a compiled program, at level INFO of TensorFlow's log.

    The model calls `log` once, and depends on the op that it returns.

    Args:
        every_n_iter: Log after every so many host calls, starting with the first.
        every_n_secs: Log at most this often instead.
        at_end: Log when the session ends.
        formatter: Maps a dict of the values, by name, to the text to log.
        logging_mode: `LAST` shows the newest values, and `ALL` those since the last message.
        feed_name: Accepted for old programs, like `replication_factor`.
    """

    LoggingMode = IPUOutfeedMode

    def __init__(
        self,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[str, Any]], str] | None = None,
        logging_mode: IPUOutfeedMode = IPUOutfeedMode.LAST,
        feed_name: str | None = None,
        replication_factor: int | None = None,
    ) -> None:
        periods = [check_count("every_n_iter", every_n_iter), every_n_secs]
        if None not in periods:
            raise UserError("Cannot provide both every_n_iter and every_n_secs. Drop one.")
        if periods == [None, None] and not at_end:
            raise UserError("The hook would never log. Give every_n_iter, every_n_secs or at_end.")
        self._timer = None
        if periods != [None, None]:
            self._timer = tf.train.SecondOrStepTimer(every_n_secs, every_n_iter)
        self._at_end, self._format = at_end, formatter or _format
        self._queue = IPUOutfeedQueue(outfeed_mode=logging_mode)

    def log(self, tensors: Any) -> tf.Operation:
        """Returns the op that logs a tensor, a list of them, or a dict of them by name."""
        if not isinstance(tensors, Mapping):
            tensors = {x.name: x for x in tf.nest.flatten(tensors)}
        return self._queue.enqueue(dict(tensors))

    def begin(self) -> None:
        if not self._queue.enqueued:
            raise RuntimeError(
                "The logging hook has nothing to log. Did you forget to call the log function? "
                "Call hook.log(tensors) in the model, and depend on the op that it returns."
            )
        self._dequeue = self._queue.dequeue()
        self._values: dict[str, Any] | None = None
        self._calls = 0
        if self._timer:
            self._timer.reset()

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        if self._timer and self._timer.should_trigger_for_step(self._calls):
            self._timer.update_last_triggered_step(self._calls)
            self._show(run_context.session)
        self._calls += 1

    def end(self, session: tf.Session) -> None:
        if self._at_end:
            self._show(session)

    def _show(self, session: tf.Session) -> None:
        # An empty queue in mode LAST is an error, and means that the newest values are those held.
        with contextlib.suppress(tf.errors.FailedPreconditionError):
            self._values = session.run(self._dequeue)
        if self._values is not None:
            tf.logging.info("%s", self._format(self._values))


def _format(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in values.items())
