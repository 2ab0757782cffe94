"""Connectionist temporal classification."""

from typing import Any

import tensorflow as tf

from meshipu.errors import UserError
from meshipu.ipu.keras._classes import registered
from meshipu.ipu.ops.nn_ops import ctc_loss_v2


@registered
class CTCLoss(tf.keras.layers.Layer):
    """Gives a batch's mean loss, of shape `[1]`.

    Args:
        blank_index: The class that stands for no label.
        from_logits: Whether the data holds logits, or log-probabilities, which are their own.
    """

    def __init__(self, blank_index: int = 0, from_logits: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blank_index, self.from_logits = blank_index, from_logits

    def call(self, labels: Any, data: Any, label_length: Any, data_length: Any) -> tf.Tensor:
        """`labels` is `[batch, longest label]`, and `data` is `[time, batch, classes]`."""
        data = tf.convert_to_tensor(data)
        if data.shape.rank != 3:
            raise UserError(
                f"CTCLoss takes data of shape [time, batch, classes], not {data.shape}."
            )
        label_length, data_length = (
            tf.reshape(tf.cast(x, tf.int32), [-1]) for x in (label_length, data_length)
        )
        losses = ctc_loss_v2(labels, data, label_length, data_length, self.blank_index, tf.float32)
        return tf.cast(tf.reduce_mean(losses, keepdims=True), data.dtype)

    def get_config(self) -> dict[str, Any]:
        own = {"blank_index": self.blank_index, "from_logits": self.from_logits}
        return super().get_config() | own
