"""Names and call forms of Mesh TensorFlow's earlier releases."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf

# These functions of `layers` gained a required `is_training` after release 0.1.18.
GAINED_IS_TRAINING = (
    "dense_relu_dense",
    "dot_product_attention",
    "local_2d_self_attention_spatial_blocks",
    "local_self_attention_spatial_blocks",
    "masked_local_attention_1d",
    "multihead_attention",
    "multihead_self_attention_memory_compressed",
)


def parse_mesh_shape(text: Any) -> Any:
    """Reads "rows:2;cols:4", or the bare sizes "2;4", whose axes rules know by their numbers."""
    if isinstance(text, str) and ":" not in text and not re.search("[a-wyzA-Z]", text):
        text = [(str(axis), int(size)) for axis, size in enumerate(re.findall(r"-?\d+", text))]
    return mtf.convert_to_shape(text)


def list_product(factors: Iterable[Any]) -> Any:
    """The product of some numbers, or of the sizes of a shape's dimensions."""
    return math.prod(x.size if isinstance(x, mtf.Dimension) else x for x in factors)


def outfeed(lowering: Any, x: Any) -> Any:
    return lowering.export_to_tf_tensor(x)


def with_optional_is_training(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a call leave out `is_training`. It is then true, so the dropout rate decides."""
    position = list(inspect.signature(function).parameters).index("is_training")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) <= position:
            kwargs.setdefault("is_training", True)
        elif not _is_boolean(args[position]):
            args = (*args[:position], True, *args[position:])
        return function(*args, **kwargs)

    return call


def _is_boolean(x: Any) -> bool:
    return isinstance(x, bool | np.bool_) or getattr(x, "dtype", None) == tf.bool
