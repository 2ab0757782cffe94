"""Recurrent layers over time-major inputs, with the gate order of Keras."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = ["PopnnGRU", "PopnnLSTM"]

_Activation = str | Callable[[tf.Tensor], tf.Tensor]
# AutoGraph would only slow the building, and change the type of our errors.
_unconverted = tf.autograph.experimental.do_not_convert


class _Recurrent(tf.layers.Layer):
    """Holds `kernel`, `[features + units, gates * units]` with the input rows first, and `biases`.

    Args:
        num_units: The size of the state.
        dtype: float16, float32 or float64.
        partials_dtype: Hardware only.
        seed: For the default initializer of the kernel, which is Glorot uniform.
    """

    _gates: int

    def __init__(
        self,
        num_units: int,
        dtype: Any = tf.float32,
        partials_dtype: Any = tf.float32,
        seed: int | None = None,
        weights_initializer: Any = None,
        bias_initializer: Any = None,
        activation: _Activation = "tanh",
        recurrent_activation: _Activation = "sigmoid",
        name: str | None = None,
    ) -> None:
        dtype = tf.as_dtype(dtype)
        if dtype not in (tf.float16, tf.float32, tf.float64):
            raise UserError(f"Only support float16, float32 and float64, not {dtype.name}.")
        if num_units < 1:
            raise UserError(f"num_units must be at least 1, but it is {num_units}.")
        super().__init__(dtype=dtype.name, name=name)
        self.num_units = num_units
        self._weights_initializer = weights_initializer or tf.glorot_uniform_initializer(seed)
        self._bias_initializer = bias_initializer or tf.zeros_initializer()
        self._activation = tf.keras.activations.get(activation)
        self._gate = tf.keras.activations.get(recurrent_activation)

    def build(self, input_shape: Any) -> None:
        shape = tf.TensorShape(input_shape)
        if shape.rank != 3 or shape.as_list()[2] is None:
            raise UserError(
                "Expecting input_shape with 3 dims, [time, batch, features], of which the last "
                f"is known, but it is {shape}."
            )
        kernel_shape = [shape.as_list()[2] + self.num_units, self._gates * self.num_units]
        self.kernel = self.add_weight("kernel", kernel_shape, initializer=self._weights_initializer)
        self.biases = self.add_weight(
            "biases", self._bias_shape(), initializer=self._bias_initializer
        )
        self.built = True

    def _bias_shape(self) -> list[int]:
        return [self._gates, self.num_units]

    def _project(self, inputs: tf.Tensor, biases: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The inputs' share of the gates, for all times in one product, and the recurrent rows."""
        forward, recurrent = tf.split(self.kernel, [-1, self.num_units])
        return tf.tensordot(inputs, forward, 1) + tf.reshape(biases, [-1]), recurrent

    def _start(self, inputs: tf.Tensor, state: Any) -> tf.Tensor:
        if state is None:
            state = tf.zeros([tf.shape(inputs)[1], self.num_units], inputs.dtype)
        state = tf.convert_to_tensor(state, inputs.dtype)
        shape = [inputs.shape.as_list()[1], self.num_units]
        if not state.shape.is_compatible_with(shape):
            raise UserError(f"The initial state must have the shape {shape}, not {state.shape}.")
        return tf.ensure_shape(state, shape)


class PopnnLSTM(_Recurrent):
    """An LSTM whose gates are input, forget, candidate and output. It adds no forget bias."""

    _gates = 4

    @_unconverted
    def call(
        self, inputs: tf.Tensor, initial_state: Any = None, training: bool = True
    ) -> tuple[tf.Tensor, Any]:
        """Takes `[time, batch, features]`. Returns `[time, batch, units]` and the last (c, h)."""
        if initial_state is None:
            initial_state = tf.nn.rnn_cell.LSTMStateTuple(None, None)
        if not isinstance(initial_state, tf.nn.rnn_cell.LSTMStateTuple):
            raise UserError(
                f"Invalid initial_state type {type(initial_state).__name__}. Pass "
                "tf.nn.rnn_cell.LSTMStateTuple(c, h), which says which is which."
            )
        projected, recurrent = self._project(inputs, self.biases)

        def step(state: list[tf.Tensor], x: tf.Tensor) -> list[tf.Tensor]:
            c, h = state
            i, f, g, o = tf.split(x + h @ recurrent, 4, axis=1)
            c = self._gate(f) * c + self._gate(i) * self._activation(g)
            return [c, self._gate(o) * self._activation(c)]

        cells, outputs = _scan(step, projected, [self._start(inputs, s) for s in initial_state])
        return outputs, tf.nn.rnn_cell.LSTMStateTuple(cells[-1], outputs[-1])


class PopnnGRU(_Recurrent):
    """A GRU whose gates are update, reset and candidate.

    With `reset_after`, the reset gate acts after the recurrent product, which has its own biases.
    """

    _gates = 3

    def __init__(
        self,
        num_units: int,
        dtype: Any = tf.float32,
        partials_dtype: Any = tf.float32,
        seed: int | None = None,
        weights_initializer: Any = None,
        bias_initializer: Any = None,
        activation: _Activation = "tanh",
        recurrent_activation: _Activation = "sigmoid",
        name: str | None = None,
        reset_after: bool = False,
    ) -> None:
        options = weights_initializer, bias_initializer, activation, recurrent_activation
        super().__init__(num_units, dtype, partials_dtype, seed, *options, name)
        self._reset_after = reset_after

    def _bias_shape(self) -> list[int]:
        return [3, 2, self.num_units] if self._reset_after else super()._bias_shape()

    @_unconverted
    def call(
        self, inputs: tf.Tensor, initial_state: Any = None, training: bool = True
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Takes `[time, batch, features]`. Returns `[time, batch, units]` and the last of them."""
        biases = tf.unstack(self.biases, axis=1) if self._reset_after else [self.biases]
        projected, recurrent = self._project(inputs, biases[0])
        sizes = [2 * self.num_units, self.num_units]
        to_gates, to_candidate = tf.split(recurrent, sizes, axis=1)

        def step(h: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
            gates, candidate = tf.split(x, sizes, axis=1)
            gates += h @ to_gates
            if self._reset_after:
                gates += tf.reshape(biases[1][:2], [-1])
            update, reset = map(self._gate, tf.split(gates, 2, axis=1))
            if self._reset_after:
                candidate += reset * (h @ to_candidate + biases[1][2])
            else:
                candidate += (reset * h) @ to_candidate
            return update * h + (1 - update) * self._activation(candidate)

        outputs = _scan(step, projected, self._start(inputs, initial_state))
        return outputs, outputs[-1]


def _scan(step: Callable[[Any, tf.Tensor], Any], sequence: tf.Tensor, state: Any) -> Any:
    """The state after each time. An agent calls its layer one time at a time, and needs no loop."""
    if sequence.shape.as_list()[0] == 1:
        return tf.nest.map_structure(lambda x: x[tf.newaxis], step(state, sequence[0]))
    return tf.scan(step, sequence, state)
