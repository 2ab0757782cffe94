"""Other ways to compute the ops whose CPU kernels are very slow."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.runtime.functions import Tensor


def for_op(op: Any) -> Any:
    """A function of `op`'s operands that returns its outputs, or else `op` itself."""
    if op.type != "Conv3DBackpropFilterV2" or op.get_attr("data_format") != b"NDHWC":
        return op
    if {*op.get_attr("strides"), *op.get_attr("dilations")} != {1}:
        return op
    same = op.get_attr("padding") == b"SAME"
    return lambda image, sizes, response: [_filter_gradient(image, sizes, response, same)]


def _filter_gradient(image: Tensor, sizes: Tensor, response: Tensor, same: bool) -> Tensor:
    """oneDNN takes 10 to 40 times as long over this as over the convolution that it equals."""
    if same:
        extra = tf.pad(sizes[:3] - 1, [[1, 1]])
        image = tf.pad(image, tf.stack([extra // 2, extra - extra // 2], 1))
    # The batch is what is summed over, so it trades places with the channels.
    image, response = tf.transpose(image, [4, 1, 2, 3, 0]), tf.transpose(response, [1, 2, 3, 0, 4])
    return tf.transpose(tf.nn.conv3d(image, response, [1] * 5, "VALID"), [1, 2, 3, 0, 4])
