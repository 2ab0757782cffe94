"""`tf.contrib.layers`: its initializers and regularizers, `flatten` and `layer_norm`."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.tf1 import lacking_in_contrib
from meshipu.errors import UserError
from meshipu.runtime.functions import Tensor

__getattr__ = lacking_in_contrib("tf.contrib.layers")

# A regularizer whose scale is zero gives None, which adds no loss.
Regularizer = Callable[[Tensor], Tensor | None]

# A truncated normal loses variance. `tf.contrib` made up for that by a rounded factor, and
# TensorFlow's own initializer divides by this exact deviation.
_TRUNCATED_DEVIATION = 0.8796256610342398
_TRUNCATED_FACTOR = 1.3


def variance_scaling_initializer(
    factor: float = 2.0,
    mode: str = "FAN_IN",
    uniform: bool = False,
    seed: int | None = None,
    dtype: Any = tf.float32,
) -> Any:
    """Draws weights whose variance is about `factor` over their FAN_IN, FAN_OUT or FAN_AVG."""
    if uniform:
        return tf.variance_scaling_initializer(factor, mode.lower(), "uniform", seed, dtype)
    scale = factor * _TRUNCATED_FACTOR * _TRUNCATED_DEVIATION**2
    return tf.variance_scaling_initializer(scale, mode.lower(), "truncated_normal", seed, dtype)


def xavier_initializer(
    uniform: bool = True, seed: int | None = None, dtype: Any = tf.float32
) -> Any:
    """Glorot's initializer."""
    return variance_scaling_initializer(1.0, "FAN_AVG", uniform, seed, dtype)


xavier_initializer_conv2d = xavier_initializer


def l1_regularizer(scale: Any, scope: str | None = None) -> Regularizer:
    """`scale` times the sum of the magnitudes."""
    return _scaled(lambda x: tf.reduce_sum(tf.abs(x)), scale, scope or "l1_regularizer")


def l2_regularizer(scale: Any, scope: str | None = None) -> Regularizer:
    """`scale` times half the sum of the squares. Keras's regularizer does not halve it."""
    return _scaled(tf.nn.l2_loss, scale, scope or "l2_regularizer")


def l1_l2_regularizer(
    scale_l1: Any = 1.0, scale_l2: Any = 1.0, scope: str | None = None
) -> Regularizer:
    return sum_regularizer([l1_regularizer(scale_l1), l2_regularizer(scale_l2)], scope)


def sum_regularizer(
    regularizer_list: Sequence[Regularizer | None], scope: str | None = None
) -> Regularizer:
    def total(weights: Tensor) -> Tensor | None:
        with tf.name_scope(scope, "sum_regularizer"):
            return _add([regularizer(weights) for regularizer in regularizer_list if regularizer])

    return total


def apply_regularization(
    regularizer: Regularizer, weights_list: Sequence[Tensor] | None = None
) -> Tensor:
    """The sum of the weights' penalties. It also joins the collection REGULARIZATION_LOSSES."""
    weights = weights_list or tf.get_collection(tf.GraphKeys.WEIGHTS)
    if not weights:
        raise UserError("There are no weights to regularize. Give a weights_list.")
    total = _add([regularizer(x) for x in weights])
    total = tf.constant(0.0) if total is None else total
    tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, total)
    return total


def flatten(inputs: Any, *, scope: str | None = None) -> Tensor:
    """Joins all axes but the first."""
    return tf.layers.flatten(inputs, name=scope)


def layer_norm(
    inputs: Any,
    center: bool = True,
    scale: bool = True,
    activation_fn: Callable[[Tensor], Tensor] | None = None,
    reuse: Any = None,
    *,
    trainable: bool = True,
    begin_norm_axis: int = 1,
    begin_params_axis: int = -1,
    scope: Any = None,
) -> Tensor:
    """Normalizes over the axes from `begin_norm_axis` on.

    The variables `beta` and `gamma` span those from `begin_params_axis` on.
    """
    with tf.variable_scope(scope, "LayerNorm", [inputs], reuse=reuse):
        x = tf.convert_to_tensor(inputs)
        parameter = functools.partial(
            tf.get_variable, shape=x.shape[begin_params_axis:], dtype=x.dtype, trainable=trainable
        )
        beta = parameter("beta", initializer=tf.zeros_initializer()) if center else None
        gamma = parameter("gamma", initializer=tf.ones_initializer()) if scale else None
        axes = list(range(x.shape.rank))[begin_norm_axis:]
        if not axes:
            raise UserError(f"begin_norm_axis ({begin_norm_axis}) is no axis of shape {x.shape}.")
        mean, variance = tf.nn.moments(x, axes, keepdims=True)
        epsilon = 1e-3 if x.dtype == tf.float16 else 1e-12
        y = tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)
        return activation_fn(y) if activation_fn else y


def _scaled(penalty: Callable[[Tensor], Tensor], scale: Any, name: str) -> Regularizer:
    is_number = isinstance(scale, numbers.Real)
    if is_number and scale < 0:
        raise UserError(f"The scale of {name} cannot be negative, but it is {scale}.")

    def regularize(weights: Tensor) -> Tensor | None:
        if is_number and scale == 0:
            return None
        with tf.name_scope(name):
            return penalty(weights) * scale

    return regularize


def _add(penalties: Sequence[Tensor | None]) -> Tensor | None:
    present = [x for x in penalties if x is not None]
    return tf.add_n(present) if present else None
