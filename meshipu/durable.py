"""Writes that survive a kill or a power cut."""

import os
import uuid
from pathlib import Path


def replace(path: Path, contents: bytes) -> None:
    """Leaves the old file or the new one, whole, even if another process does the same."""
    scratch = Path(f"{path}.tmp{uuid.uuid4().hex}")
    try:
        scratch.write_bytes(contents)
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Returns once a file's contents, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
