"""What several corrections share."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf

# The functions as shipped, noted before any is replaced, for corrections that only wrap one.
stock = SimpleNamespace(**vars(mtf.ops))

# Stock functions that only hand their caller's arguments on.
_GO_BETWEENS = frozenset(
    {"argmax", "divide", "matmul", "multiply", "sample_with_temperature", "top_1", "us_einsum"}
)


def called_by_library() -> bool:
    """Whether Mesh TensorFlow's own code, and not a program, called the correction at work."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        is_stock = module.startswith("mesh_tensorflow.")
        is_ours = module.startswith(("meshipu.named.corrections.", "meshipu.named.library."))
        if not (is_ours or (is_stock and frame.f_code.co_name in _GO_BETWEENS)):
            return is_stock
        frame = frame.f_back
    return False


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
