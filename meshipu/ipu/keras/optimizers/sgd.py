"""Gradient descent, with momentum."""

from typing import Any

import tensorflow as tf

from meshipu.ipu.keras._classes import dtype_name, registered
from meshipu.ipu.keras.optimizers.base import IpuOptimizerBase, check_fraction
from meshipu.runtime.functions import Tensor


@registered
class SGDIpuOptimizer(IpuOptimizerBase):
    """Keras's `SGD`, whose velocity has the type `momentum_accum_dtype`, or else its weight's."""

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: Any = 0.0,
        nesterov: bool = False,
        name: str = "SGD",
        momentum_accum_dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        check_fraction("momentum", momentum, may_be_one=True)
        has_velocity = tf.is_tensor(momentum) or callable(momentum) or momentum > 0
        self._declare(
            {"learning_rate": kwargs.get("lr", learning_rate), "momentum": momentum},
            {"momentum": momentum_accum_dtype} if has_velocity else {},
        )
        self.nesterov, self.momentum_accum_dtype = nesterov, dtype_name(momentum_accum_dtype)

    def _step(
        self, grad: Tensor, weight: Tensor, state: dict[str, Tensor], numbers: Any, name: str
    ) -> Tensor:
        step = numbers["lr_t"] * grad
        if not state:
            return step
        velocity = state["momentum"] = numbers["momentum"] * state["momentum"] - step
        return step - numbers["momentum"] * velocity if self.nesterov else -velocity

    def get_config(self) -> dict[str, Any]:
        own = {"nesterov": self.nesterov, "momentum_accum_dtype": self.momentum_accum_dtype}
        return super().get_config() | own
