"""Keras's recurrent layers, with the IPU's dropout. Their weights load into the stock ones."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu.keras._classes import registered
from meshipu.ipu.keras.layers.dropout import drop, plain_seed
from meshipu.ipu.ops import rand_ops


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
        stateful: bool = False,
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
        self.stateful = stateful  # Keras refuses it under any strategy.
        self._input_dropout = dropout
        self._dropout_seed = plain_seed(dropout_seed)

    def call(
        self, inputs: Any, mask: Any = None, training: Any = None, initial_state: Any = None
    ) -> Any:
        if self._input_dropout:
            # In a functional model, initial states arrive after the sequence.
            x, *states = tf.nest.flatten(inputs)
            shared = [1, None, None] if self.time_major else [None, 1, None]
            x = drop(x, training, self._input_dropout, shared, self._dropout_seed)
            inputs = [x, *states] if states else x
        return super().call(inputs, mask=mask, training=training, initial_state=initial_state)

    def get_config(self) -> dict[str, Any]:
        own = {"dropout": self._input_dropout, "dropout_seed": self._dropout_seed}
        return super().get_config() | own


@registered
class LSTM(_Recurrent, tf.keras.layers.LSTM):
    """`tf.keras.layers.LSTM`, with one dropout mask for all times and gates."""


@registered
class GRU(_Recurrent, tf.keras.layers.GRU):
    """`tf.keras.layers.GRU`, with one dropout mask for all times and gates."""

    def __init__(self, *args: Any, reset_after: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, reset_after=reset_after, **kwargs)


PopnnLSTM = LSTM
PopnnGRU = GRU
