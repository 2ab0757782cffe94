"""Tells a replica which one it is."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._tracing import tracing

__all__ = ["replication_index"]


def replication_index(name: str | None = None) -> Any:
    """An int32 scalar: 0 on the first replica, 1 on the second, and so on."""
    if not tracing.inside_program():
        raise UserError(
            "Only a compiled program has replicas. Call replication_index in a function that is "
            "given to ipu_compiler.compile."
        )
    return tf.identity(tracing.given("replica", tf.int32), name)
