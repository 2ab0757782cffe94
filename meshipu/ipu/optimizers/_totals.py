"""Accumulates gradients where no `loops.repeat` can carry them, as in `for _ in tf.range(n)`."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from meshipu.ipu.gradient_accumulation import (
    DTypeChoice,
    GradientAccumulationReductionMethod,
    accumulate,
    accumulator_dtype,
)

Pairs = Iterable[tuple[Any, Any]]


class Totals:
    """Variables that no checkpoint holds. A partial sum waits in them for the next run."""

    def __init__(
        self, count: Any, dtype: DTypeChoice, method: GradientAccumulationReductionMethod
    ) -> None:
        self.count, self.dtype, self.method = count, dtype, method
        # For each set of variables: how many gradients it has had, and their totals.
        self._state: dict[tuple[Any, ...], tuple[Any, list[Any]]] = {}

    def add(self, grads_and_vars: Pairs, apply: Callable[[Pairs], Any]) -> Any:
        """Takes one more gradient of each variable, and calls `apply` if it was the last."""
        pairs = [(g, v) for g, v in grads_and_vars if g is not None]
        if not pairs:
            return apply(pairs)
        variables = [variable for _, variable in pairs]
        counter, totals = self._state_of(variables)
        position, count = counter.read_value(), tf.cast(self.count, tf.int32)
        sums = [
            accumulate(total.read_value(), gradient, self.method, position, count)
            for total, (gradient, _) in zip(totals, pairs)
        ]

        def keep(values: list[Any], number: Any, *effects: Any) -> Any:
            writes = [x.assign(y, read_value=False) for x, y in zip(totals, values)]
            writes += [counter.assign(number, read_value=False), *effects]
            with tf.control_dependencies([x for x in writes if isinstance(x, tf.Operation)]):
                return tf.constant(True)

        def update() -> Any:
            return keep(list(map(tf.zeros_like, sums)), 0, apply(list(zip(sums, variables))))

        return tf.cond(position + 1 >= count, update, lambda: keep(sums, position + 1))

    def _state_of(self, variables: list[Any]) -> tuple[Any, list[Any]]:
        key = tuple(variable.ref() for variable in variables)
        if key not in self._state:
            with tf.init_scope():
                counter = tf.Variable(0, trainable=False, name="mini_batches")
                self._state[key] = counter, list(map(self._zeros_for, variables))
        return self._state[key]

    def _zeros_for(self, variable: Any) -> Any:
        zeros = tf.zeros(variable.shape, accumulator_dtype(self.dtype, variable))
        with tf.distribute.get_strategy().extended.colocate_vars_with(variable):
            return tf.Variable(zeros, trainable=False, name="gradient_total")
