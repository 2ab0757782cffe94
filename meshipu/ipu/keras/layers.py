"""Keras's own layers, with the IPU's dropout. Their weights load into the stock ones, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.ipu.ops import rand_ops

__all__ = ["GRU", "LSTM", "Dropout", "PopnnGRU", "PopnnLSTM"]

# Otherwise a saved or cloned model would get the stock layers of the same names.
_registered = tf.keras.utils.register_keras_serializable("meshipu")


@_registered
class Dropout(tf.keras.layers.Layer):
    """Applies `rand_ops.dropout` in training. A seed is two integers, and fixes the mask."""

    def __init__(
        self, rate: float, noise_shape: Sequence[int] | None = None, seed: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        rand_ops.check_rate(rate)
        self.rate = rate
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed = _plain(seed)
        self.supports_masking = True

    def call(self, inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
        return _drop(inputs, training, self.rate, self.noise_shape, self.seed)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        own = {"rate": self.rate, "noise_shape": self.noise_shape, "seed": self.seed}
        return super().get_config() | own


class _Recurrent(tf.keras.layers.RNN):
    """Drops inputs with one mask for all times and gates, where Keras has one for each gate.

    Args:
        dropout_seed: Two integers, which fix that mask.
        seed: For the default initializers.
        partials_dtype, options, options_bwd, available_memory_proportion_fwd and _bwd: Hardware
            only.
        kwargs: Those of the stock layer.
    """

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        *,
        dropout: float = 0.0,
        dropout_seed: Any = None,
        seed: int | None = None,
        partials_dtype: Any = None,
        options: Any = None,
        options_bwd: Any = None,
        available_memory_proportion_fwd: float | None = None,
        available_memory_proportion_bwd: float | None = None,
        **kwargs: Any,
    ) -> None:
        rand_ops.check_rate(dropout)
        if seed is not None:
            for weight, kind in ("kernel", "glorot_uniform"), ("recurrent", "orthogonal"):
                seeded = {"class_name": kind, "config": {"seed": seed}}
                kwargs.setdefault(f"{weight}_initializer", seeded)
        super().__init__(units, activation, recurrent_activation, **kwargs)
        self._input_dropout = dropout
        self._dropout_seed = _plain(dropout_seed)

    def call(
        self, inputs: Any, mask: Any = None, training: Any = None, initial_state: Any = None
    ) -> Any:
        if self._input_dropout:
            # In a functional model, initial states arrive after the sequence.
            x, *states = tf.nest.flatten(inputs)
            shared = [1, None, None] if self.time_major else [None, 1, None]
            x = _drop(x, training, self._input_dropout, shared, self._dropout_seed)
            inputs = [x, *states] if states else x
        return super().call(inputs, mask=mask, training=training, initial_state=initial_state)

    def get_config(self) -> dict[str, Any]:
        own = {"dropout": self._input_dropout, "dropout_seed": self._dropout_seed}
        return super().get_config() | own


@_registered
class LSTM(_Recurrent, tf.keras.layers.LSTM):
    """`tf.keras.layers.LSTM`, with one dropout mask for all times and gates."""


@_registered
class GRU(_Recurrent, tf.keras.layers.GRU):
    """`tf.keras.layers.GRU`, with one dropout mask for all times and gates."""

    def __init__(self, *args: Any, reset_after: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, reset_after=reset_after, **kwargs)


PopnnLSTM = LSTM
PopnnGRU = GRU


def _plain(seed: Any) -> Any:
    """A seed in a form that a layer's config can hold."""
    return seed if seed is None or tf.is_tensor(seed) else tuple(np.ravel(seed).tolist())


def _drop(x: tf.Tensor, training: Any, rate: float, noise_shape: Any, seed: Any) -> tf.Tensor:
    return tf.keras.backend.in_train_phase(
        lambda: rand_ops.dropout(x, rate, noise_shape, seed), x, training
    )
