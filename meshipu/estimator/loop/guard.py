"""Holds a training run's folder, and puts off SIGINT and SIGTERM until the run has saved."""

import signal
import threading
import time
import weakref
from types import FrameType
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.store import Store
from meshipu.cluster.addresses import require_controller
from meshipu.cluster.processes import ECHO_SECONDS
from meshipu.compat.patching import replace
from meshipu.paths import PathLike
from meshipu.runtime import servers

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _Starting(threading.local):
    """The guard that a hook has made in this thread, until its run takes a step.

    No hook is told when a session fails to start. The thread's next run lets that guard go.
    """

    guard: "Guard | None" = None
    graph: weakref.ref[tf.Graph]


_starting = _Starting()


class Guard:
    """Locks and repairs a model folder, and notes signals once `watch_signals` is called.

    Attributes:
        store: The folder, if one was given.
        signal: The signal that has asked the run to stop.
    """

    def __init__(self, folder: PathLike | None = None) -> None:
        require_controller()
        if _starting.guard:
            _starting.guard.close()
        self.store: Any = folder and Store(folder)
        self.signal: signal.Signals | None = None
        self._handlers: dict[signal.Signals, Any] = {}
        if self.store:
            try:
                servers.require_shared(self.store.folder)
            except BaseException:
                self.store.close()
                raise

    @classmethod
    def for_hook(cls, folder: PathLike | None = None) -> Self:
        """Makes a guard that `close_with` or the next run closes, since no caller can."""
        guard = _starting.guard = cls(folder)
        _starting.graph = weakref.ref(tf.get_default_graph())
        return guard

    @staticmethod
    def of_hooks() -> "Guard | None":
        """The guard that a hook has made for the default graph's coming session."""
        is_here = _starting.guard and _starting.graph() is tf.get_default_graph()
        return _starting.guard if is_here else None

    def close_with(self, session: tf.Session) -> None:
        """Closes when `session` does: after every hook's last save, and after any error."""
        close_session = session.close

        def close() -> None:
            undo()
            close_session()
            self.close()

        undo = replace(session, "close", close)

    def watch_signals(self) -> None:
        """Notes the next SIGINT or SIGTERM. A later one acts as it would have."""
        if _starting.guard is self:
            _starting.guard = None
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and not self._handlers:
            for number in _SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._note)

    def close(self) -> None:
        """Unlocks the folder, then lets a signal that was put off end the program."""
        if _starting.guard is self:
            _starting.guard = None
        self._restore_handlers()
        if self.store:
            self.store.close()
        number, self.signal = self.signal, None
        if number is None:
            return
        handler = signal.getsignal(number)
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, None)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal, self._noted_at = signal.Signals(number), time.monotonic()
        elif time.monotonic() - self._noted_at >= ECHO_SECONDS:
            self.signal = None
            self._restore_handlers()
            signal.raise_signal(number)

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
