"""Keeps replicas' weights equal by giving each the mean of their gradients."""

from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu.ops.cross_replica_ops import cross_replica_mean
from meshipu.ipu.optimizers.ipu_optimizer import IpuOptimizer, Pair

__all__ = ["CrossReplicaOptimizer"]


class CrossReplicaOptimizer(IpuOptimizer):
    """Averages in `apply_gradients`, so whatever is done to gradients earlier acts per replica."""

    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        # Replicas look up different rows, so sparse gradients are made dense.
        means = [
            (None if grad is None else cross_replica_mean(tf.convert_to_tensor(grad)), var)
            for grad, var in grads_and_vars
        ]
        return super().apply_gradients(means, *args, **kwargs)
