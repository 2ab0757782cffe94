"""Arguments that TensorFlow 1, or Graphcore's build of it, took and that are refused today."""

import functools
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import gen_nn_ops

from meshipu.compat.patching import Undo, replace


def take_whole_floats_as_dimensions() -> Undo:
    stock = tf.Dimension.__init__

    @functools.wraps(stock)
    def initialize(self: Any, value: Any) -> None:
        is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
        stock(self, int(value) if is_whole else value)

    return replace(tf.Dimension, "__init__", initialize)


def take_half_batch_norm_parameters() -> Undo:
    """The statistics are still computed in float32, and come out in the type of `scale`."""
    stock = gen_nn_ops.fused_batch_norm_v3

    @functools.wraps(stock)
    def batch_norm(
        x: Any, scale: Any, offset: Any, mean: Any, variance: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(scale, "dtype", None) != tf.float16:
            return stock(x, scale, offset, mean, variance, *args, **kwargs)
        wide = (tf.cast(y, tf.float32) for y in (scale, offset, mean, variance))
        results = stock(x, *wide, *args, **kwargs)
        return results._replace(
            batch_mean=tf.cast(results.batch_mean, tf.float16),
            batch_variance=tf.cast(results.batch_variance, tf.float16),
        )

    return replace(gen_nn_ops, "fused_batch_norm_v3", batch_norm)
