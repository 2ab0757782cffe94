"""Tells an estimator over how many iterations the optimizers of its graph accumulate."""

import math

import tensorflow.compat.v1 as tf

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_accumulation",)


def note(iterations: int) -> None:
    tf.add_to_collection(_KEY, iterations)


def period() -> int:
    """The fewest iterations after which no optimizer holds a partial sum."""
    return math.lcm(*tf.get_collection(_KEY))
