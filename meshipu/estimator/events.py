"""Writes TensorBoard events. TensorFlow's own writer has a thread, which a full disk crashes."""

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import writing


class EventFile:
    """A new event file in `folder`, flushed after each event."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        with writing("summaries", folder):
            self._file = tf.io.TFRecordWriter(str(folder / name))
        self.add(file_version="brain.Event:2")

    def add(self, **fields: Any) -> None:
        """Writes a `tf.Event` with these fields."""
        with writing("summaries", self._folder):
            self._file.write(tf.Event(wall_time=time.time(), **fields).SerializeToString())
            self._file.flush()

    def close(self) -> None:
        # Anything still unwritten has already been reported by `add`.
        with contextlib.suppress(tf.errors.OpError):
            self._file.close()
