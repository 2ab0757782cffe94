"""`tf.contrib.compiler.xla`."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.tf1 import lacking_in_contrib
from meshipu.ipu import ipu_compiler
from meshipu.ipu._core import tags

__getattr__ = lacking_in_contrib("tf.contrib.compiler.xla")


def compile(computation: Callable[..., Any], inputs: Sequence[Any] | None = None) -> Any:
    """An IPU program under an IPU device's scope. Elsewhere TensorFlow's own XLA compiles it."""
    if tags.is_ipu(tf.no_op()):
        return ipu_compiler.compile(computation, inputs)
    return tf.xla.experimental.compile(computation, inputs)
