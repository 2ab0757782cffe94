"""What several corrections share."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf

# The functions as shipped, noted before any is replaced, for corrections that only wrap one.
stock = SimpleNamespace(**vars(mtf.ops))


def is_narrow(dtype: tf.DType) -> bool:
    return dtype in (tf.float16, tf.bfloat16)


def wide_dtype(dtype: tf.DType) -> tf.DType:
    return tf.float32 if is_narrow(dtype) else dtype


def widen(x: Any) -> Any:
    """Returns a 16-bit tensor in float32, and any other tensor as it is."""
    return mtf.cast(x, wide_dtype(x.dtype))


def in_float32(function: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on a widened `x`, so that a 16-bit result is rounded only once."""
    return mtf.cast(function(widen(x), *args, **kwargs), x.dtype)


def as_tensor(value: Any, like: Any) -> Any:
    """Returns an mtf tensor for a number or a TensorFlow scalar, with the dtype of `like`."""
    if isinstance(value, mtf.Tensor):
        return value
    if np.isscalar(value):
        return mtf.constant(like.mesh, value, dtype=like.dtype)
    return mtf.import_tf_tensor(like.mesh, tf.convert_to_tensor(value, like.dtype))


def joint_shape(first: Any, second: Any) -> Any:
    """Returns the shape that a binary operation gives to operands of these shapes."""
    return mtf.ops._infer_binary_broadcast_shape(first, second)


def by_name(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments of a call, by name. Those left out stay out, so that gin can bind them."""
    return dict(inspect.signature(function).bind_partial(*args, **kwargs).arguments)
