"""Passes each gradient through a function, for clipping or weight decay."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu.optimizers.ipu_optimizer import IpuOptimizer, Pair

__all__ = ["MapGradientOptimizer"]


class MapGradientOptimizer(IpuOptimizer):
    """Maps in `compute_gradients`: for each micro-batch and replica, before any sum or mean.

    The function takes a gradient, which may be None, and its variable's value.
    """

    def __init__(
        self,
        wrapped_optimizer: tf.train.Optimizer,
        gradient_mapping_function: Callable[[Any, tf.Tensor], Any],
        name: str | None = None,
    ) -> None:
        super().__init__(wrapped_optimizer, name)
        self._function = gradient_mapping_function

    def compute_gradients(self, *args: Any, **kwargs: Any) -> list[Pair]:
        pairs = super().compute_gradients(*args, **kwargs)
        return [(self._function(grad, var.value()), var) for grad, var in pairs]
