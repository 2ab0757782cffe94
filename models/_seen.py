"""What `sales` has seen of each column, so that its network is asked about nothing else.

Weights that training never exercised hold noise, and batch norm magnifies whatever departs from a
column that barely varied. So training keeps a record, in variables that checkpoints and exports
carry, and inference puts the nearest thing that the network knows in place of any other cell.
"""

from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

import meshipu
from meshipu import ipu

_SCOPE = "seen/"
_HUGE = tf.float32.max
# In a batch of 128, no number lies more standard deviations than this from the mean.
_FARTHEST = 11.3
_TRIES = 64


class Seen:
    """Each method adds its batch to the record if `training`, and otherwise consults the record."""

    def __init__(self, params: Mapping[str, Any], training: bool) -> None:
        self._params, self._training = params, training

    def rows(self, name: str, rows: tf.Tensor, size: int) -> tf.Tensor:
        """Takes each example's rows of a table of `size`, and returns those to look up.

        An average embedding would be as strange to the network as a new one. So inference asks
        about each example several times, with one known category after another for a new one.
        """
        counts = _variable(f"counts/{name}", [size])
        recent = _variable(f"recent/{name}", [_TRIES, rows.shape[1]])
        if self._training:
            batch = self._of_all_replicas(rows)
            ones = tf.ones_like(batch, tf.float32)
            _update(counts, counts + tf.unsorted_segment_sum(ones, batch, size))
            _update(recent, tf.concat([recent, tf.cast(batch, tf.float32)], 0)[-_TRIES:])
            return rows
        is_known = tf.reduce_min(tf.gather(counts, rows), axis=1) > 0
        tries = tf.where_v2(is_known[:, None, None], rows[:, None], tf.cast(recent, rows.dtype))
        return tf.reshape(tries, [-1, rows.shape[1]])

    def numbers(self, x: tf.Tensor, norm: Any, first_flag: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns `x`, `[batch, columns]`, centred and with no NaN, and where to flag a blank.

        Args:
            x: The numbers as they were read.
            norm: The batch norm that they will go through.
            first_flag: Where the flags start among the inputs of the first hidden layer.
        """
        low, high = self._range("numbers", x)
        mean, count, blanks = (
            _variable(f"numbers/{name}", x.shape[1:]) for name in ("mean", "count", "blanks")
        )
        missing = tf.math.is_nan(x)
        if self._training:
            batch = self._of_all_replicas(x)
            absent = tf.math.is_nan(batch)
            total = count + tf.reduce_sum(tf.cast(~absent, tf.float32), 0)
            excess = tf.reduce_sum(tf.where_v2(absent, 0.0, batch - mean), 0)
            new_mean = mean + tf.math.divide_no_nan(excess, total)
            _update(mean, new_mean)
            _update(count, total)
            _update(blanks, blanks + tf.reduce_sum(tf.cast(absent, tf.float32), 0))
            return tf.where_v2(missing, 0.0, x - new_mean), missing
        missing |= tf.equal(count, 0)
        x = tf.where_v2(missing, 0.0, tf.minimum(tf.maximum(x, low), high) - mean)
        # The moving variance forgets a value that is rare.
        x = _within_reach(x, norm, norm.epsilon)
        return tf.repeat(x, _TRIES, 0), tf.repeat(missing & (blanks > 0), _TRIES, 0)

    def add_targets(self, x: tf.Tensor) -> None:
        self._range("target", x)

    def answers(self, x: tf.Tensor) -> tf.Tensor:
        """Averages each example's tries, and keeps that within 1 of the targets' range."""
        x = tf.reduce_mean(tf.reshape(x, [-1, _TRIES]), 1)
        low, high = self._range("target", x)
        return tf.where_v2(low <= high, tf.minimum(tf.maximum(x, low - 1), high + 1), x)

    def _range(self, name: str, x: tf.Tensor) -> tuple[tf.Variable, tf.Variable]:
        low = _variable(f"{name}/low", x.shape[1:], _HUGE)
        high = _variable(f"{name}/high", x.shape[1:], -_HUGE)
        if self._training:
            batch = self._of_all_replicas(x)
            absent = tf.math.is_nan(batch)
            _update(low, tf.minimum(low, tf.reduce_min(tf.where_v2(absent, _HUGE, batch), 0)))
            _update(high, tf.maximum(high, tf.reduce_max(tf.where_v2(absent, -_HUGE, batch), 0)))
        return low, high

    def _of_all_replicas(self, x: tf.Tensor) -> tf.Tensor:
        """A checkpoint holds only the first replica's record."""
        if (replicas := self._params.get("replicas", 1)) == 1:
            return x
        return tf.reshape(ipu.all_to_all_op.all_gather(x, replicas), [-1, *x.shape[1:]])


class _Unrecorded(Seen):
    """For weights that were stored without a record. They were trained with 0 for a blank."""

    def rows(self, name: str, rows: tf.Tensor, size: int) -> tf.Tensor:
        return rows

    def numbers(self, x: tf.Tensor, norm: Any, first_flag: int) -> tuple[tf.Tensor, tf.Tensor]:
        missing = tf.math.is_nan(x)
        if self._training:
            return tf.where_v2(missing, 0.0, x), missing
        # Adam's mean squared gradient tells whether more than decay has moved a flag's weights.
        shape = [first_flag + x.shape[1], self._params["hidden"]]
        squares = tf.get_variable("hidden_0/kernel/Adam_1", shape, trainable=False)
        had_blanks = tf.reduce_max(squares[first_flag:], 1) > self._params["weight_decay"] ** 2 / 4
        had_blanks |= tf.equal(norm.moving_mean, 0)  # A flag that is always up has no gradient.
        filling = tf.where_v2(had_blanks, 0.0, norm.moving_mean)
        return tf.where_v2(missing, filling, _within_reach(x, norm, 0.0)), missing & had_blanks

    def add_targets(self, x: tf.Tensor) -> None:
        pass

    def answers(self, x: tf.Tensor) -> tf.Tensor:
        return x


def seen_in(folder: str | None, params: Mapping[str, Any], training: bool) -> Seen:
    """The record of the run in `folder`. One begun halfway would take known cells for new."""
    if folder and meshipu.checkpoint.latest(folder):
        stored = meshipu.checkpoint.inspect(folder).variables
        if not any(variable.name.startswith(_SCOPE) for variable in stored):
            return _Unrecorded(params, training)
    return Seen(params, training)


def _within_reach(x: tf.Tensor, norm: Any, epsilon: float) -> tf.Tensor:
    reach = _FARTHEST * tf.sqrt(norm.moving_variance + epsilon)
    reach += 2e-6 * tf.abs(norm.moving_mean)  # Rounding stops it this far short of a constant.
    return tf.minimum(tf.maximum(x, norm.moving_mean - reach), norm.moving_mean + reach)


def _variable(name: str, shape: Any, start: float = 0.0) -> tf.Variable:
    # As a model variable, it goes along with the weights in a warm start.
    collections = [tf.GraphKeys.GLOBAL_VARIABLES, tf.GraphKeys.MODEL_VARIABLES]
    initializer = tf.constant_initializer(start)
    return tf.get_variable(
        _SCOPE + name, shape, initializer=initializer, trainable=False, collections=collections
    )


def _update(variable: tf.Variable, value: tf.Tensor) -> None:
    tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, variable.assign(value))
