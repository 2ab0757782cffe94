"""Dropout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._tracing import tracing

__all__ = ["dropout"]


@tf.autograph.experimental.do_not_convert  # Keras would rewrite all that a layer calls.
def dropout(
    x: Any,
    rate: Any = 0.5,
    noise_shape: Sequence[int | None] | None = None,
    seed: Any = None,
    name: str | None = None,
    *,
    ref: bool = True,
) -> tf.Tensor:
    """Zeroes each entry with probability `rate`, and divides the others by `1 - rate`.

    Args:
        x: A floating-point tensor.
        rate: A number in [0, 1), or a scalar tensor.
        noise_shape: The shape of `x`, with 1 for each dimension along which the mask is shared.
        seed: Two integers, which fix the mask for good. Without them it is new for each op,
            iteration, run and replica, and follows `utils.reset_ipu_seed`.
        ref: Lays the mask out on the hardware's tiles. It changes nothing.
    """
    check_rate(rate)
    with tf.name_scope(name, "dropout"):
        x = tf.convert_to_tensor(x)
        if not x.dtype.is_floating:
            raise UserError(f"Dropout needs a floating-point tensor, but x is {x.dtype.name}.")
        rate = tf.cast(rate, tf.float64) if tf.is_tensor(rate) else np.float64(rate)
        noise = tf.random.stateless_uniform(_mask_shape(x, noise_shape), _seed(seed))
        scaled = x * tf.cast(1 / (1 - rate), x.dtype)
        return tf.where_v2(noise >= tf.cast(rate, noise.dtype), scaled, tf.zeros([], x.dtype))


def check_rate(rate: Any) -> None:
    known = tf.get_static_value(rate)
    if known is None and tf.is_tensor(rate):
        return
    if known is None or np.ndim(known) or not 0 <= known < 1:
        raise UserError(f"The rate must be in the range [0, 1), but it is {known}.")


def _seed(seed: Any) -> tf.Tensor:
    if seed is None:
        try:
            return tf.bitcast(tracing.random_key(), tf.int32)
        except UserError:
            # No program can be built here: eagerly, say, or in a Keras model's graph.
            return tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int32)
    pair = tf.cast(seed, tf.int32)
    if not pair.shape.is_compatible_with([2]):
        raise UserError(f"Expected the seed to have a shape [2], but it has {pair.shape}.")
    return pair


def _mask_shape(x: tf.Tensor, noise_shape: Sequence[int | None] | None) -> tf.Tensor:
    if noise_shape is None or len(noise_shape) == 0:
        return tf.shape(x)
    wanted, sizes = tf.TensorShape(noise_shape).as_list(), x.shape.as_list()
    if len(wanted) != len(sizes):
        raise UserError(
            f"The length of noise_shape must equal the rank of x, but noise_shape is {wanted} "
            f"and x has the shape {sizes}."
        )
    if any(size is not None and n not in (1, size, None) for n, size in zip(wanted, sizes)):
        raise UserError(
            f"Dimension mismatch: each entry of noise_shape {wanted} must be 1 or that of x's "
            f"shape {sizes}."
        )
    return tf.where_v2([n == 1 for n in wanted], 1, tf.shape(x))
