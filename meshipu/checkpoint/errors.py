"""Why a checkpoint cannot be read or written."""

import contextlib
from collections.abc import Iterator

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.paths import AnyPath, Url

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
# What it makes of a bucket's. With a local folder they would mean a lost worker.
_NETWORK_ERRORS = (
    tf.errors.AbortedError,
    tf.errors.DeadlineExceededError,
    tf.errors.UnauthenticatedError,
    tf.errors.UnavailableError,
)


class CheckpointError(UserError):
    """A model folder or checkpoint that cannot be used as asked."""


class NonFiniteError(UserError):
    """Training has diverged. No checkpoint holds the diverged weights."""


@contextlib.contextmanager
def writing(what: str, folder: AnyPath) -> Iterator[None]:
    """Reports a full disk or an unwritable folder in words that say what to do."""
    failures = (*_FILE_ERRORS, *(_NETWORK_ERRORS if isinstance(folder, Url) else ()))
    try:
        yield
    except failures as error:
        reason = error.strerror if isinstance(error, OSError) else summarize(error)
        raise CheckpointError(
            f"Cannot write {what} in '{folder}': {reason}. Earlier checkpoints are whole. "
            "Free some space, or use a folder that can be written."
        ) from error


@contextlib.contextmanager
def reaching(path: object) -> Iterator[None]:
    """Reports a file that cannot be had just now, which is no sign of damage."""
    try:
        yield
    except OSError as error:
        name = error.filename or path
        raise CheckpointError(f"Cannot read '{name}': {error.strerror}.") from error


def summarize(error: BaseException) -> str:
    """Returns a TensorFlow error's message without the stack of the operation that failed."""
    lines = str(getattr(error, "message", error)).splitlines()
    nodes = [i for i, line in enumerate(lines) if line.lstrip().startswith("[[")]
    line = lines[nodes[0] - 1] if nodes else "".join(lines[:1])
    return line.strip().rstrip(".")
