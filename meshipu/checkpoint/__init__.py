"""Checkpoints in TensorFlow's format, with a small record beside each. See docs/checkpoints.md."""

from meshipu.checkpoint.errors import CheckpointError, NonFiniteError
from meshipu.checkpoint.reading import (
    Contents,
    Variable,
    Verdict,
    find,
    inspect,
    latest,
    read_record,
    verify,
)
from meshipu.checkpoint.record import Record

__all__ = [
    "CheckpointError",
    "Contents",
    "NonFiniteError",
    "Record",
    "Variable",
    "Verdict",
    "find",
    "inspect",
    "latest",
    "read_record",
    "verify",
]
