"""The first release of the sparse layer, in terms of the current one."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from meshipu.errors import UserError
from meshipu.ipu.sparse.sparse import Triplets


def random_arguments(
    hidden_size: int,
    input_shape: Any,
    density: float,
    topk_ratio: float,
    initialiser_gen: Callable[..., Any],
    seed: int | None = None,
    bias: bool = False,
    relu: bool = False,
) -> tuple[Any, ...]:
    return hidden_size, input_shape, density, 1, initialiser_gen, np.random.default_rng(seed)


def triplet_arguments(
    hidden_size: int,
    input_shape: Any,
    topk_ratio: float,
    row_indices: Any,
    col_indices: Any,
    values: Any,
    bias: bool = False,
    relu: bool = False,
) -> tuple[Any, ...]:
    return hidden_size, input_shape, row_indices, col_indices, values


def also_takes(earlier: Callable[..., tuple[Any, ...]]) -> Callable[[Any], Any]:
    """Lets a constructor be called with the parameters of `earlier`, which returns the leading
    arguments of the current form. Such a call is known by its `topk_ratio`."""
    signature = inspect.signature(earlier)

    def decorate(constructor: Callable[..., Any]) -> Callable[..., Any]:
        current = inspect.signature(constructor)

        @functools.wraps(constructor)
        def construct(cls: type, *args: Any, **kwargs: Any) -> Any:
            given = _bind(signature, *args, **kwargs)
            ratio = given.get("topk_ratio")
            is_earlier = isinstance(ratio, float | np.floating) or (
                isinstance(ratio, int) and not _bind(current, cls, *args, **kwargs)
            )
            # A call of the current form can fit too, with its later arguments in these places.
            switches = (given.get(name, False) for name in ("bias", "relu"))
            if not is_earlier or not all(isinstance(x, int | np.bool_) for x in switches):
                return constructor(cls, *args, **kwargs)
            if not 0 <= given["topk_ratio"] <= 1:
                raise UserError(
                    f"topk_ratio is {ratio}; it must be from 0 to 1. If that is a block size, "
                    "give matmul_options and name too."
                )
            options = {"use_bias": given.get("bias", False), "relu": given.get("relu", False)}
            layer = constructor(cls, *earlier(**given), matmul_options=None, name=None, **options)
            layer.topk_ratio = ratio
            return layer

        return construct

    return decorate


def _bind(signature: inspect.Signature, *args: Any, **kwargs: Any) -> dict[str, Any]:
    try:
        return dict(signature.bind(*args, **kwargs).arguments)
    except TypeError:
        return {}


class EarlierMethods:
    """Methods of `SparseFcLayer` from when momentum was its only slot."""

    topk_ratio: float | None = None
    momentum_var: Any = None

    def get_max_prune_count(self: Any) -> int:
        if self.topk_ratio is None:
            raise UserError("The layer has no topk_ratio. Give prune_and_grow a prune_ratio.")
        return math.ceil(self.topk_ratio * self.get_max_non_zeros())

    def record_momentum_var(self: Any, optimiser: Any, momentum_slot_name: str) -> None:
        self.momentum_var = self.record_slot_var(momentum_slot_name, optimiser)

    def sync_internal_data(self: Any, values: Any, momentum: Any = None) -> None:
        slots = {} if momentum is None else {self._momentum_name(): momentum}
        self.sync_internal_representation({"values": values}, slots)

    def extract_triplets(self: Any) -> Triplets:
        return self.get_triplets()

    def extract_momentum_triplets(self: Any) -> Triplets:
        return self.extract_slot_triplets()[self._momentum_name()]

    def update_momentum_from_triplets(self: Any, triplets: Triplets) -> None:
        self.update_slots_from_triplets({self._momentum_name(): triplets})

    def update_momentum_op(self: Any) -> Any:
        return self.update_slots_op()

    def _momentum_name(self) -> str:
        if self.momentum_var is None:
            raise UserError("The layer knows of no momentum. Call record_momentum_var first.")
        return self.momentum_var.name
