"""Histograms."""

from typing import Any

import tensorflow.compat.v1 as tf

__all__ = ["fixed_width_bins", "histogram", "histogram_normalize", "histogram_update"]


def histogram(inputs: Any, levels: Any, absolute_of_input: bool = False) -> tf.Tensor:
    """Counts, as float32, the entries below the first of the rising `levels`, and from each on."""
    x = tf.reshape(tf.cast(inputs, tf.float32), [-1])
    levels = tf.ensure_shape(tf.cast(levels, tf.float32), [None])
    bins = tf.searchsorted(levels, tf.abs(x) if absolute_of_input else x, side="right")
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, tf.size(levels) + 1)
    return tf.cast(counts, tf.float32)


def histogram_update(
    hist: Any, inputs: Any, levels: Any, absolute_of_input: bool = False
) -> tf.Tensor:
    """`hist` plus the counts of more entries."""
    return tf.add(hist, histogram(inputs, levels, absolute_of_input))


def histogram_normalize(hist: Any) -> tf.Tensor:
    """Each bin's share of all counts."""
    return tf.divide(hist, tf.reduce_sum(hist))


def fixed_width_bins(inputs: Any, n_bins: int) -> tf.Tensor:
    """The `n_bins - 1` evenly spaced levels from the least entry to the greatest."""
    return tf.linspace(tf.reduce_min(inputs), tf.reduce_max(inputs), n_bins - 1)
