"""Looks up the rows of a table that is on the device, or on the host."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._core import feeds
from meshipu.ipu._core.markers import Feed, mark
from meshipu.ipu._estimation import accumulation
from meshipu.ipu._tracing import tracing
from meshipu.runtime.functions import Slices, Tensor

__all__ = [
    "HostEmbedding",
    "HostEmbeddingOptimizerSpec",
    "HostEmbeddingSGDGAOptimizerSpec",
    "create_host_embedding",
    "embedding_lookup",
]


def embedding_lookup(
    params: Any, ids: Any, name: str | None = None, serialization_factor: int = 1
) -> tf.Tensor:
    """Returns `params[ids]`. The gradient is dense, so an optimizer updates every row's slots.

    `serialization_factor` only saves memory on the hardware. It must divide the number of rows.
    """
    with tf.name_scope(name, "embedding_lookup"):
        table = tf.convert_to_tensor(params)
        if serialization_factor < 1:
            raise UserError(
                f"serialization_factor has to be at least 1, but it is {serialization_factor}."
            )
        rows = tf.dimension_value(table.shape[0])
        if rows is not None and rows % serialization_factor:
            raise UserError(
                f"The serialization_factor ({serialization_factor}) must divide the size of the "
                f"0th dimension of params ({rows})."
            )
        # A reshape costs nothing, and its gradient turns `IndexedSlices` into a tensor.
        return tf.gather(tf.reshape(table, tf.shape(table)), ids)


class HostEmbeddingOptimizerSpec:
    """Gradient descent for a host embedding: in each iteration, or each round of a pipeline."""

    def __init__(self, learning_rate: float, optimizer_name: str | None = None) -> None:
        if optimizer_name not in (None, "SGD"):
            raise UserError(
                f"A host embedding has no optimizer {optimizer_name!r}. It has 'SGD', and for "
                "accumulation HostEmbeddingSGDGAOptimizerSpec."
            )
        self._learning_rate = learning_rate
        self._factor: int | None = None

    def get_learning_rate(self) -> float:
        return self._learning_rate


class HostEmbeddingSGDGAOptimizerSpec(HostEmbeddingOptimizerSpec):
    """Applies the sum of the gradients of `accumulation_factor` iterations, after the last."""

    def __init__(self, learning_rate: float, accumulation_factor: int) -> None:
        super().__init__(learning_rate)
        accumulation.check(accumulation_factor, "accumulation_factor")
        self._factor = accumulation_factor

    def get_accumulation_factor(self) -> int | None:
        return self._factor


class HostEmbedding:
    """A table that stays on the host. All replicas read the one copy, and their updates add up.

    Args:
        name: The scope of `__dummy`, a trainable scalar. Taking its gradient updates the table, so
            the program's own optimizer drives that, whatever its rule and rate.
        embedding_tensor: A resource variable, `[rows, features]`.
        partition_strategy: "TOKEN" or "ENCODING": how the hardware would spread the table.
        optimizer_spec: Without one the table is not trained.
    """

    def __init__(
        self,
        name: str,
        embedding_tensor: Any,
        partition_strategy: str = "TOKEN",
        optimizer_spec: HostEmbeddingOptimizerSpec | None = None,
    ) -> None:
        _require_graph()
        table = embedding_tensor
        if not (
            hasattr(table, "handle") and table.shape.rank == 2 and table.shape.is_fully_defined()
        ):
            raise UserError(
                f"A host embedding is a resource variable, [rows, features], not {table!r}. "
                "Make it with create_host_embedding."
            )
        if partition_strategy not in ("TOKEN", "ENCODING"):
            raise UserError(
                f"Unknown partition strategy {partition_strategy!r}. It is 'TOKEN' or 'ENCODING'."
            )
        if not isinstance(optimizer_spec, HostEmbeddingOptimizerSpec | None):
            raise UserError(
                f"optimizer_spec must be a HostEmbeddingOptimizerSpec, not {optimizer_spec!r}."
            )
        self._table, self._optimizer = table, optimizer_spec
        self._rows, self._features = table.shape.as_list()
        if optimizer_spec:
            with feeds.on_host(), tf.variable_scope(name, reuse=tf.AUTO_REUSE, use_resource=True):
                self._dummy = tf.get_variable("__dummy", [], table.dtype, tf.zeros_initializer())

    def get_embedding_tensor(self) -> Any:
        return self._table

    def register(self, session: Any = None) -> contextlib.AbstractContextManager[None]:
        """On the hardware, programs reach the table only inside this block. Here they always do."""
        return contextlib.nullcontext()

    def lookup(self, indices: Any, clip_indices: bool = True) -> Tensor:
        """The rows. An index out of range takes the nearest row, or else stops the run."""
        ids = tf.convert_to_tensor(indices)
        if not ids.dtype.is_integer:
            raise UserError(f"The indices of a lookup must be integers, not {ids.dtype.name}.")
        ids = tf.cast(ids, tf.int64)
        if clip_indices:
            ids = tf.clip_by_value(ids, 0, self._rows - 1)
        spec = tf.TensorSpec(ids.shape.concatenate([self._features]), self._table.dtype)

        def read() -> Tensor:
            return mark(Feed(self, self._read), [ids], [spec], "host_lookup").outputs[0]

        @tf.custom_gradient
        def trainable(dummy: Tensor) -> tuple[Tensor, Any]:
            return tracing.on_device(read), lambda gradient: self._train(ids, gradient)

        if self._optimizer is None:
            return tf.stop_gradient(tracing.on_device(read))
        return trainable(tf.convert_to_tensor(self._dummy))

    def _train(self, ids: Tensor, gradient: Any) -> Tensor:
        """The dummy's gradient: a zero, which comes once the table has been updated."""
        assert self._optimizer is not None
        ids, factor = tf.reshape(ids, [-1]), self._optimizer._factor
        steps = tf.reshape(gradient, [-1, self._features])
        steps *= tf.cast(self._optimizer.get_learning_rate(), steps.dtype)
        loop, zero = tracing.innermost_loop(), tf.TensorSpec([], steps.dtype)

        def send(*update: Tensor) -> Tensor:
            return mark(Feed(self, self._write), update, [zero], "host_update").outputs[0]

        if loop is None and factor not in (None, 1):
            raise UserError(accumulation.needs_loop(factor))
        if loop is None or (factor is None and not loop.is_round):
            return tracing.on_device(lambda: send(ids, steps))
        if loop.is_round:
            # Its micro-batches overlap, so an earlier update would make the schedule matter.
            problem = "A host embedding's accumulation_factor must be its pipeline's count."
            same = tracing.fail_unless(factor is None or tf.equal(loop.count, factor), problem)
            with tf.control_dependencies([same]):
                is_last = tf.equal(loop.index + 1, loop.count)
        else:
            is_last = tf.equal(accumulation.position(loop, factor) + 1, factor)
        totals = []
        for x in (ids, steps):
            nothing = tf.constant([], x.dtype, [0, *x.shape[1:]])
            waiting = loop.carry([None, *x.shape[1:]], x.dtype, nothing)
            totals.append(tf.concat([waiting.value, x], 0))
            waiting.set(totals[-1][: tf.where_v2(is_last, 0, tf.shape(totals[-1])[0])])
        return tf.cond(is_last, lambda: send(*totals), lambda: tf.zeros([], steps.dtype))

    def _read(self, inputs: list[Slices], replicas: int) -> tuple[list[Slices], Any]:
        handle, dtype = self._table.handle, self._table.dtype
        rows = [
            tf.raw_ops.ResourceGather(resource=handle, indices=x, dtype=dtype) for x in inputs[0]
        ]
        return [rows], tf.group(rows)

    def _write(self, inputs: list[Slices], replicas: int) -> tuple[list[Slices], Any]:
        ids, steps = (tf.concat(slices, 0) for slices in inputs)
        # A row that comes twice is summed first, since a scatter's order would vary.
        rows, positions = tf.unique(ids)
        totals = tf.math.unsorted_segment_sum(steps, positions, tf.size(rows))
        done = tf.raw_ops.ResourceScatterSub(
            resource=self._table.handle, indices=rows, updates=totals
        )
        with tf.control_dependencies([done]):
            return [[tf.identity(tf.zeros([], steps.dtype))] * replicas], done


def create_host_embedding(
    name: str,
    shape: Sequence[int],
    dtype: Any,
    partition_strategy: str = "TOKEN",
    optimizer_spec: HostEmbeddingOptimizerSpec | None = None,
    initializer: Any = None,
) -> HostEmbedding:
    """Makes the variable `name` on the host. `initializer` is an initializer, or the values."""
    _require_graph()
    with feeds.on_host(), tf.device("cpu"):
        has_values = initializer is not None and not callable(initializer)
        if has_values:
            initializer = tf.convert_to_tensor(initializer, dtype)
            if not initializer.shape.is_compatible_with(shape):
                raise UserError(f"The initializer's shape is {initializer.shape}, not {shape}.")
            initializer.set_shape(shape)
        own_shape = None if has_values else shape
        table = tf.get_variable(
            name, own_shape, dtype, initializer, trainable=False, use_resource=True
        )
    return HostEmbedding(name, table, partition_strategy, optimizer_spec)


def _require_graph() -> None:
    if tf.executing_eagerly_outside_functions():
        raise UserError(
            "A host embedding is part of a graph, but eager execution is on. Use "
            "`meshipu run --tf1`, or a variable with embedding_lookup."
        )
