"""The base of the optimizer wrappers."""

from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf

__all__ = ["IpuOptimizer"]

# A gradient, or None, with its variable.
Pair = tuple[Any, tf.Variable]


class IpuOptimizer(tf.train.Optimizer):
    """Hands everything to `opt`. A subclass overrides what it changes."""

    def __init__(self, opt: tf.train.Optimizer, name: str | None = None) -> None:
        if not isinstance(opt, tf.train.Optimizer):
            raise TypeError(
                f"{type(self).__name__} wraps an instance of tf.compat.v1.train.Optimizer, such "
                f"as AdamOptimizer(0.001), but it was given {opt!r}."
            )
        super().__init__(use_locking=False, name=name or type(self).__name__)
        self._opt = opt

    def compute_gradients(self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any) -> Any:
        return self._opt.compute_gradients(loss, var_list, *args, **kwargs)

    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        return self._opt.apply_gradients(grads_and_vars, *args, **kwargs)

    def get_slot(self, var: tf.Variable, name: str) -> tf.Variable | None:
        return self._opt.get_slot(var, name)

    def get_slot_names(self) -> list[str]:
        return self._opt.get_slot_names()

    def get_name(self) -> str:
        return self._opt.get_name()

    def variables(self) -> list[tf.Variable]:
        return self._opt.variables()


def innermost(opt: tf.train.Optimizer) -> tf.train.Optimizer:
    """The optimizer inside all wrappers."""
    return innermost(opt._opt) if isinstance(opt, IpuOptimizer) else opt
