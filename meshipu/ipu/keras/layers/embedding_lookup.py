"""The IPU's table look-up, as a layer."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.ipu.keras._classes import registered
from meshipu.ipu.ops.embedding_ops import embedding_lookup


@registered
class Embedding(tf.keras.layers.Embedding):
    """Keras's layer with a dense gradient. `serialization_factor` must divide `input_dim`."""

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        *args: Any,
        serialization_factor: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_dim, output_dim, *args, **kwargs)
        self.serialization_factor = check_count("serialization_factor", serialization_factor) or 1
        if input_dim % self.serialization_factor:
            raise UserError(
                f"serialization_factor={serialization_factor} must divide input_dim={input_dim}."
            )
        if self.sparse:
            raise UserError("The IPU's Embedding has no `sparse`. Use keras.layers.Embedding.")

    def call(self, inputs: Any) -> tf.Tensor:
        ids = inputs if inputs.dtype in (tf.int32, tf.int64) else tf.cast(inputs, tf.int32)
        return tf.cast(embedding_lookup(self.embeddings, ids), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"serialization_factor": self.serialization_factor}
