"""Writes that survive a kill or a power cut."""

import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from meshipu.paths import AnyPath

# A bucket cannot append, so a log is sent whole each time that it grows. That happens this often.
UPLOAD_SECONDS = 30.0


def replace(path: "AnyPath", contents: bytes) -> None:
    """Leaves the old file or the new one, whole, even if another process does the same."""
    scratch = path.with_name(f"{path.name}.tmp{uuid.uuid4().hex}")
    try:
        scratch.write_bytes(contents)
        sync(scratch)
        scratch.replace(str(path))
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)


def append(path: "AnyPath", contents: bytes) -> None:
    """Adds to a file that has one writer. A kill may cut short only what is being added."""
    if isinstance(path, Path):
        with path.open("ab") as file:
            file.write(contents)
    else:
        replace(path, (path.read_bytes() if path.is_file() else b"") + contents)


def sync(path: "AnyPath") -> None:
    """Returns once a file's contents, or a folder's names, are on the disk."""
    if not isinstance(path, Path):
        return  # A bucket has stored a file by the time that it is closed.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
