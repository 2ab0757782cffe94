"""Writes that survive a kill or a power cut."""

import contextlib
import itertools
import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from meshipu.paths import AnyPath, remove

# A bucket cannot append, so a log is sent whole each time that it grows. That happens this often.
UPLOAD_SECONDS = 30.0


def replace(path: AnyPath, contents: bytes) -> None:
    """Leaves the old file or the new one, whole, even if another process does the same."""
    scratch = path.with_name(f"{path.name}.tmp{uuid.uuid4().hex}")
    try:
        scratch.write_bytes(contents)
        sync(scratch)
        scratch.replace(str(path))
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)


def publish(files: Iterable[tuple[str, bytes]], base: AnyPath) -> AnyPath:
    """Makes a new, numbered folder in `base`, which appears with all of the files or not at all.

    A bucket cannot rename a folder. There it is whole once it has the last of the files.
    """
    folder = base / f"temp-{uuid.uuid4().hex}" if isinstance(base, Path) else _numbered(base)
    folder.mkdir(parents=True)
    try:
        for name, contents in files:
            replace(folder / name, contents)
            del contents  # The next file is made before the loop would let go of this one.
        if isinstance(folder, Path):
            folder = folder.rename(str(_numbered(base)))
            sync(base)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(folder)
        raise
    return folder


def _numbered(base: AnyPath) -> AnyPath:
    folders = (base / str(number) for number in itertools.count(int(time.time())))
    return next(folder for folder in folders if not folder.exists())


def append(path: AnyPath, contents: bytes) -> None:
    """Adds to a file that has one writer. A kill may cut short only what is being added."""
    if isinstance(path, Path):
        with path.open("ab") as file:
            file.write(contents)
    else:
        replace(path, (path.read_bytes() if path.is_file() else b"") + contents)


def sync(path: AnyPath) -> None:
    """Returns once a file's contents, or a folder's names, are on the disk."""
    if not isinstance(path, Path):
        return  # A bucket has stored a file by the time that it is closed.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
