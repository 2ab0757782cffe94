"""Activation functions and losses."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

__all__ = [
    "ctc_loss_v2",
    "ctc_loss_with_log_probs",
    "gelu",
    "hard_sigmoid",
    "multi_conv",
    "nce_loss",
    "sampled_softmax_loss",
    "softmax",
    "swish",
]

# On an IPU these differ from TensorFlow's only in how they look up rows.
nce_loss = tf.nn.nce_loss
sampled_softmax_loss = tf.nn.sampled_softmax_loss


def gelu(x: Any, approximate: bool = True, name: str | None = None) -> tf.Tensor:
    """The Gaussian error linear unit. Unlike `tf.nn.gelu`, it takes the tanh form by default."""
    return tf.nn.gelu(x, approximate, name)


def swish(x: Any, name: str | None = None) -> tf.Tensor:
    """`x * sigmoid(x)`."""
    return tf.multiply(x, tf.sigmoid(x), name or "swish")


def hard_sigmoid(x: Any, name: str | None = None) -> tf.Tensor:
    """`x / 5 + 1 / 2`, kept between 0 and 1."""
    return tf.clip_by_value(0.2 * tf.convert_to_tensor(x) + 0.5, 0, 1, name or "hard_sigmoid")


def softmax(x: Any, stable: bool = False, name: str | None = None) -> tf.Tensor:
    """Over the last axis. It is always the stable form."""
    return tf.nn.softmax(x, name=name)


def multi_conv(
    func: Callable[..., Any] | None = None, options: Mapping[str, str] | None = None
) -> Callable[..., Any]:
    """A decorator, bare or with options, that leaves its function as it is.

    It tells the hardware that the function's convolutions can run side by side.
    """
    return multi_conv if func is None else func


def ctc_loss_v2(
    labels: Any,
    logits: Any,
    label_length: Any,
    logit_length: Any,
    blank_index: int,
    out_dtype: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """Each example's loss of connectionist temporal classification.

    Args:
        labels: `[batch, longest label]`, of which each row's first `label_length` count.
        logits: `[time, batch, classes]`, of which each example's first `logit_length` count.
        blank_index: The class that stands for no label.
        out_dtype: By default that of `logits`.
    """
    with tf.name_scope(name or "ctc_loss"):
        labels, logits = tf.cast(labels, tf.int32), tf.convert_to_tensor(logits)
        where = tf.where(tf.sequence_mask(label_length, tf.shape(labels)[1]))
        sparse = tf.SparseTensor(where, tf.gather_nd(labels, where), tf.shape(labels, tf.int64))
        wide, lengths = tf.cast(logits, tf.float32), tf.cast(logit_length, tf.int32)
        losses = tf.nn.ctc_loss(sparse, wide, None, lengths, blank_index=blank_index)
        return tf.cast(losses, out_dtype or logits.dtype)


def ctc_loss_with_log_probs(
    labels: Any,
    data: Any,
    label_length: Any,
    data_length: Any,
    blank_index: int,
    out_dtype: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """`ctc_loss_v2` of `data` that a log-softmax has made."""
    return ctc_loss_v2(labels, data, label_length, data_length, blank_index, out_dtype, name)
