"""Fully connected layers, sparse and dense, that can take each other's place."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.internals.variables import initial_accumulator
from meshipu.errors import UserError
from meshipu.ipu.sparse import _earlier, _products, _stored, sparse
from meshipu.ipu.sparse._layer import FcLayer
from meshipu.ipu.sparse.sparse import MatmulSpec, Triplets
from meshipu.runtime.functions import Tensor

__all__ = ["DenseFcLayer", "DenseFcReluLayer", "SparseFcLayer"]


class SparseFcLayer(FcLayer, _earlier.EarlierMethods):
    """A layer that stores a fixed number of weights, or blocks of them, and their positions.

    The host has a copy of the weights and slots. `sync_internal_representation` brings it up to
    date, `update_triplets` and `update_slots_from_triplets` change it, and running the two
    `update_*_op`s with `feed_dict()` writes it back.
    """

    def __init__(
        self,
        spec: MatmulSpec,
        triplets: Triplets,
        name: str | None,
        use_bias: bool = False,
        relu: bool = False,
        disable_updating: bool = False,
    ) -> None:
        super().__init__(spec.output_size, name, spec.data_type, use_bias, relu)
        self.weights = _stored.HostCopy(spec, triplets)
        self.pooling_type, self.disable_updating = spec.pooling_type, disable_updating
        self.sparse_slots: dict[str, Any] = {}
        # What a grown weight's slot holds in place of zero.
        self._slot_starts: dict[str, float] = {}
        self._feeds: dict[str, tuple[Tensor, Callable[[], Any]]] = {}

    @classmethod
    @_earlier.also_takes(_earlier.random_arguments)
    def from_random_generator(
        cls,
        hidden_size: int,
        input_shape: Sequence[int | None],
        density: float,
        block_size: int,
        values_initialiser_gen: Callable[..., Any],
        indices_initialiser_gen: np.random.Generator | None,
        matmul_options: Any,
        name: str | None,
        dtype: Any = tf.float32,
        use_bias: bool = False,
        relu: bool = False,
        disable_updating: bool = False,
        pooling_type: str = "NONE",
    ) -> Self:
        """A layer with `density` of its blocks, rounded up, at random positions.

        `values_initialiser_gen(size=n)` gives their n numbers. `matmul_options` is for hardware.
        """
        if not density > 0:
            raise UserError(f"density is {density}; it must be above 0 and at most 1.")
        options = (block_size, dtype, pooling_type)
        rows, columns = sparse.matmul_spec_from_max(hidden_size, input_shape, 1, *options).grid
        count = math.ceil(density * (rows * columns))
        spec = sparse.matmul_spec_from_max(hidden_size, input_shape, count, *options)
        generator = indices_initialiser_gen or np.random.default_rng()
        positions = generator.choice(rows * columns, size=count, replace=False)
        values = np.reshape(values_initialiser_gen(size=count * block_size**2), spec.values_shape)
        triplets = Triplets(positions // columns, positions % columns, values)
        return cls(spec, triplets, name, use_bias, relu, disable_updating)

    @classmethod
    @_earlier.also_takes(_earlier.triplet_arguments)
    def from_triplets(
        cls,
        hidden_size: int,
        input_shape: Sequence[int | None],
        row_indices: Any,
        col_indices: Any,
        values: Any,
        matmul_options: Any,
        name: str | None,
        dtype: Any = tf.float32,
        use_bias: bool = False,
        relu: bool = False,
        disable_updating: bool = False,
        pooling_type: str = "NONE",
    ) -> Self:
        """A layer with the given non-zeros. The shape of `values` gives the block size."""
        options = (len(row_indices), sparse.block_size_of(values), dtype, pooling_type)
        spec = sparse.matmul_spec_from_max(hidden_size, input_shape, *options)
        triplets = Triplets(row_indices, col_indices, values)
        return cls(spec, triplets, name, use_bias, relu, disable_updating)

    def is_sparse(self) -> bool:
        return True

    def get_shape(self) -> tuple[int, int]:
        return self.weights.spec.input_size, self.weights.spec.output_size

    def get_max_non_zeros(self) -> int:
        return self.weights.spec.max_non_zeros

    def build(self, input_size: int | None = None) -> None:
        own = self.weights.spec.input_size
        if input_size not in (None, own):
            raise UserError(f"{self} takes inputs of size {own}, and was given {input_size}.")
        super().build(own)

    def get_values_var(self) -> Any:
        return self._variable("nz_values")

    def get_metainfo_var(self) -> Any:
        return self._variable("metainfo")

    def get_dense_dummy_var(self) -> Any:
        """A variable of one number, whose gradient is that of the whole matrix."""
        return self._variable("dummy_dense_weights")

    def get_dense_grad_w(self, loss: Tensor) -> Any:
        """The gradient of the whole matrix, or its magnitudes pooled over each block.

        It is empty in steps whose flag is false. A layer with a `topk_ratio` gives a list of it.
        """
        dense, own = tf.gradients(loss, [self.get_dense_dummy_var(), self.get_values_var()])
        if own is None:
            raise UserError(f"{self} has no gradient: the loss op does not depend on it.")
        dense = _products.nothing(self.weights.spec) if dense is None else dense
        return dense if self.topk_ratio is None else [dense]

    def record_slot_var(self, slot_name: str, optimizer: Any) -> Any:
        """Makes one of the optimizer's slots follow the weights, and returns its variable."""
        slot = optimizer.get_slot(self.get_values_var(), slot_name)
        if slot is None:
            raise UserError(
                f"{self} has no slot {slot_name!r} in this optimizer, whose slots are "
                f"{optimizer.get_slot_names()}. Slots exist once gradients have been applied."
            )
        if isinstance(optimizer, tf.train.AdagradOptimizer | tf.train.ProximalAdagradOptimizer):
            # It divides by its slot, so a gradient of zero would make a grown weight NaN.
            self._slot_starts[slot.name] = initial_accumulator(optimizer)
        self.sparse_slots[slot.name] = slot
        return slot

    def sync_internal_representation(
        self,
        values: Mapping[str, Any],
        slots: Mapping[str, Any],
        metainfo: Mapping[str, Any] | None = None,
    ) -> None:
        """Sets the host's copy to what was read from the variables.

        Args:
            values: One entry: the contents of `get_values_var()`.
            slots: The contents of slot variables, by their names.
            metainfo: One entry: the contents of `get_metainfo_var()`. It is needed whenever
                something else has set the pattern, as a restore does.
        """
        self._check_slots(slots)
        pattern = None if metainfo is None else _only_entry("metainfo", metainfo)
        self.weights.read(_only_entry("values", values), slots, pattern)

    def get_triplets(self) -> Triplets:
        return Triplets(*map(np.copy, self.weights.triplets))

    def extract_slot_triplets(self) -> dict[str, Triplets]:
        return {
            name: self.get_triplets()._replace(values=self.weights.slot(name))
            for name in self.sparse_slots
        }

    def extract_dense(self) -> np.ndarray:
        return sparse.dense_from_triplets(self.weights.spec, *self.weights.triplets)

    def extract_mask(self) -> np.ndarray:
        rows, columns, values = self.weights.triplets
        return sparse.dense_from_triplets(self.weights.spec, rows, columns, np.ones_like(values))

    def update_triplets(self, new_triplets: Triplets) -> None:
        self.weights.replace(new_triplets)

    def update_slots_from_triplets(self, slot_triplets: Mapping[str, Triplets]) -> None:
        self._check_slots(slot_triplets)
        spec = self.weights.spec
        self.weights.slots |= {name: sparse.checked(t, spec) for name, t in slot_triplets.items()}

    def create_placeholders(self, data_type: Any = None) -> None:
        """Makes the placeholders of `feed_dict`. The update ops call it too."""
        if data_type is not None and tf.as_dtype(data_type) != self.dtype:
            raise UserError(f"{self} holds {self.dtype.name}, not {tf.as_dtype(data_type).name}.")
        if self.disable_updating:
            return
        self._follow_graph()
        host, flat = self.weights, [self.weights.triplets.values.size]
        feeds: dict[str, tuple[Any, Any, Callable[[], Any]]] = {
            "values": (self.dtype, flat, lambda: host.triplets.values.ravel()),
            "metainfo": (tf.int32, host.metainfo().shape, host.metainfo),
            "last_read": (self.dtype, flat, lambda: host.last_read),
            "expected": (tf.int64, [None, 2], host.expected_patterns),
        }
        for name, slot in self.sparse_slots.items():
            feeds[name] = (slot.dtype, flat, functools.partial(self._slot_to_write, name))
        with tf.init_scope(), tf.device(None):
            for key, (dtype, shape, value) in feeds.items():
                if key not in self._feeds:
                    self._feeds[key] = tf.placeholder(dtype, shape, "see_layer_feed_dict"), value

    def feed_dict(self) -> dict[Tensor, Any]:
        return {placeholder: value() for placeholder, value in self._feeds.values()}

    def update_sparsity_op(self) -> Any:
        """Writes the host's weights and pattern to the variables."""
        return self._write({"values": self.get_values_var(), "metainfo": self.get_metainfo_var()})

    def update_slots_op(self) -> Any:
        """Writes the host's slots to the variables that have been recorded so far."""
        return self._write(self.sparse_slots)

    def _write(self, variables: Mapping[str, Any]) -> Any:
        if self.disable_updating:
            return tf.no_op()
        self.create_placeholders()
        evidence = (self._feeds[key][0] for key in ("last_read", "expected"))
        known = _stored.may_write(self.get_values_var(), self.get_metainfo_var(), *evidence)
        message = (
            f"{self} holds a pattern that the host has not seen, as after a restore, so nothing "
            "was written. Give sync_internal_representation the contents of get_metainfo_var()."
        )
        with tf.control_dependencies([tf.raw_ops.Assert(condition=known, data=[message])]):
            return tf.group(
                [v.assign(self._feeds[key][0], read_value=False) for key, v in variables.items()]
            )

    def _slot_to_write(self, name: str) -> np.ndarray:
        values = self.weights.slot(name).ravel()
        return np.where(values == 0, self._slot_starts.get(name, 0), values)

    def _check_slots(self, slots: Mapping[str, Any]) -> None:
        if unknown := sorted(set(slots) - set(self.sparse_slots)):
            raise UserError(
                f"{self} has not recorded the slots {unknown}. The keys are the names of the "
                f"variables that record_slot_var returned: {sorted(self.sparse_slots)}."
            )

    def _variable(self, name: str) -> Any:
        if not self._variables:
            raise AttributeError(f"{self} has not yet been built. Call it, or its build(), first.")
        return self._variables[name]

    def _forget_ops(self) -> None:
        super()._forget_ops()
        self.sparse_slots, self._feeds, self.momentum_var = {}, {}, None

    def _make_variables(self, input_size: int) -> dict[str, Any]:
        values = self.weights.triplets.values.ravel()
        contents = {
            "nz_values": values,
            "metainfo": self.weights.metainfo(),
            "dummy_dense_weights": np.zeros(1, values.dtype),
        }
        # A scope's regularizer is for weights alone.
        others = {"trainable": False, "regularizer": tf.no_regularizer}
        return {
            name: tf.get_variable(
                name,
                x.shape,
                x.dtype,
                tf.constant_initializer(x),
                **({} if x is values else others),
            )
            for name, x in contents.items()
        }

    def _multiply(self, x: Tensor, flag: Any) -> Tensor:
        flag = None if not tf.is_tensor(flag) and not flag else tf.convert_to_tensor(flag)
        if flag is not None and (flag.dtype != tf.bool or flag.shape.rank):
            raise UserError(f"compute_dense_grad_w must be one bool, but {self} was given {flag}.")
        variables = self.get_values_var(), self.get_metainfo_var(), self.get_dense_dummy_var()
        return _products.product(self.weights.spec, x, *variables, flag)


def _only_entry(what: str, entries: Mapping[str, Any]) -> Any:
    if not isinstance(entries, Mapping) or len(entries) != 1:
        raise UserError(f"{what} must be a dict with one entry: {{variable.name: array}}.")
    return next(iter(entries.values()))


class DenseFcLayer(FcLayer):
    """An ordinary layer, with the variables `weight` and `bias`."""

    def __init__(
        self,
        hidden_size: int,
        name: str | None,
        dtype: Any = tf.float32,
        use_bias: bool = False,
        relu: bool = False,
    ) -> None:
        super().__init__(hidden_size, name, dtype, use_bias, relu)

    def is_sparse(self) -> bool:
        return False

    def create_placeholders(self, data_type: Any = None) -> None:
        """There is nothing to feed."""

    def feed_dict(self) -> dict[Tensor, Any]:
        return {}

    def _make_variables(self, input_size: int) -> dict[str, Any]:
        return {"weight": tf.get_variable("weight", [input_size, self.hidden_size], self.dtype)}

    def _multiply(self, x: Tensor, flag: Any) -> Tensor:
        return tf.matmul(x, self._variables["weight"])


class DenseFcReluLayer(DenseFcLayer):
    """A dense layer with a bias and a ReLU, whose variables lie in the caller's scope."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size, None, use_bias=True, relu=True)
