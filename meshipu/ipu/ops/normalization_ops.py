"""Norms that take their statistics from each sample alone, so that batches may be tiny."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = ["group_norm", "instance_norm", "layer_norm"]

_EPSILON = 1.53e-5
_Collections = Sequence[str] | Mapping[str, Sequence[str]] | None


def group_norm(
    inputs: Any,
    groups: int = 2,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = _EPSILON,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: Any = None,
    variables_collections: _Collections = None,
    training: bool = True,
    trainable: bool = True,
    scope: Any = None,
    strided_channel_grouping: bool = True,
    *,
    reduction_axes: Sequence[int] | None = None,
) -> tf.Tensor:
    """Normalizes each sample over a group of channels and all other axes but the batch.

    Args:
        inputs: `[batch, ..., channels]` or `[batch, channels, ...]`.
        groups: Must divide the number of channels.
        channels_axis: The last axis, or 1.
        center: Whether to add the variable `beta`, `[channels]`.
        scale: Whether to multiply by the variable `gamma`, `[channels]`.
        param_initializers: Initializers under "beta" and "gamma".
        variables_collections: Further collections for the variables: a list, or lists by name.
        training: Changes nothing, since there are no moving averages.
        strided_channel_grouping: Whether channel c is in group `c % groups`, or groups are blocks.
        reduction_axes: Of older releases. As on an IPU it cannot leave an axis out, and if it tries
            to, a warning says so.
    """
    x = tf.convert_to_tensor(inputs)
    axis, channels = _channels(x, channels_axis)
    if not 1 <= groups <= channels:
        raise UserError(f"Invalid groups {groups} for {channels} channels.")
    if channels % groups:
        raise UserError(f"{channels} channels is not commensurate with {groups} groups.")
    if reduction_axes is not None:
        _check_reduction_axes(reduction_axes, axis, x.shape.rank)
    if unknown := set(param_initializers or ()) - {"beta", "gamma"}:
        raise UserError(f"param_initializers takes 'beta' and 'gamma', not {sorted(unknown)}.")

    def parameter(name: str, default: Any) -> tf.Tensor:
        extra = variables_collections
        if isinstance(extra, Mapping):
            extra = extra.get(name)
        variable = tf.get_variable(
            name,
            [channels],
            x.dtype,
            (param_initializers or {}).get(name, default),
            trainable=trainable,
            collections=[
                tf.GraphKeys.GLOBAL_VARIABLES,
                tf.GraphKeys.MODEL_VARIABLES,
                *(extra or ()),
            ],
        )
        return tf.reshape(variable, [channels] + [1] * (x.shape.rank - 1 - axis))

    with tf.variable_scope(scope, "GroupNorm", [x], reuse=reuse):
        y = _normalize(x, axis, groups, strided_channel_grouping, epsilon)
        beta = parameter("beta", tf.zeros_initializer()) if center else None
        if scale:
            y *= parameter("gamma", tf.ones_initializer())
        return y if beta is None else y + beta


def layer_norm(
    inputs: Any,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = _EPSILON,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: Any = None,
    variables_collections: _Collections = None,
    training: bool = True,
    trainable: bool = True,
    scope: Any = None,
    *,
    reduction_axes: Sequence[int] | None = None,
) -> tf.Tensor:
    """`group_norm` with one group. It spans every axis but the batch, unlike Keras's layer."""
    options = center, scale, epsilon, param_initializers, reuse, variables_collections
    with tf.variable_scope(scope, "LayerNorm", reuse=reuse) as own:
        return group_norm(
            inputs,
            1,
            channels_axis,
            *options,
            training,
            trainable,
            own,
            reduction_axes=reduction_axes,
        )


def instance_norm(
    inputs: Any,
    channels_axis: int = -1,
    center: bool = True,
    scale: bool = True,
    epsilon: float = _EPSILON,
    param_initializers: Mapping[str, Any] | None = None,
    reuse: Any = None,
    variables_collections: _Collections = None,
    training: bool = True,
    trainable: bool = True,
    scope: Any = None,
    *,
    reduction_axes: Sequence[int] | None = None,
) -> tf.Tensor:
    """`group_norm` with a group for each channel."""
    x = tf.convert_to_tensor(inputs)
    _, channels = _channels(x, channels_axis)
    options = center, scale, epsilon, param_initializers, reuse, variables_collections
    with tf.variable_scope(scope, "InstanceNorm", reuse=reuse) as own:
        return group_norm(
            x,
            channels,
            channels_axis,
            *options,
            training,
            trainable,
            own,
            reduction_axes=reduction_axes,
        )


def _channels(x: tf.Tensor, axis: int) -> tuple[int, int]:
    """The channel axis, counted from the front, and its size."""
    rank = x.shape.rank or 0
    if rank < 2 or axis not in (1, 1 - rank, -1, rank - 1):
        raise UserError(
            f"Unsupported data format: the channels must be axis 1 or the last, after the batch, "
            f"but channels_axis is {axis} and the shape is {x.shape}."
        )
    channels = x.shape.as_list()[axis]
    if channels is None:
        raise UserError(f"The number of channels must be known, but the shape is {x.shape}.")
    return axis % rank, channels


def _check_reduction_axes(axes: Sequence[int], channels: int, rank: int) -> None:
    others = set(range(1, rank)) - {channels}
    if {axis + rank if axis < 0 else axis for axis in axes} - {channels} != others:
        logging.getLogger("meshipu").warning(
            "reduction_axes=%s has no effect, here or on an IPU: a norm spans its group's channels "
            "and the axes %s. To normalize over fewer, reshape the others into the batch.",
            list(axes),
            sorted(others),
        )


def _normalize(x: tf.Tensor, axis: int, groups: int, strided: bool, epsilon: float) -> tf.Tensor:
    members = x.shape.as_list()[axis] // groups
    shape = tf.shape(x)
    split = [members, groups] if strided else [groups, members]
    grouped = tf.reshape(x, tf.concat([shape[:axis], split, shape[axis + 1 :]], 0))
    if x.dtype.size < 4:  # Squares overflow half precision.
        grouped = tf.cast(grouped, tf.float32)
    group_axis = axis + 1 if strided else axis
    others = [n for n in range(1, x.shape.rank + 1) if n != group_axis]
    mean, variance = tf.nn.moments(grouped, others, keepdims=True)
    return tf.reshape(tf.cast((grouped - mean) * tf.rsqrt(variance + epsilon), x.dtype), shape)
