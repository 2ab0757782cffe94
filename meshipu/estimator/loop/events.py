"""Writes TensorBoard events. TensorFlow's own writer has a thread, which a full disk crashes."""

import contextlib
import os
import socket
import time
import weakref
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import writing
from meshipu.durable import UPLOAD_SECONDS
from meshipu.paths import AnyPath, Url


class EventFile:
    """A new event file in `folder`, which is closed with its last user.

    A local one is flushed after each event. Any other is flushed now and then, and by `flush`.
    """

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._due = folder, 0.0
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self._path = folder / name
        with writing("summaries", folder):
            self._file = tf.io.TFRecordWriter(str(self._path))
        weakref.finalize(self, _close, self._file)
        self.add(file_version="brain.Event:2")

    def add(self, **fields: Any) -> None:
        """Writes a `tf.Event` with these fields."""
        with writing("summaries", self._folder):
            self._file.write(tf.Event(wall_time=time.time(), **fields).SerializeToString())
        if time.monotonic() >= self._due:
            self.flush()

    def add_scalars(self, step: int, values: Mapping[str, Any]) -> None:
        entries = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self.add(summary={"value": entries}, step=step)

    def flush(self) -> None:
        with writing("summaries", self._folder):
            self._file.flush()
        if isinstance(self._folder, Url):
            self._due = time.monotonic() + UPLOAD_SECONDS

    def is_newest(self) -> bool:
        """Whether more may be added. TensorBoard follows only the folder's last file."""
        names = (file.name for file in self._folder.glob("events.out.tfevents.*"))
        return max(names, default=None) == self._path.name


def _close(file: tf.io.TFRecordWriter) -> None:
    # Anything still unwritten has already been reported by `add`.
    with contextlib.suppress(tf.errors.OpError):
        file.close()
