"""One trainer to a folder."""

import fcntl
import os
import socket
from pathlib import Path
from typing import IO

from meshipu.checkpoint.errors import CheckpointError, writing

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
