"""Shows every replica's tensor to the others."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu._core.markers import Collective, mark
from meshipu.ipu._tracing import tracing
from meshipu.ipu.ops.cross_replica_ops import check_group_size, cross_replica_sum
from meshipu.runtime.functions import Tensor

__all__ = ["all_gather"]


def all_gather(x: Any, replication_factor: int, name: str | None = None) -> Any:
    """Stacks the `x` of each run of `replication_factor` replicas along a new first axis."""
    check_group_size(replication_factor, "replication_factor")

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
