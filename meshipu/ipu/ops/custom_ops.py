"""A program's own kernels. Those that were compiled against Poplar cannot run."""

from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow.compat.v1 as tf

__all__ = ["codelet_expression_op", "cpu_user_operation", "precompiled_user_op"]


def codelet_expression_op(vertex_expression: Callable[..., Any], *args: Any) -> tf.Tensor:
    """Applies an elementwise expression, which is written with Python's operators."""
    return tf.convert_to_tensor(vertex_expression(*map(tf.convert_to_tensor, args)))


def precompiled_user_op(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "custom_ops.precompiled_user_op needs Poplar, Graphcore's compiler, and meshipu has none. "
        "Write the op with TensorFlow's own, and its gradient with tf.custom_gradient."
    )


def cpu_user_operation(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "custom_ops.cpu_user_operation needs Poplar, Graphcore's compiler, and meshipu has none. "
        "Call the host's code with tf.py_func, which works anywhere in a program."
    )
