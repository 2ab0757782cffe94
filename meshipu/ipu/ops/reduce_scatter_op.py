"""Reduces a vector over replicas, and leaves each a part of the result."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._tracing import tracing
from meshipu.ipu.ops.all_to_all_op import all_gather, is_several
from meshipu.ipu.ops.cross_replica_ops import (
    check_group_size,
    cross_replica_mean,
    cross_replica_sum,
)
from meshipu.runtime.functions import Tensor

__all__ = ["reduce_scatter"]

_REDUCTIONS = {
    "COLLECTIVE_OP_ADD": cross_replica_sum,
    "COLLECTIVE_OP_MEAN": cross_replica_mean,
    "COLLECTIVE_OP_MUL": lambda x, size: tf.reduce_prod(all_gather(x, size), 0),
    "COLLECTIVE_OP_MIN": lambda x, size: tf.reduce_min(all_gather(x, size), 0),
    "COLLECTIVE_OP_MAX": lambda x, size: tf.reduce_max(all_gather(x, size), 0),
    "COLLECTIVE_OP_LOGICAL_AND": lambda x, size: tf.reduce_all(all_gather(x, size), 0),
    "COLLECTIVE_OP_LOGICAL_OR": lambda x, size: tf.reduce_any(all_gather(x, size), 0),
}


def reduce_scatter(
    x: Any, replication_factor: int, op: str = "COLLECTIVE_OP_ADD", name: str | None = None
) -> Any:
    """Reduces the vector `x` over each run of `replication_factor` replicas.

    The result is padded with zeros to a multiple of that, and member k gets the k-th part. A
    list of vectors gives a list.
    """
    check_group_size(replication_factor, "replication_factor")
    if op not in _REDUCTIONS:
        raise UserError(f"reduce_scatter has no op {op!r}. It has {', '.join(_REDUCTIONS)}.")
    if is_several(x):
        return [reduce_scatter(member, replication_factor, op, name) for member in x]
    x = tf.convert_to_tensor(x)
    if x.shape.rank != 1 or not x.shape.is_fully_defined():
        raise UserError(f"reduce_scatter takes a vector of known length, not shape {x.shape}.")

    def scatter() -> Tensor:
        whole = _REDUCTIONS[op](x, replication_factor)
        padded = tf.pad(whole, [[0, -x.shape.num_elements() % replication_factor]])
        position = tracing.given("replica", tf.int32) % replication_factor
        return tf.reshape(padded, [replication_factor, -1])[position]

    with tf.name_scope(name or "reduce_scatter"):
        return tracing.on_device(scatter)
