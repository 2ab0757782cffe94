"""A dense layer that the hardware computes in pieces."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.ipu.keras._classes import registered

_DIMENSIONS = ("input_columns", "input_rows_kernel_columns", "kernel_rows")


@registered
class SerialDense(tf.keras.layers.Dense):
    """`Dense`. Serialization only saves the hardware's memory, so the product is made whole."""

    def __init__(
        self,
        units: int,
        serialization_factor: int,
        serialization_dimension: str,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if serialization_dimension not in _DIMENSIONS:
            raise UserError(
                f"Invalid serialization_dimension {serialization_dimension!r}. It must be one of "
                f"{', '.join(_DIMENSIONS)}."
            )
        super().__init__(units, *args, **kwargs)
        self.serialization_factor = check_count("serialization_factor", serialization_factor)
        self.serialization_dimension = serialization_dimension

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "serialization_factor": self.serialization_factor,
            "serialization_dimension": self.serialization_dimension,
        }
