"""Products and sums."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count

__all__ = ["segment_sum", "serialized_matmul"]

_DIMENSIONS = ("a_columns", "a_rows_b_columns", "b_rows")


def serialized_matmul(
    a: Any,
    b: Any,
    serialization_factor: int,
    serialization_dimension: str,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: str | None = None,
) -> tf.Tensor:
    """`tf.matmul`. The hardware makes it in pieces to save memory, and here it is made whole."""
    check_count("serialization_factor", serialization_factor)
    if serialization_dimension not in _DIMENSIONS:
        raise UserError(
            f"Invalid serialization_dimension {serialization_dimension!r}. It must be one of "
            f"{', '.join(_DIMENSIONS)}."
        )
    return tf.matmul(a, b, transpose_a, transpose_b, name=name or "serialized_matmul")


def segment_sum(
    data: Any, segment_ids: Any, num_segments: int, name: str | None = None
) -> tf.Tensor:
    """Row k of the result is the sum of the rows whose id is k, or zeros if there are none."""
    return tf.math.unsorted_segment_sum(data, segment_ids, num_segments, name or "segment_sum")
