"""One trainer to a folder, and no deleting of a checkpoint that is being read.

A local folder has the kernel's locks, and any other has `claims`.
"""

import contextlib
import fcntl
import logging
import time
import weakref
from pathlib import Path
from typing import IO, Self

from meshipu.checkpoint import claims
from meshipu.checkpoint.errors import CheckpointError, writing
from meshipu.checkpoint.files import Checkpoint
from meshipu.paths import AnyPath, Url

logger = logging.getLogger("meshipu")

LOCK_FILE = "trainer.lock"


class FolderLock:
    """Creates `folder`, and keeps other trainers out of it until this is closed."""

    def __init__(self, folder: AnyPath) -> None:
        self._folder, self._watch = folder, claims.Watch()
        with writing(LOCK_FILE, folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._held = _lock(folder) if isinstance(folder, Path) else self._claim(folder)

    def close(self) -> None:
        self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def confirm(self, ask: bool = True) -> None:
        """Raises if another trainer has taken this one for dead. Call it before each change.

        Args:
            ask: Whether to ask the file system. Otherwise the answer is free, and may be late.
        """
        held = self._held
        if isinstance(held, claims.Claim) and (held.lost.is_set() or (ask and not held.stands())):
            raise CheckpointError(
                f"This trainer has lost its claim on '{self._folder}', and writes no more there. "
                f"Another takes a folder over after {claims.LAPSE_SECONDS:g} seconds without a "
                "sign of life. If none is running, train again to resume."
            )

    def mark_unless_held(self, checkpoint: Checkpoint) -> bool:
        """Marks a checkpoint for deleting. A reader that comes later sees the marker."""
        if isinstance(readers := checkpoint.readers, Url):
            if self._watch.standing(readers):
                return False
            checkpoint.marker.touch()
            if late := self._watch.standing(readers):  # It may have looked just before the marker.
                checkpoint.marker.unlink()
            return not late
        with contextlib.ExitStack() as files:
            try:
                # NFS grants an exclusive lock only on a file that is open for writing.
                index = files.enter_context(open(str(checkpoint.index), "r+b"))
                fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                return False
            except FileNotFoundError:
                pass
            checkpoint.marker.touch()
        return True

    def _claim(self, folder: Url) -> claims.Claim:
        claim, announced = claims.Claim(folder / LOCK_FILE), False
        try:
            while rivals := set(self._watch.standing(folder / LOCK_FILE)) - {claim.file}:
                with contextlib.suppress(FileNotFoundError):  # It has just left.
                    for rival in rivals & self._watch.known_alive:
                        raise _in_use(folder, rival.read_bytes())
                    if not announced:
                        logger.warning(
                            "A trainer (%s) has claimed '%s'. Waiting up to %g seconds for a sign "
                            "that it is alive.",
                            *(_owner(min(rivals).read_bytes()), folder, claims.LAPSE_SECONDS),
                        )
                        announced = True
                    time.sleep(claims.PULSE_SECONDS / 5)
        except BaseException:
            claim.close()
            raise
        return claim


def _lock(folder: Path) -> IO[bytes]:
    """The kernel holds the lock, so it ends with the process, however that ends.

    The file stays: were it deleted, two trainers could each lock a file of that name.
    """
    file = (folder / LOCK_FILE).open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.truncate(0)
        file.write(f"{claims.this_process()}\n".encode())
    except BlockingIOError:
        with file:
            file.seek(0)
            raise _in_use(folder, file.read()) from None
    except OSError:
        file.close()
        raise
    return file


def _owner(written: bytes) -> str:
    return written.decode(errors="replace").strip() or "still starting"


def _in_use(folder: AnyPath, written: bytes) -> CheckpointError:
    return CheckpointError(
        f"Another trainer ({_owner(written)}) is using '{folder}'. Wait for it, stop it, or "
        "train in another folder."
    )


class Hold:
    """Keeps a trainer from deleting a checkpoint, until it is closed or no longer referred to.

    It is a shared lock on the index, which needs no right to write, or else a claim, which does.
    Where it can have neither, it holds nothing.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, held = str(checkpoint), contextlib.ExitStack()
        self.close = weakref.finalize(self, held.close)
        with contextlib.suppress(OSError):
            if isinstance(index := checkpoint.index, Path):
                fcntl.flock(held.enter_context(index.open("rb")), fcntl.LOCK_SH)
            # One without a step, such as an export's, is never dropped.
            elif isinstance(readers := checkpoint.readers, Url) and checkpoint.step is not None:
                held.enter_context(contextlib.closing(claims.Claim(readers)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
