"""Traces the IPU program that is one execution of `fit`, `evaluate` or `predict`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import eager
from meshipu.compat.internals.keras import models
from meshipu.errors import UserError
from meshipu.ipu._core.markers import Loop, Pipeline, State
from meshipu.ipu._tracing import tracing
from meshipu.ipu.gradient_accumulation import accumulate, accumulator_dtype
from meshipu.ipu.keras._models.options import ReplicatedMetricReductionMethod as Reduction
from meshipu.ipu.keras._models.setup import PREDICT, TRAIN, Setup
from meshipu.ipu.keras._models.staging import Staging
from meshipu.ipu.ops.all_to_all_op import all_gather
from meshipu.ipu.ops.pipelining_ops import PipelineSchedule
from meshipu.runtime.functions import Tensor

_REDUCE: dict[Reduction, Callable[[Tensor], Tensor]] = {
    Reduction.NONE: lambda x: x[-1],
    Reduction.LIST: lambda x: x,
    Reduction.SUM: lambda x: tf.reduce_sum(x, 0),
    Reduction.MEAN: lambda x: tf.reduce_mean(x, 0),
}


class Execution:
    """Traces a loop of rounds, each of which takes some batches and may update the weights.

    Args:
        model: The model.
        setup: How it runs.
        outfeed: Takes each step's logs or predictions, if there is one.
    """

    def __init__(self, model: Any, setup: Setup, outfeed: Any) -> None:
        self._model, self._setup, self._outfeed = model, setup, outfeed
        self._accumulates = setup.mode == TRAIN and bool(setup.shards or setup.accumulated > 1)
        is_custom = any(
            models.overrides(model, x) for x in (f"{setup.mode}_step", "compute_metrics")
        )
        # Keras's own logs are the metrics' results, which need computing only after the last step.
        self._keeps_logs = setup.mode != PREDICT and (is_custom or setup.averages_logs)

    def trace(self, iterator: Any, steps: Tensor) -> Any:
        """Returns the last step's logs."""
        setup = self._setup
        if self._accumulates:
            with tracing.open_loop(steps // setup.accumulated) as loop:
                kept = _Kept(loop, self._round(iterator, tf.constant(setup.accumulated)))
            logs = kept.after(tracing.close_loop(loop, loop))
        else:
            logs = self._round(iterator, steps)
        if setup.mode != PREDICT and not self._keeps_logs:
            logs = self._model.get_metrics_result()
        return tf.nest.map_structure(self._over_replicas, logs)

    def _round(self, iterator: Any, count: Tensor) -> Any:
        model, setup = self._model, self._setup
        with tracing.open_loop(count) as loop:
            staging = Staging(model, setup.steps, len(setup.shards), setup.is_inline)
            with staging.open() if setup.shards else contextlib.nullcontext():
                data = iterator.draw(self._check_replicas)
                if self._accumulates:
                    loss, results = models.training_loss(model, data)
                else:
                    results = self._step(data)
                if self._outfeed:
                    self._outfeed.enqueue(results)
                logs = _Kept(loop, results if self._keeps_logs else {}, self._averaging(loop))
            pairs = self._gradients(loss) if self._accumulates else []
            totals = {
                self._total(gradient, variable, loop): variable for gradient, variable in pairs
            }
        end = tracing.close_loop(loop, self._pipeline(loop, staging) if setup.shards else loop)
        if totals:
            finals = dict(zip(loop.states, end.outputs))
            model.optimizer.apply_gradients(
                [(finals[x], variable) for x, variable in totals.items()]
            )
        return logs.after(end)

    def _check_replicas(self, replicas: int) -> None:
        if replicas != self._setup.replicas:
            raise UserError(
                "ipu_shard cannot split a Keras model. Give it pipeline stages instead."
            )

    def _step(self, data: Any) -> Any:
        return eager.with_autograph(getattr(self._model, f"{self._setup.mode}_step"))(data)

    def _gradients(self, loss: Tensor) -> Sequence[tuple[Any, Any]]:
        variables = self._model.trainable_variables
        pairs = models.gradients(self._model.optimizer, loss, variables) if variables else []
        return models.without_empty_gradients(pairs)

    def _total(self, gradient: Any, variable: Any, loop: Loop) -> State:
        setup, options = self._setup, self._setup.options
        if setup.shards:
            choice = options.pipeline_keywords.get("gradient_accumulation_dtype")
        else:
            choice = options.accumulation_keywords.get("dtype")
        state = loop.carry(variable.shape, accumulator_dtype(choice, variable))
        state.set(
            accumulate(state.value, gradient, options.gradient_reduction, loop.index, loop.count)
        )
        return state

    def _averaging(self, loop: Loop) -> Callable[[Tensor], Tensor] | None:
        if not self._setup.averages_logs:
            return None
        choice = self._setup.options.pipeline_keywords.get("accumulate_outfeed_dtype")

        def share(x: Tensor) -> Tensor:
            x = tf.cast(x, accumulator_dtype(choice, x))
            return x / tf.cast(loop.count, x.dtype)

        return share

    def _pipeline(self, loop: Loop, staging: Staging) -> Pipeline:
        setup = self._setup
        schedule = PipelineSchedule(setup.options.pipeline_keywords.get("pipeline_schedule") or 0)
        return Pipeline(
            loop, staging.stages, setup.shards, schedule.name.lower(), setup.mode == TRAIN
        )

    def _over_replicas(self, x: Tensor) -> Tensor:
        replicas = self._setup.replicas
        return _REDUCE[self._setup.metric_reduction](
            all_gather(x, replicas) if replicas > 1 else x[None]
        )


class _Kept:
    """Takes the last iteration's values out of a loop, or the sum of each one's `share`."""

    def __init__(
        self, loop: Loop, values: Any, share: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        self._values, self._first = values, len(loop.states)
        for x in map(tf.convert_to_tensor, tf.nest.flatten(values)):
            x = share(x) if share else x
            state = loop.carry(x.shape, x.dtype)
            state.set(state.value + x if share else x)
        self._end = len(loop.states)

    def after(self, end: Any) -> Any:
        return tf.nest.pack_sequence_as(self._values, end.outputs[self._first : self._end])
