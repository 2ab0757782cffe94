"""Other ways to compute the ops whose CPU kernels are very slow, or whose GPU kernels vary."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.convolution import filter_gradient_3d
from meshipu.runtime.functions import Tensor


def for_op(op: Any, on_gpu: bool = False) -> Any:
    """A function of `op`'s operands that returns its outputs, or else `op` itself."""
    if on_gpu:
        return functools.partial(_REPEATABLE[op.type], op) if op.type in _REPEATABLE else op
    if op.type != "Conv3DBackpropFilterV2" or op.get_attr("data_format") != b"NDHWC":
        return op
    if {*op.get_attr("strides"), *op.get_attr("dilations")} != {1}:
        return op
    same = op.get_attr("padding") == b"SAME"
    return lambda image, sizes, response: [filter_gradient_3d(image, sizes, response, same)]


def _bias_gradient(op: Any, dy: Tensor) -> list[Tensor]:
    rank = tf.rank(dy)
    if op.get_attr("data_format") == b"NCHW":
        axes = tf.concat([[0], tf.range(2, rank)], 0)
    else:
        axes = tf.range(rank - 1)
    return [tf.cast(tf.reduce_sum(_widened(dy), axes), dy.dtype)]


def _cross_entropy(op: Any, logits: Tensor, labels: Tensor) -> list[Tensor]:
    """Each row's loss, and the gradient for its logits."""
    logs = tf.nn.log_softmax(_widened(logits))
    if labels.dtype.is_integer:
        shares = tf.one_hot(labels, tf.shape(logs)[1], dtype=logs.dtype)
        shares /= tf.reduce_sum(shares, 1, keepdims=True)  # A label out of range gives NaN.
    else:
        shares = _widened(labels)
    # A class that is ruled out may have the logit -inf.
    losses = -tf.reduce_sum(tf.math.multiply_no_nan(logs, shares), 1)
    return [tf.cast(x, logits.dtype) for x in (losses, tf.exp(logs) - shares)]


def _widened(x: Tensor) -> Tensor:
    return tf.cast(x, tf.float32) if x.dtype.size == 2 else x


# These are too common to leave to the host.
_REPEATABLE: dict[str, Callable[..., list[Tensor]]] = {
    "BiasAddGrad": _bias_gradient,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy,
}
