"""Tags gradients and updates with the shards of their forward ops and variables."""

from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu.optimizers.ipu_optimizer import IpuOptimizer, Pair
from meshipu.ipu.sharding import propagate_sharding

__all__ = ["ShardedOptimizer"]


class ShardedOptimizer(IpuOptimizer):
    """Gives the numbers of the optimizer that it wraps."""

    def __init__(self, optimizer: tf.train.Optimizer) -> None:
        super().__init__(optimizer)

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[Pair]:
        pairs = super().compute_gradients(*args, **kwargs | {"colocate_gradients_with_ops": True})
        propagate_sharding(tf.get_default_graph())
        return pairs

    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        update = super().apply_gradients(grads_and_vars, *args, **kwargs)
        propagate_sharding(tf.get_default_graph())
        return update
