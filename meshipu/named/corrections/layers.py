"""Dropout and normalization."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.named.corrections.common import called_by_library, in_float32, stock, widen
from meshipu.named.corrections.dimensions import require_dimensions
from meshipu.named.operations import WithGradient

_DEFAULT_NORM_NAME = "layer_prepostprocess"


def dropout(x: Any, *args: Any, **kwargs: Any) -> Any:
    """Zeroes entries of `x` at random, and scales the others to keep the mean.

    The other arguments are `is_training, keep_prob=None, rate=None, noise_shape=None, name=None`,
    with exactly one of `keep_prob` and `rate`. Programs written for Mesh TensorFlow 0.1.18 leave
    out `is_training`, which is then true.
    """
    has_probability = len(args) > 1 or any(kwargs.get(k) is not None for k in ("keep_prob", "rate"))
    if not args:
        kwargs.setdefault("is_training", True)
    elif isinstance(args[0], float | np.floating) or not (
        has_probability or isinstance(args[0], bool | np.bool_)
    ):
        args = (True, *args)
    share = args[1] if len(args) > 1 else None
    if isinstance(share, numbers.Real) and 0 < float(share) < 0.5 and not called_by_library():
        raise UserError(
            f"mtf.dropout takes {share} as the share to keep, and would drop the rest. Write "
            f"rate={share} to drop that share, or keep_prob={share} if you mean this."
        )
    return _dropout(x, *args, **kwargs)


def _dropout(
    x: Any,
    is_training: Any,
    keep_prob: Any = None,
    rate: Any = None,
    noise_shape: Any = None,
    name: str | None = None,
) -> Any:
    if (keep_prob is None) == (rate is None):
        raise UserError("mtf.dropout needs exactly one of keep_prob and rate.")
    if isinstance(rate, numbers.Real) and not 0 <= float(rate) < 1:
        raise UserError(f"The dropout rate must be at least 0 and below 1, not {rate}.")
    if isinstance(keep_prob, numbers.Real) and not 0 < float(keep_prob) <= 1:
        raise UserError(f"Dropout's keep_prob must be above 0 and at most 1, not {keep_prob}.")
    require_dimensions("dropout", x, noise_shape=mtf.convert_to_shape(noise_shape))
    keep_prob = 1.0 - rate if keep_prob is None else keep_prob
    if not is_training or (isinstance(keep_prob, numbers.Real) and keep_prob == 1):
        return x
    if tf.is_tensor(keep_prob):
        keep_prob = mtf.import_tf_tensor(x.mesh, keep_prob)
        if x.dtype.is_floating:
            keep_prob = widen(keep_prob)
    # A 16-bit uniform number has too few values to meet the rate.
    return in_float32(stock.dropout, x, True, keep_prob, None, noise_shape, name)


def layer_norm(x: Any, dim: Any, epsilon: float = 1e-6, name: str | None = None) -> Any:
    """Normalizes `x` over `dim`, then applies a learned scale and bias, shared by `name`."""
    require_dimensions("layer_norm", x, dim=dim)
    scope = tf.get_variable_scope()
    if name is None and not scope.reuse and not called_by_library():
        # Entering a scope by name makes a new object, so a layer that is called again may share.
        taken = vars(x.graph).setdefault("scopes_with_a_norm", [])
        if scope in taken:
            raise UserError(
                "This layer_norm would share its weights with an earlier one, as both have the "
                f"default name. Give each its own name, or name={_DEFAULT_NORM_NAME!r} to share."
            )
        taken.append(scope)
    return in_float32(_layer_norm, x, dim, epsilon, name or _DEFAULT_NORM_NAME)


def _layer_norm(x: Any, dim: Any, epsilon: float, name: str) -> Any:
    """Its gradient takes two sums along `dim`, where following each step back would take four."""

    def variable(name: str, initializer: Any) -> Any:
        options = {"initializer": initializer, "activation_dtype": x.dtype}
        return mtf.get_variable(x.mesh, f"layer_norm_{name}", mtf.Shape([dim]), **options)

    def mean(y: Any) -> Any:
        return mtf.reduce_mean(y, reduced_dim=dim)

    def gradient(arguments: Sequence[Any], y: Any, dy: Any) -> list[Any]:
        return [(dy - mean(dy) - y * mean(dy * y)) * arguments[1], None]

    with tf.variable_scope(f"{name}/layer_norm"):
        scale = variable("scale", tf.ones_initializer())
        bias = variable("bias", tf.zeros_initializer())
        centred = x - mean(x)
        factor = mtf.rsqrt(mean(mtf.square(centred)) + epsilon)
        y = WithGradient(centred * factor, [x, factor], gradient, "normalize").outputs[0]
        return y * scale + bias


def batch_norm(
    x: Any,
    is_training: bool,
    momentum: float,
    epsilon: float = 1e-9,
    dims_idx_start: int = 0,
    dims_idx_end: int = -1,
    init_zero: bool = False,
    name: str | None = None,
) -> tuple[Any, list[Any]]:
    """Normalizes over the dimensions from `dims_idx_start` up to `dims_idx_end`.

    Returns:
        The result, and the assignments that move the running statistics (none in inference).
    """
    with tf.variable_scope(name, default_name="batch_norm"):
        wide = widen(x)
        shape = x.shape - x.shape.dims[dims_idx_start:dims_idx_end]

        def variable(name: str, ones: bool, trainable: bool) -> Any:
            initializer = tf.ones_initializer() if ones else tf.zeros_initializer()
            options = {"initializer": initializer, "trainable": trainable}
            return mtf.get_variable(x.mesh, name, shape, activation_dtype=wide.dtype, **options)

        scale = variable("batch_norm_scale", ones=not init_zero, trainable=True)
        bias = variable("batch_norm_bias", ones=False, trainable=True)
        mean = moving_mean = variable("bn_moving_mean", ones=False, trainable=False)
        variance = moving_variance = variable("bn_moving_variance", ones=True, trainable=False)
        updates = []
        if is_training:
            mean = mtf.reduce_mean(wide, output_shape=shape)
            variance = mtf.reduce_mean(mtf.square(wide - mean), output_shape=shape)
            for moving, seen in ((moving_mean, mean), (moving_variance, variance)):
                updates.append(mtf.assign(moving, moving * momentum + seen * (1 - momentum)))
        centred, factor = wide - mean, mtf.rsqrt(variance + epsilon)
        y = centred * (factor * scale) + bias
        if is_training:
            arguments = [wide, scale, bias, centred, factor]
            y = WithGradient(y, arguments, _batch_norm_gradient, "normalize").outputs[0]
        return mtf.cast(y, x.dtype), updates


def _batch_norm_gradient(arguments: Sequence[Any], y: Any, dy: Any) -> list[Any]:
    """It takes two sums over the batch, where following each step back would take five."""
    x, scale, _, centred, factor = arguments
    dy = mtf.broadcast(dy, x.shape)
    by_bias = mtf.reduce_sum(dy, output_shape=scale.shape)
    by_scale = mtf.reduce_sum(dy * centred, output_shape=scale.shape) * factor
    share = scale.size / x.size
    by_x = (dy - by_bias * share - centred * (by_scale * factor * share)) * (factor * scale)
    return [by_x, by_scale, by_bias, None, None]
