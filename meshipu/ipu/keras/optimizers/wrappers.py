"""Keras optimizers that change the gradients, and leave the update to another."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import tensorflow as tf

from meshipu.errors import UserError, check_count
from meshipu.ipu._tracing import tracing
from meshipu.ipu.gradient_accumulation import DTypeChoice, GradientAccumulationReductionMethod
from meshipu.ipu.keras._classes import dtype_name, registered
from meshipu.ipu.ops.cross_replica_ops import cross_replica_mean
from meshipu.ipu.optimizers._totals import Totals
from meshipu.ipu.optimizers.ipu_optimizer import Pair

_Optimizer = tf.keras.optimizers.legacy.Optimizer
# Keras's own versions of these call `apply_gradients`, which has to be the wrapper's.
_INHERITED = ("minimize", "get_updates")


@registered
class IpuOptimizer(tf.keras.optimizers.legacy.Optimizer):
    """Whatever it does not define is `opt`'s: the learning rate, the slots and the checkpoint."""

    def __init__(self, opt: Any, name: str | None = None) -> None:
        if not isinstance(opt, _Optimizer):
            raise TypeError(
                f"{type(self).__name__} wraps one of keras.optimizers.legacy, such as Adam(0.001), "
                f"but it was given {opt!r}. Those of tf.compat.v1.train go with ipu.optimizers."
            )
        self.__dict__.update(_opt=opt, _name=name or opt._name)

    def __getattribute__(self, name: str) -> Any:
        if _is_own(self, name):
            return object.__getattribute__(self, name)
        return getattr(self._opt, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_own(self, name) or not hasattr(self._opt, name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._opt, name, value)

    def preprocess_gradients(self, grad: Any, var: Any) -> Pair:
        """What `opt` gets in place of one replica's gradient."""
        return grad, var

    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        pairs = [self.preprocess_gradients(g, v) for g, v in grads_and_vars if g is not None]
        return self._opt.apply_gradients(pairs, *args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        inner = tf.keras.optimizers.serialize(self._opt, use_legacy_format=True)
        return {"opt": inner, "name": self._name}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        inner = tf.keras.optimizers.deserialize(
            config["opt"], custom_objects, use_legacy_format=True, use_legacy_optimizer=True
        )
        return cls(**config | {"opt": inner})


def _is_own(wrapper: IpuOptimizer, name: str) -> bool:
    attributes = object.__getattribute__(wrapper, "__dict__")
    if (
        name.startswith("__")
        or name in _INHERITED
        or name in attributes
        or "_opt" not in attributes
    ):
        return True
    return any(name in vars(x) for x in type(wrapper).__mro__ if not issubclass(_Optimizer, x))


@registered
class CrossReplicaOptimizer(IpuOptimizer):
    """Averages over replicas. Under `IPUStrategy`, `opt` then sums those averages."""

    def preprocess_gradients(self, grad: Any, var: Any) -> Pair:
        return cross_replica_mean(grad) if tracing.inside_program() else grad, var


@registered
class MapGradientOptimizerInvertedChaining(IpuOptimizer):
    """Gives `opt` `gradient_mapping_function(gradient, variable)`. The outermost wrapper is first.

    To load a model that has one, name the function in `custom_objects`.
    """

    def __init__(
        self, opt: Any, gradient_mapping_function: Callable[..., Any], name: str | None = None
    ) -> None:
        super().__init__(opt, name)
        if not callable(gradient_mapping_function):
            raise TypeError(
                f"{gradient_mapping_function!r} is no function of (gradient, variable)."
            )
        self.__dict__["_mapping"] = gradient_mapping_function  # `opt` may have one of its own.

    def preprocess_gradients(self, grad: Any, var: Any) -> Pair:
        return self._mapping(grad, var), var

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"gradient_mapping_function": _name_of(self._mapping)}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        function = _function(config["gradient_mapping_function"], custom_objects)
        return super().from_config(config | {"gradient_mapping_function": function}, custom_objects)


@registered
class GradientAccumulationOptimizer(IpuOptimizer):
    """Runs `opt` in every `num_mini_batches`-th call. Slots and `iterations` move only then.

    Its arguments are those of `ipu.optimizers.GradientAccumulationOptimizerV2`.
    """

    def __init__(
        self,
        opt: Any,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool = False,
        dtype: DTypeChoice = None,
        reduction_method: GradientAccumulationReductionMethod | str = "sum",
        name: str | None = None,
    ) -> None:
        super().__init__(opt, name)
        count = check_count("num_mini_batches", num_mini_batches or 0)
        method = GradientAccumulationReductionMethod.parse(reduction_method)
        self.__dict__["_totals"] = Totals(count, dtype, method)  # `opt` may have one of its own.

    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        apply = super().apply_gradients
        return self._totals.add(grads_and_vars, lambda totals: apply(totals, *args, **kwargs))

    def get_config(self) -> dict[str, Any]:
        dtype = self._totals.dtype
        is_function = callable(dtype) and not isinstance(dtype, type)
        return super().get_config() | {
            "num_mini_batches": self._totals.count,
            "dtype": [_name_of(dtype)] if is_function else dtype_name(dtype),
            "reduction_method": self._totals.method.name,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        if isinstance(config.get("dtype"), list):
            config = config | {"dtype": _function(config["dtype"][0], custom_objects)}
        return super().from_config(config, custom_objects)


def _name_of(function: Any) -> str:
    named = function if hasattr(function, "__name__") else type(function)
    return str(tf.keras.utils.get_registered_name(named))


def _function(name: Any, custom_objects: Any) -> Any:
    """Keras may have looked it up already."""
    if (
        found := name
        if callable(name)
        else tf.keras.utils.get_registered_object(name, custom_objects)
    ):
        return found
    raise UserError(
        f"The saved optimizer calls the function {name!r}. Load it with "
        f"custom_objects={{{name!r}: function}}, or with compile=False."
    )
