"""The IPU's dropout, as a layer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.ipu.keras._classes import registered
from meshipu.ipu.ops import rand_ops


@registered
class Dropout(tf.keras.layers.Layer):
    """Applies `rand_ops.dropout` in training. A seed is two integers, and fixes the mask."""

    def __init__(
        self, rate: float, noise_shape: Sequence[int] | None = None, seed: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        rand_ops.check_rate(rate)
        self.rate = rate
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed = plain_seed(seed)
        self.supports_masking = True

    def call(self, inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
        return drop(inputs, training, self.rate, self.noise_shape, self.seed)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"rate": self.rate, "noise_shape": self.noise_shape, "seed": self.seed}
        return super().get_config() | own


def plain_seed(seed: Any) -> Any:
    """A seed in a form that a layer's config can hold."""
    return seed if seed is None or tf.is_tensor(seed) else tuple(np.ravel(seed).tolist())


def drop(x: tf.Tensor, training: Any, rate: float, noise_shape: Any, seed: Any) -> tf.Tensor:
    return tf.keras.backend.in_train_phase(
        lambda: rand_ops.dropout(x, rate, noise_shape, seed), x, training
    )
