"""Writes TensorBoard events. TensorFlow's own writer has a thread, which a full disk crashes."""

import contextlib
import os
import socket
import time
import weakref
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import writing


class EventFile:
    """A new event file in `folder`, flushed after each event, and closed with its last user."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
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
            self._file.flush()

    def is_newest(self) -> bool:
        """Whether more may be added. TensorBoard follows only the folder's last file."""
        return max(self._folder.glob("events.out.tfevents.*"), default=None) == self._path


def _close(file: tf.io.TFRecordWriter) -> None:
    # Anything still unwritten has already been reported by `add`.
    with contextlib.suppress(tf.errors.OpError):
        file.close()
