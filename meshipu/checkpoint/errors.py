"""Why a checkpoint cannot be read or written."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

# What TensorFlow makes of the operating system's errors, among other things.
_FILE_ERRORS = (
    OSError,
    tf.errors.DataLossError,
    tf.errors.FailedPreconditionError,
    tf.errors.NotFoundError,
    tf.errors.OutOfRangeError,  # "File too large", which a session would take for the input ending.
    tf.errors.PermissionDeniedError,
    tf.errors.ResourceExhaustedError,
    tf.errors.UnknownError,
)


class CheckpointError(UserError):
    """A model folder or checkpoint that cannot be used as asked."""


class NonFiniteError(UserError):
    """Training has diverged. No checkpoint holds the diverged weights."""


@contextlib.contextmanager
def writing(what: str, folder: Path) -> Iterator[None]:
    """Reports a full disk or an unwritable folder in words that say what to do."""
    try:
        yield
    except _FILE_ERRORS as error:
        reason = error.strerror if isinstance(error, OSError) else summarize(error)
        raise CheckpointError(
            f"Cannot write {what} in '{folder}': {reason}. Earlier checkpoints are whole. "
            "Free some space, or use a folder that can be written."
        ) from error


def summarize(error: BaseException) -> str:
    """Returns a TensorFlow error's message without the stack of the operation that failed."""
    lines = str(getattr(error, "message", error)).splitlines()
    nodes = [i for i, line in enumerate(lines) if line.lstrip().startswith("[[")]
    line = lines[nodes[0] - 1] if nodes else "".join(lines[:1])
    return line.strip().rstrip(".")
