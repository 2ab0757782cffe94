"""Adam, and LAMB, which scales Adam's step to the size of each weight."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from meshipu.errors import UserError
from meshipu.ipu.keras._classes import registered
from meshipu.ipu.keras.optimizers.base import IpuOptimizerBase, check_fraction
from meshipu.runtime.functions import Tensor


class _Moments(IpuOptimizerBase):
    """Epsilon is added after debiasing. Keras's Adam adds it before."""

    epsilon: float
    debiasing: bool

    def _direction(self, grad: Tensor, state: dict[str, Tensor], numbers: Any) -> Tensor:
        beta_1, beta_2 = numbers["beta_1"], numbers["beta_2"]
        m = state["m"] = beta_1 * state["m"] + (1 - beta_1) * grad
        v = state["v"] = beta_2 * state["v"] + (1 - beta_2) * tf.square(grad)
        if "vhat" in state:
            v = state["vhat"] = tf.maximum(state["vhat"], v)
        if self.debiasing:
            m, v = m / (1 - beta_1 ** numbers["step"]), v / (1 - beta_2 ** numbers["step"])
        return m / (tf.sqrt(v) + self.epsilon)

    def get_config(self) -> dict[str, Any]:
        dtypes = {f"{name}_dtype": dtype for name, dtype in self._slot_dtypes.items()}
        own = {"epsilon": self.epsilon, "debiasing": self.debiasing}
        return super().get_config() | dtypes | own


@registered
class AdamIpuOptimizer(_Moments):
    """Subtracts `learning_rate * m / (sqrt(v) + epsilon)`. A slot's type may be chosen."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "Adam",
        m_dtype: Any = None,
        v_dtype: Any = None,
        vhat_dtype: Any = None,
        debiasing: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self._declare(
            _hypers(kwargs.get("lr", learning_rate), beta_1, beta_2),
            {"m": m_dtype, "v": v_dtype} | ({"vhat": vhat_dtype} if amsgrad else {}),
        )
        self.epsilon, self.debiasing, self.amsgrad = epsilon, debiasing, amsgrad

    def _step(
        self, grad: Tensor, weight: Tensor, state: dict[str, Tensor], numbers: Any, name: str
    ) -> Tensor:
        return numbers["lr_t"] * self._direction(grad, state, numbers)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"amsgrad": self.amsgrad}


@registered
class LAMBIpuOptimizer(_Moments):
    """Adds weight decay to Adam's direction, and gives the sum the norm of the weight.

    Args:
        exclude_from_weight_decay: Regular expressions, which are searched in a variable's name.
        exclude_from_layer_adaptation: Likewise, for the variables whose step keeps its own norm.
        weight_norm_clip: The most that a weight's norm counts for.
    """

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: Any = 0.9,
        beta_2: Any = 0.999,
        epsilon: float = 1e-6,
        weight_decay_rate: Any = 0.0,
        exclude_from_weight_decay: Sequence[str] | None = None,
        exclude_from_layer_adaptation: Sequence[str] | None = None,
        name: str = "LAMB",
        debiasing: bool = True,
        m_dtype: Any = None,
        v_dtype: Any = None,
        weight_norm_clip: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        if weight_norm_clip is not None and weight_norm_clip <= 0:
            raise UserError(f"weight_norm_clip must be positive or None, not {weight_norm_clip}.")
        hypers = _hypers(kwargs.get("lr", learning_rate), beta_1, beta_2)
        self._declare(
            hypers | {"weight_decay_rate": weight_decay_rate}, {"m": m_dtype, "v": v_dtype}
        )
        self.epsilon, self.debiasing, self.weight_norm_clip = epsilon, debiasing, weight_norm_clip
        self.exclude_from_weight_decay = _patterns(exclude_from_weight_decay)
        self.exclude_from_layer_adaptation = _patterns(exclude_from_layer_adaptation)

    def _step(
        self, grad: Tensor, weight: Tensor, state: dict[str, Tensor], numbers: Any, name: str
    ) -> Tensor:
        update = self._direction(grad, state, numbers)
        if not _matches(self.exclude_from_weight_decay, name):
            update += numbers["weight_decay_rate"] * weight
        if _matches(self.exclude_from_layer_adaptation, name):
            return numbers["lr_t"] * update
        wanted, own = (tf.sqrt(tf.reduce_sum(tf.square(x))) for x in (weight, update))
        if self.weight_norm_clip is not None:
            wanted = tf.minimum(wanted, self.weight_norm_clip)
        ratio = tf.where((wanted > 0) & (own > 0), wanted / own, tf.ones_like(own))
        return numbers["lr_t"] * ratio * update

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "exclude_from_weight_decay": self.exclude_from_weight_decay,
            "exclude_from_layer_adaptation": self.exclude_from_layer_adaptation,
            "weight_norm_clip": self.weight_norm_clip,
        }


def _hypers(learning_rate: Any, beta_1: Any, beta_2: Any) -> dict[str, Any]:
    check_fraction("beta_1", beta_1)
    check_fraction("beta_2", beta_2)
    return {"learning_rate": learning_rate, "beta_1": beta_1, "beta_2": beta_2}


def _patterns(given: Sequence[str] | None) -> list[str]:
    if isinstance(given, str):
        raise UserError(f"An exclusion is a list of regular expressions, such as [{given!r}].")
    for pattern in given or ():
        try:
            re.compile(pattern)
        except re.error as error:
            raise UserError(f"Cannot read the exclusion {pattern!r}: {error}.") from None
    return list(given or ())


def _matches(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name.removesuffix(":0")) for pattern in patterns)
