"""Mends what TensorFlow and Estimator get wrong where there are no real folders."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any

from tensorflow.python.lib.io import file_io
from tensorflow.python.training import checkpoint_utils

from meshipu.compat.patching import replace
from meshipu.paths import MEMORY, Url, as_path

_publishing = contextvars.ContextVar("publishing", default=False)


def mend() -> None:
    stock_filename, stock_rename = checkpoint_utils._get_checkpoint_filename, file_io.rename_v2

    def filename(given: Any) -> Any:
        """In memory, a checkpoint's prefix would pass for a folder without checkpoints."""
        is_in_memory = isinstance(given, str) and given.startswith(MEMORY)
        return given if is_in_memory and Url(f"{given}.index").is_file() else stock_filename(given)

    def rename(oldname: Any, newname: Any, overwrite: bool = False) -> None:
        source = as_path(oldname) if _publishing.get() else None
        if isinstance(source, Url) and source.is_dir():
            _move(source, Url(os.fsdecode(newname)))
        else:
            stock_rename(oldname, newname, overwrite)

    replace(checkpoint_utils, "_get_checkpoint_filename", filename)
    # Not `tf.gfile.Rename`, which calls this: importing `gfile` by name makes a second module.
    replace(file_io, "rename_v2", rename)


@contextlib.contextmanager
def publishing() -> Iterator[None]:
    """Has an export's folder take its name file by file, with `saved_model.pb` last.

    A bucket would rename that file before the weights, and a server would find half a model.
    """
    before = _publishing.set(True)
    try:
        yield
    finally:
        _publishing.reset(before)


def _move(source: Url, target: Url) -> None:
    target.mkdir()
    for path in sorted(source.iterdir(), key=lambda each: each.name.startswith("saved_model.pb")):
        if path.is_file():
            path.replace(str(target / path.name))
        else:
            _move(path, target / path.name)
    source.rmdir()
