"""Attributes that TensorFlow ignores, and its own record of where an op came from."""

import contextlib
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.compiler.xla import xla_data_pb2

OpSharding: Any = xla_data_pb2.OpSharding


def attribute_scope(name: str, value: bytes) -> contextlib.AbstractContextManager[None]:
    """Gives an attribute to every op that is made inside."""
    return tf.get_default_graph()._attr_scope({name: tf.AttrValue(s=value)})


def set_attribute(op: Any, name: str, value: bytes) -> None:
    op._set_attr(name, tf.AttrValue(s=value))


def attribute(op: Any, name: str) -> Any:
    try:
        return op.get_attr(name)
    except ValueError:
        return None


def forward_op(op: Any) -> Any:
    """The op whose gradient `op` helps to compute, or None."""
    return getattr(op, "_original_op", None)
