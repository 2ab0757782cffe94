"""Looks up the rows of a table."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = ["embedding_lookup"]


def embedding_lookup(
    params: Any, ids: Any, name: str | None = None, serialization_factor: int = 1
) -> tf.Tensor:
    """Returns `params[ids]`. The gradient is dense, so an optimizer updates every row's slots.

    `serialization_factor` only saves memory on the hardware. It must divide the number of rows.
    """
    with tf.name_scope(name, "embedding_lookup"):
        table = tf.convert_to_tensor(params)
        if serialization_factor < 1:
            raise UserError(
                f"serialization_factor has to be at least 1, but it is {serialization_factor}."
            )
        rows = tf.dimension_value(table.shape[0])
        if rows is not None and rows % serialization_factor:
            raise UserError(
                f"The serialization_factor ({serialization_factor}) must divide the size of the "
                f"0th dimension of params ({rows})."
            )
        # A reshape costs nothing, and its gradient turns `IndexedSlices` into a tensor.
        return tf.gather(tf.reshape(table, tf.shape(table)), ids)
