"""Notices a worker that cannot fetch from another process, though both answer the supervisor.

The run would wait for that tensor forever. A worker that is merely busy also fails to compute
on its own, and is not blamed.
"""

import atexit
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow.compat.v1 as tf

_PAUSE_SECONDS = 3.0
_PATIENCE = tf.RunOptions(timeout_in_ms=8000)


class LinkWatch:
    """Has every process fetch a number from every other, from a thread, until this one exits.

    Args:
        devices: A CPU device of each process, by the name to use in a message.
        timeout: The seconds for which a link may stay broken.
        on_break: Is given a sentence that names both ends.
    """

    def __init__(
        self, devices: Mapping[str, str], timeout: float, on_break: Callable[[str], object]
    ) -> None:
        self._timeout, self._on_break = timeout, on_break
        self._own, self._from_each, self._from_all = {}, {}, {}
        with tf.Graph().as_default():
            for name, device in devices.items():
                with tf.device(device):
                    self._own[name] = tf.random.uniform([])  # A constant would not travel.
            for name, device in devices.items():
                with tf.device(device):
                    self._from_each[name] = {x: tf.square(y) for x, y in self._own.items()}
                    self._from_all[name] = tf.add_n(list(self._own.values()))
            self._session = tf.Session()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _stop(self) -> None:
        """A thread that is inside TensorFlow when Python shuts down aborts the process."""
        self._stopped.set()
        self._thread.join()
        self._session.close()

    def _watch(self) -> None:
        whole_at = time.monotonic()
        while not self._stopped.wait(_PAUSE_SECONDS):
            try:
                broken = self._broken()
            except RuntimeError:  # Python is exiting, and starts no more threads.
                return
            if broken is None:
                whole_at = time.monotonic()
            elif time.monotonic() - whole_at >= self._timeout:
                self._on_break(broken)

    def _broken(self) -> str | None:
        for receiver in self._failing(self._from_all):
            senders = self._failing(self._from_each[receiver])
            busy = self._failing(self._own)
            lost = [sender for sender in senders if sender not in busy]
            if lost and receiver not in busy:
                return f"{lost[0]} is unreachable from {receiver[0].lower()}{receiver[1:]}"
        return None

    def _failing(self, fetches: Mapping[str, Any]) -> list[str]:
        def fails(fetch: Any) -> bool:
            try:
                self._session.run(fetch, options=_PATIENCE)
            except tf.errors.OpError:
                return True
            return False

        with ThreadPoolExecutor(len(fetches)) as pool:
            outcomes = pool.map(fails, fetches.values())
            return [name for name, failed in zip(fetches, outcomes) if failed]
