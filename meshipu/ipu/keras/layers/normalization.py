"""`normalization_ops`, as layers."""

from typing import Any

import tensorflow as tf

from meshipu.errors import UserError, check_count
from meshipu.ipu.keras._classes import registered
from meshipu.ipu.ops.normalization_ops import _channels, _normalize


class _Normalization(tf.keras.layers.Layer):
    """Normalizes each sample over a group of channels and all other axes but the batch.

    Args:
        channels_axis: The last axis, or 1.
        center: Whether to add `beta`, `[channels]`, which by default starts at 0.
        scale: Whether to multiply by `gamma`, `[channels]`, which by default starts at 1.
    """

    groups: int | None = None
    strided_channel_grouping = True

    def __init__(
        self,
        channels_axis: int = -1,
        center: bool = True,
        scale: bool = True,
        epsilon: float = 1e-3,
        beta_initializer: Any = None,
        gamma_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.channels_axis, self.center, self.scale = channels_axis, center, scale
        self.epsilon = epsilon
        self.beta_initializer = tf.keras.initializers.get(beta_initializer or "zeros")
        self.gamma_initializer = tf.keras.initializers.get(gamma_initializer or "ones")

    def build(self, input_shape: Any) -> None:
        _, channels = _channels(tf.TensorSpec(input_shape), self.channels_axis)
        if channels % (self.groups or 1):
            raise UserError(f"{channels} channels is not commensurate with {self.groups} groups.")
        if self.scale:
            self.gamma = self.add_weight("gamma", [channels], initializer=self.gamma_initializer)
        if self.center:
            self.beta = self.add_weight("beta", [channels], initializer=self.beta_initializer)
        super().build(input_shape)

    def call(self, inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
        axis, channels = _channels(inputs, self.channels_axis)
        groups, strided = self.groups or channels, self.strided_channel_grouping
        y = tf.ensure_shape(_normalize(inputs, axis, groups, strided, self.epsilon), inputs.shape)
        shape = [channels] + [1] * (inputs.shape.rank - 1 - axis)
        if self.scale:
            y *= tf.reshape(self.gamma, shape)
        return y + tf.reshape(self.beta, shape) if self.center else y

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "channels_axis": self.channels_axis,
            "center": self.center,
            "scale": self.scale,
            "epsilon": self.epsilon,
            "beta_initializer": tf.keras.initializers.serialize(self.beta_initializer),
            "gamma_initializer": tf.keras.initializers.serialize(self.gamma_initializer),
        }


@registered
class GroupNormalization(_Normalization):
    """Channel c is in group `c % groups`. Without `strided_channel_grouping`, groups are blocks."""

    def __init__(
        self,
        groups: int = 2,
        channels_axis: int = -1,
        center: bool = True,
        scale: bool = True,
        epsilon: float = 1e-3,
        beta_initializer: Any = None,
        gamma_initializer: Any = None,
        strided_channel_grouping: bool = True,
        trainable: bool = True,
        **kwargs: Any,
    ) -> None:
        options = channels_axis, center, scale, epsilon, beta_initializer, gamma_initializer
        super().__init__(*options, trainable=trainable, **kwargs)
        self.groups = check_count("groups", groups)
        self.strided_channel_grouping = strided_channel_grouping

    def get_config(self) -> dict[str, Any]:
        own = {"groups": self.groups, "strided_channel_grouping": self.strided_channel_grouping}
        return super().get_config() | own


@registered
class InstanceNormalization(_Normalization):
    """Has a group for each channel."""
