"""Updates the weights once in several iterations of a loop, with their gradients combined.

The totals are hidden state of the loop, not variables: no checkpoint holds them, and a run that
fails leaves no partial sum for the next. An eager program's own loop has no such state, so there
`_totals` keeps them.
"""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu._estimation import accumulation
from meshipu.ipu._tracing import tracing
from meshipu.ipu.gradient_accumulation import (
    DTypeChoice,
    GradientAccumulationReductionMethod,
    accumulate,
    accumulator_dtype,
)
from meshipu.ipu.optimizers._totals import Totals
from meshipu.ipu.optimizers.cross_replica_optimizer import CrossReplicaOptimizer
from meshipu.ipu.optimizers.ipu_optimizer import IpuOptimizer, Pair, innermost

__all__ = [
    "CrossReplicaGradientAccumulationOptimizer",
    "CrossReplicaGradientAccumulationOptimizerV2",
    "GradientAccumulationOptimizer",
    "GradientAccumulationOptimizerV2",
    "GradientAccumulationReductionMethod",
]

_SUM = GradientAccumulationReductionMethod.SUM


class _Accumulating(IpuOptimizer):
    """What both generations share. They differ in what they do with the totals."""

    def __init__(
        self, opt: Any, count: Any, dtype: DTypeChoice, method: Any, name: str | None
    ) -> None:
        super().__init__(opt, name)
        accumulation.check(count, "num_mini_batches")
        self._count = count
        self._dtype = dtype
        self._method = GradientAccumulationReductionMethod.parse(method)

    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        loop = tracing.innermost_loop()
        if loop is None:
            return tracing.fail_unless(tf.constant(False), accumulation.needs_loop(self._count))
        count, position = tf.cast(self._count, tf.int32), accumulation.position(loop, self._count)
        is_last = tf.equal(position, count - 1)

        def total_of(gradient: Any, variable: tf.Variable) -> tf.Tensor:
            state = loop.carry(variable.shape, accumulator_dtype(self._dtype, variable))
            total = accumulate(state.value, gradient, self._method, position, count)
            state.set(_zero_if(is_last, total))
            return total

        totals = [(None if g is None else total_of(g, v), v) for g, v in grads_and_vars]
        return self._update(totals, is_last, *args, **kwargs)

    def _update(self, totals: list[Pair], is_last: tf.Tensor, *args: Any, **kwargs: Any) -> Any:
        return _only_if(is_last, lambda: self._opt.apply_gradients(totals, *args, **kwargs))


class GradientAccumulationOptimizerV2(_Accumulating):
    """Runs `opt` in every `num_mini_batches`-th iteration. Slots and the step move only then.

    Args:
        opt: Any optimizer.
        num_mini_batches: Must divide the loop's number of iterations.
        offload_weight_update_variables: Hardware only.
        replicated_optimizer_state_sharding: Hardware only.
        dtype: The totals' type, or a function from a variable to it. `opt` gets them uncast.
        reduction_method: A `GradientAccumulationReductionMethod` or its name.
    """

    def __init__(
        self,
        opt: tf.train.Optimizer,
        num_mini_batches: Any,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool = False,
        dtype: DTypeChoice = None,
        reduction_method: GradientAccumulationReductionMethod | str = _SUM,
        name: str | None = None,
    ) -> None:
        super().__init__(opt, num_mini_batches, dtype, reduction_method, name)
        self._totals = Totals(num_mini_batches, dtype, self._method)

    def apply_gradients(self, grads_and_vars: Iterable[Pair], *args: Any, **kwargs: Any) -> Any:
        loop = tracing.innermost_loop()
        is_carried = loop is not None and loop.region.graph is tf.get_default_graph()
        if is_carried or not tf.executing_eagerly_outside_functions():
            return super().apply_gradients(grads_and_vars, *args, **kwargs)
        return self._totals.add(
            grads_and_vars, lambda totals: self._opt.apply_gradients(totals, *args, **kwargs)
        )


class GradientAccumulationOptimizer(_Accumulating):
    """The first generation: it always sums, and the step moves in every iteration.

    With gradient descent or momentum the weights equal those of the second generation. Another
    optimizer needs `verify_usage=False`, and then also runs, on zeros, between the real updates.
    """

    def __init__(
        self,
        opt: tf.train.Optimizer,
        num_mini_batches: Any,
        verify_usage: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(opt, num_mini_batches, None, _SUM, name)
        self._verify_usage = verify_usage

    def _update(
        self, totals: list[Pair], is_last: tf.Tensor, global_step: Any = None, name: Any = None
    ) -> Any:
        inner = innermost(self._opt)
        if isinstance(inner, tf.train.GradientDescentOptimizer | tf.train.MomentumOptimizer):
            update = super()._update(totals, is_last, name=name)
            if global_step is None:
                return update
            with tf.control_dependencies([update]):
                return tf.group(tf.assign_add(global_step, 1))
        if self._verify_usage:
            problem = (
                "GradientAccumulationOptimizer supports only gradient descent and momentum, not "
                f"{type(inner).__name__}. Use GradientAccumulationOptimizerV2."
            )
            return tracing.fail_unless(tf.constant(False), problem)
        waiting = tf.logical_not(is_last)
        gated = [(None if g is None else _zero_if(waiting, g), v) for g, v in totals]
        return self._opt.apply_gradients(gated, global_step, name)


class CrossReplicaGradientAccumulationOptimizerV2(GradientAccumulationOptimizerV2):
    """Also averages over replicas: once for each update, not for each mini-batch."""

    def __init__(self, opt: tf.train.Optimizer, *args: Any, **kwargs: Any) -> None:
        super().__init__(CrossReplicaOptimizer(opt), *args, **kwargs)


class CrossReplicaGradientAccumulationOptimizer(GradientAccumulationOptimizer):
    """Also averages over replicas: once for each update, not for each mini-batch."""

    def __init__(self, opt: tf.train.Optimizer, *args: Any, **kwargs: Any) -> None:
        super().__init__(CrossReplicaOptimizer(opt), *args, **kwargs)


def _zero_if(condition: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(condition, tf.zeros([], x.dtype), x)


def _only_if(condition: tf.Tensor, build: Callable[[], Any]) -> tf.Operation:
    def run() -> tf.Tensor:
        with tf.control_dependencies([build()]):
            return tf.constant(True)

    return tf.group(tf.cond(condition, run, lambda: tf.constant(False)))
