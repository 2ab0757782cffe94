"""Activation functions."""

from typing import Any

import tensorflow as tf

__all__ = ["gelu"]


def gelu(x: Any, approximate: bool = True, name: str | None = None) -> tf.Tensor:
    """The Gaussian error linear unit. Unlike `tf.nn.gelu`, it takes the tanh form by default."""
    return tf.nn.gelu(x, approximate, name)
