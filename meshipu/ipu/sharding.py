"""Reads and spreads the tags that assign ops to shards."""

from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import tags as attributes
from meshipu.compat.internals.graphs import colocated_with
from meshipu.ipu._core import tags
from meshipu.runtime.host_ops import ancestors

__all__ = [
    "dependencies",
    "get_shard_from_colocation",
    "get_sharding",
    "has_attr",
    "propagate_sharding",
]

_XLA_SHARDING = tags.ATTRIBUTE
_IPU_AUTOSHARD = "IPU_AUTOSHARD"
_COLOCATION = "_class"


def has_attr(o: tf.Operation, attr_name: str) -> bool:
    return attributes.attribute(o, attr_name) is not None


def get_sharding(op: tf.Operation) -> list[int] | None:
    """The shards that an op is tagged with, such as [1], or None."""
    return tags.shards_of(op)


def get_shard_from_colocation(op: tf.Operation) -> bytes | None:
    """The serialized tag of the op that `op` is colocated with, or None."""
    return _first_tag(colocated_with(op))


def dependencies(roots: Iterable[tf.Operation]) -> set[tf.Operation]:
    """The roots, and every op that they need through data or control edges."""
    return set(ancestors(roots))


def propagate_sharding(g: tf.Graph) -> None:
    """Tags gradients like their forward ops, and other colocated ops like their partners."""
    for op in g.get_operations():
        forward = attributes.forward_op(op)
        tag = _first_tag([forward] if forward else [])
        if tag is None and has_attr(op, _COLOCATION) and not has_attr(op, _XLA_SHARDING):
            tag = _first_tag([*colocated_with(op), *(tensor.op for tensor in op.inputs)])
        if tag is not None and tag != _first_tag([op]):
            attributes.set_attribute(op, _XLA_SHARDING, tag)


def _first_tag(ops: Iterable[tf.Operation]) -> Any:
    return next(filter(None, (attributes.attribute(op, _XLA_SHARDING) for op in ops)), None)
