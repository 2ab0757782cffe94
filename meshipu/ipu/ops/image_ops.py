"""Prepares images for a first convolution."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = ["normalise_image"]


def normalise_image(
    image: Any, channel_offsets: Any, channel_scales: Any, scale: Any = 1, name: str | None = None
) -> tf.Tensor:
    """`(image * scale - channel_offsets) * channel_scales`, and a fourth channel of zeros.

    `image` is `[..., 3]`. The result has its type, or float16 if that is uint8.
    """
    with tf.name_scope(name, "normalise_image"):
        image = tf.convert_to_tensor(image)
        offsets, scales = (tf.cast(x, tf.float32) for x in (channel_offsets, channel_scales))
        channels = image.shape[-1:], offsets.shape, scales.shape
        if not all(shape.is_compatible_with([3]) for shape in channels):
            raise UserError(
                "normalise_image takes 3 channels, last, with an offset and a scale for each, but "
                f"the shapes are {image.shape}, {offsets.shape} and {scales.shape}."
            )
        if not (image.dtype.is_floating or image.dtype == tf.uint8):
            raise UserError(f"An image is uint8 or floating-point, not {image.dtype.name}.")
        colours = (tf.cast(image, tf.float32) * tf.cast(scale, tf.float32) - offsets) * scales
        padded = tf.concat([colours, tf.zeros_like(colours[..., :1])], -1)
        return tf.cast(padded, tf.float16 if image.dtype == tf.uint8 else image.dtype)
