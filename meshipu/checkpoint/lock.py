"""One trainer to a folder, and no deleting of a checkpoint that is being read."""

import contextlib
import fcntl
import os
import socket
import weakref
from pathlib import Path
from typing import IO, Self

from meshipu.checkpoint.errors import CheckpointError, writing
from meshipu.checkpoint.files import Checkpoint

LOCK_FILE = "trainer.lock"


def lock_folder(folder: Path) -> IO[bytes]:
    """Creates and locks `folder`. Closing the result unlocks it.

    The kernel holds the lock, so it ends with the process, however that ends. The file stays:
    were it deleted, two trainers could each lock a file of that name.
    """
    with writing(LOCK_FILE, folder):
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK_FILE).open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        except BlockingIOError:
            with file:
                file.seek(0)
                owner = file.read().decode(errors="replace").strip() or "still starting"
            raise CheckpointError(
                f"Another trainer ({owner}) is using '{folder}'. Wait for it, stop it, or "
                "train in another folder."
            ) from None
        except OSError:
            file.close()
            raise
    return file


class Hold:
    """A shared lock on a checkpoint's index, until it is closed or no longer referred to.

    It needs no right to write. Where there is nothing to lock, it holds nothing.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, files = str(checkpoint), contextlib.ExitStack()
        self.close = weakref.finalize(self, files.close)
        with contextlib.suppress(OSError):
            fcntl.flock(files.enter_context(checkpoint.index.open("rb")), fcntl.LOCK_SH)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def mark_unless_held(checkpoint: Checkpoint) -> bool:
    """Marks a checkpoint for deleting. A reader that comes later sees the marker."""
    with contextlib.ExitStack() as files:
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            index = files.enter_context(checkpoint.index.open("r+b"))
            fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
        except FileNotFoundError:
            pass
        checkpoint.marker.touch()
    return True
