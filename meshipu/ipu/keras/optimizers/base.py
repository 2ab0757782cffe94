"""The base of the optimizers whose state may have another type than the weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from meshipu.errors import UserError
from meshipu.ipu.keras._classes import dtype_name
from meshipu.runtime.functions import Tensor


class IpuOptimizerBase(tf.keras.optimizers.legacy.Optimizer):
    """Works out each update in at least 32 bits, and makes sparse gradients dense.

    Args:
        optimizer_compute_precisions: Saves the hardware's memory. It changes nothing.
        outline_apply_gradients: Likewise, with `outline_apply_gradients_kwargs`.
        kwargs: Those of Keras's `OptimizerV2`, such as `clipnorm`, `lr` and `decay`.
    """

    def __init__(
        self,
        name: str = "IpuOptimizer",
        optimizer_compute_precisions: Sequence[Any] | None = None,
        outline_apply_gradients: bool = False,
        outline_apply_gradients_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name, **kwargs)
        self._slot_dtypes: dict[str, str | None] = {}
        self._hyper_names: list[str] = []
        self._retyped: dict[str, set[Any]] = {}

    def _declare(self, hypers: Mapping[str, Any], slot_dtypes: Mapping[str, Any]) -> None:
        """Sets the numbers that may change between steps, and the slots with their types."""
        for name, value in hypers.items():
            self._set_hyper(name, value)
        self._hyper_names = list(hypers)
        self._slot_dtypes = {name: dtype_name(dtype) for name, dtype in slot_dtypes.items()}
        for name, dtype in self._slot_dtypes.items():
            if dtype and not tf.as_dtype(dtype).is_floating:
                raise UserError(f"The slot {name!r} needs a floating-point type, not {dtype}.")

    def _create_slots(self, var_list: Sequence[Any]) -> None:
        for name, dtype in self._slot_dtypes.items():
            is_retyped = dtype and any(x.dtype != dtype for x in var_list)
            for variable in var_list:
                if is_retyped or name in self._retyped:
                    self._add_retyped_slot(variable, name, tf.as_dtype(dtype))
                else:
                    self.add_slot(variable, name)

    def _add_retyped_slot(self, variable: Any, name: str, dtype: Any) -> None:
        """Saves it by number, since TensorFlow loads a slot only in the type of its variable."""

        def retyped(make: Callable[..., Any], **options: Any) -> Any:
            zeros = functools.partial(tf.zeros, variable.shape, dtype)
            return make(**options | {"initial_value": zeros, "dtype": dtype})

        with tf.variable_creator_scope(retyped):
            slot = self.add_slot(variable, name)
        self._slot_names.remove(name)
        if slot.ref() not in (known := self._retyped.setdefault(name, set())):
            self._track_trackable(slot, f"{name}_{len(known)}")
            known.add(slot.ref())

    def _prepare_local(self, var_device: str, var_dtype: Any, apply_state: Any) -> None:
        wide = _widened(var_dtype)
        apply_state[var_device, var_dtype] |= {
            **{x: self._get_hyper(x, wide) for x in self._hyper_names if x != "learning_rate"},
            "lr_t": self._decayed_lr(wide),
            "step": tf.cast(self.iterations + 1, wide),
        }

    def _resource_apply_dense(self, grad: Tensor, var: Any, apply_state: Any = None) -> Any:
        key, wide = (var.device, var.dtype.base_dtype), _widened(var.dtype)
        numbers = (apply_state or {}).get(key) or self._fallback_apply_state(*key)
        slots = {name: self.get_slot(var, name) for name in self._slot_dtypes}
        state = {name: tf.cast(slot.read_value(), wide) for name, slot in slots.items()}
        weight = tf.cast(var.read_value(), wide)
        weight -= self._step(tf.cast(grad, wide), weight, state, numbers, var.name)
        writes = [(var, weight), *((slot, state[name]) for name, slot in slots.items())]
        return tf.group([x.assign(tf.cast(new, x.dtype), read_value=False) for x, new in writes])

    def _resource_apply_sparse(
        self, grad: Tensor, var: Any, indices: Tensor, apply_state: Any = None
    ) -> Any:
        dense = tf.math.unsorted_segment_sum(grad, indices, var.shape[0])
        return self._resource_apply_dense(dense, var, apply_state)

    def _step(
        self, grad: Tensor, weight: Tensor, state: dict[str, Tensor], numbers: Any, name: str
    ) -> Tensor:
        """What to subtract from the variable called `name`. It puts new slot values in `state`."""
        raise NotImplementedError(f"{type(self).__name__} has to define _resource_apply_dense.")

    def get_config(self) -> dict[str, Any]:
        hypers = {name: self._serialize_hyperparameter(name) for name in self._hyper_names}
        return super().get_config() | hypers | {"decay": self._initial_decay}


def _widened(dtype: Any) -> Any:
    return tf.float64 if dtype.base_dtype == tf.float64 else tf.float32


def check_fraction(name: str, value: Any, may_be_one: bool = False) -> None:
    if isinstance(value, int | float) and not (0 <= value < 1 or (may_be_one and value == 1)):
        raise UserError(f"`{name}` must be in [0, 1{']' if may_be_one else ')'}, not {value}.")
