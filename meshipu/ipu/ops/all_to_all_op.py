"""Shows every replica's tensor to the others."""

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._core.markers import Collective, mark
from meshipu.ipu._tracing import tracing
from meshipu.ipu.ops.cross_replica_ops import check_group_size, cross_replica_sum
from meshipu.runtime.functions import Tensor

__all__ = ["all_gather", "all_to_all"]


def all_gather(x: Any, replication_factor: int, name: str | None = None) -> Any:
    """Stacks the `x` of each run of `replication_factor` replicas along a new first axis.

    A list of tensors gives a list.
    """
    check_group_size(replication_factor, "replication_factor")
    if is_several(x):
        return [all_gather(member, replication_factor, name) for member in x]

    def gather(x: Tensor) -> Tensor:
        spec = tf.TensorSpec(tf.TensorShape([replication_factor]).concatenate(x.shape), x.dtype)
        return mark(Collective(True, replication_factor), [x[None]], [spec]).outputs[0]

    def own_share(gradient: Tensor) -> Tensor:
        position = tracing.given("replica", tf.int32) % replication_factor
        return cross_replica_sum(gradient, replication_factor)[position]

    @tf.custom_gradient
    def differentiable(x: Tensor) -> tuple[Tensor, Any]:
        result = tracing.on_device(lambda: gather(x))
        return result, lambda gradient: tracing.on_device(lambda: own_share(gradient))

    with tf.name_scope(name or "all_gather"):
        return differentiable(tf.convert_to_tensor(x))


def all_to_all(
    x: Any,
    split_dimension: int,
    concat_dimension: int,
    replication_factor: int,
    name: str | None = None,
) -> Any:
    """Each replica cuts `x` along `split_dimension`, and sends part k to its group's member k.

    That joins what it receives along `concat_dimension`, in the order of the senders.
    """
    check_group_size(replication_factor, "replication_factor")
    x = tf.convert_to_tensor(x)
    rank = x.shape.rank or 0
    if not all(-rank <= axis < rank for axis in (split_dimension, concat_dimension)):
        raise UserError(
            f"split_dimension ({split_dimension}) and concat_dimension ({concat_dimension}) must "
            f"be axes of x, whose shape is {x.shape}."
        )
    if (x.shape.as_list()[split_dimension] or 0) % replication_factor:
        raise UserError(
            f"all_to_all cannot cut axis {split_dimension} of the shape {x.shape} into "
            f"{replication_factor} equal parts. Pad it to a multiple of the replication_factor."
        )

    def exchange() -> Tensor:
        parts = tf.stack(tf.split(x, replication_factor, split_dimension))
        position = tracing.given("replica", tf.int32) % replication_factor
        received = all_gather(parts, replication_factor)[:, position]
        return tf.concat(tf.unstack(received, replication_factor), concat_dimension)

    with tf.name_scope(name or "all_to_all"):
        return tracing.on_device(exchange)


def is_several(x: Any) -> bool:
    """Whether `x` is a list of tensors, and not one tensor written as a list of numbers."""
    return isinstance(x, list | tuple) and any(
        tf.is_tensor(member) or isinstance(member, np.ndarray) for member in x
    )
