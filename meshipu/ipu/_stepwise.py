"""Tracers for IPU models as the command line runs them: a step is a weight update.

Host calls are as long as suits logs, saves and Ctrl-C, so nothing may depend on where they end.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.estimator.loop.notes import Note, NoteHook, Stride
from meshipu.ipu._estimation import accumulation
from meshipu.ipu._estimation.call import Call, Loop, Results, refuse_step_writes, shards_used
from meshipu.ipu._estimation.room import require_room
from meshipu.ipu._estimation.supply import Supply
from meshipu.ipu._estimation.tracer import EVAL, PREDICT, TRAIN, Tracer, pieces_of
from meshipu.ipu._tracing import tracing
from meshipu.ipu.ipu_estimator import IPUEstimatorSpec, ModelTracer, shard_automatically
from meshipu.ipu.ipu_pipeline_estimator import IPUPipelineEstimatorSpec, PipelineTracer
from meshipu.ipu.ops.pipelining_ops import PipelineSchedule


class _Stepwise(Tracer):
    """Its `params` hold `replicas`, `shards`, `micro_batches` and a micro-batch's `batch_size`."""

    def params_in(self, mode: str, params: Any) -> Any:
        if supply := Supply.current():
            params["batch_size"] = tf.nest.flatten(supply.element_spec)[0].shape[0]
        return params

    def compile(self, call: Call) -> Loop:
        if call.mode != TRAIN:
            loop = super().compile(call)
            require_room()
            return loop
        call.supply.step_iterations = call.params["micro_batches"]
        loop = self._training_loop(call)
        require_room()
        update = call.params["micro_batches"] * call.params["replicas"]

        def finish(results: Results) -> dict[str, Any]:
            fields = loop.finish(results)
            return {**fields, "loss": tf.reduce_mean(fields["losses"][-update:])}

        return dataclasses.replace(loop, finish=finish)

    def _training_loop(self, call: Call) -> Loop:
        return super().compile(call)

    def split(self, rows: Any, single: bool) -> Iterator[Any]:
        return (example for batch in pieces_of(rows) for example in pieces_of(batch))

    def serving_spec(self, features: Any, mode: str, params: Any, config: Any) -> Any:
        spec = super().serving_spec(features, mode, {**params, "batch_size": None}, config)
        require_room()
        hook = NoteHook(Note({"batch_size": params["batch_size"]}))
        return spec._replace(prediction_hooks=(*spec.prediction_hooks, hook))

    def details(self, supply: Supply) -> dict[str, Any]:
        params = self.params_in(TRAIN, dict(self.params))
        return super().details(supply) | {
            "mesh_shape": "replica:{replicas},ipu:{shards}".format(**params),
            "batch_size": params["batch_size"] * params["replicas"] * params["micro_batches"],
        }

    def _require_shards(self, used: int, advice: str = "") -> None:
        if used != (shards := self.params["shards"]):
            raise UserError(
                f"The model's number of shards is {used}, but the mesh has ipu:{shards}. "
                f"Put ipu:{used} in --mesh_shape{advice}."
            )


class StepwiseModelTracer(_Stepwise, ModelTracer):
    """Runs an IPUEstimator's model function. If `loop` returns a `TrainingLoop`, that trains."""

    def __init__(
        self,
        model_fn: Callable[..., Any],
        config: Any,
        params: Any,
        loop: Callable[..., Any] | None,
    ) -> None:
        super().__init__(model_fn, config, params)
        self._own_loop = loop

    def stride(self, supply: Supply) -> Stride:
        return Stride(None, supply.choose)

    def _training_loop(self, call: Call) -> Loop:
        loop = self._users_loop(call) or super()._training_loop(call)
        if (count := accumulation.period()) != (wanted := call.params["micro_batches"]):
            raise UserError(
                f"--micro_batches is {wanted}, but the model updates its weights after every "
                f"{count}. Wrap its optimizer in GradientAccumulationOptimizerV2(optimizer, "
                "params['micro_batches'], reduction_method='mean')."
            )
        return loop

    def _users_loop(self, call: Call) -> Loop | None:
        if self._own_loop is None:
            return None
        graph = tf.get_default_graph()
        graph.add_to_collection(tracing.FIRST_ITERATION, self._first_iteration(call))
        start = len(graph.get_operations())
        with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
            own = self._own_loop(call.supply.queue, call.supply.iterations, call.params)
        if own is None:
            return None
        ops = graph.get_operations()[start:]
        refuse_step_writes(ops)
        self._check_replication(ops)
        self._require_shards(shards_used(ops), ", or split it into params['shards'] in the loop")
        note = Note(periods=(own.period,) if own.period else ())

        def finish(results: Results) -> dict[str, Any]:
            return {"losses": results.means(results.raw)}

        return Loop(own.program, own.losses, finish, [*own.hooks, NoteHook(note)])

    def _first_iteration(self, call: Call) -> tf.Tensor:
        return call.first_step * call.supply.step_iterations

    def _start_iteration(self, call: Call) -> list[tf.Operation]:
        if call.mode != TRAIN:
            return []
        loop = tracing.innermost_loop()
        assert loop, "This is called in the loop's body."
        steps = tf.cast(loop.index // call.supply.step_iterations, tf.int64)
        return [tf.train.get_global_step().assign(call.first_step + steps, read_value=False)]

    def _call_model(self, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        spec = super()._call_model(features, labels, mode, params, config)
        if mode != EVAL or spec.eval_metric_ops or getattr(spec, "eval_metrics", None):
            return spec
        hooks = spec.evaluation_hooks
        return IPUEstimatorSpec(
            EVAL, None, spec.loss, eval_metrics=(dict, []), evaluation_hooks=hooks
        )

    def _shard(self, mode: str, features: Any, spec: Any, ops: Sequence[tf.Operation]) -> None:
        used, shards = shards_used(ops), self.params["shards"]
        if used > 1 or shards == 1:
            self._require_shards(used)
        else:
            result = tf.nest.flatten(spec.predictions)[0] if mode == PREDICT else spec.loss
            shard_automatically(shards, features, result)


class StepwisePipelineTracer(_Stepwise, PipelineTracer):
    """Runs an IPUPipelineEstimator's model function, under `schedule` if that is given."""

    def __init__(
        self, model_fn: Callable[..., Any], config: Any, params: Any, schedule: str | None
    ) -> None:
        super().__init__(model_fn, config, params)
        self._schedule = schedule

    def _training_loop(self, call: Call) -> Loop:
        # A pipeline reads its inputs, the step among them, once a call.
        call.supply.steps = 1
        graph = tf.get_default_graph()
        start = len(graph.get_operations())
        loop = super()._training_loop(call)
        self._check_replication(graph.get_operations()[start:])
        return loop

    def _call_model(self, mode: str, params: Any, config: Any) -> IPUPipelineEstimatorSpec:
        spec = super()._call_model(mode, params, config)
        if mode == TRAIN and spec.gradient_accumulation_count != params["micro_batches"]:
            raise UserError(
                f"--micro_batches is {params['micro_batches']}, but the pipeline takes "
                f"{spec.gradient_accumulation_count}. Set its gradient_accumulation_count to "
                "params['micro_batches']."
            )
        if self._schedule:
            schedule = PipelineSchedule[self._schedule.capitalize()]
            spec.pipeline_op_kwargs["pipeline_schedule"] = schedule
        return spec

    def _check_devices(self, spec: IPUPipelineEstimatorSpec) -> None:
        places = spec.device_mapping or range(len(spec.computational_stages))
        self._require_shards(1 + max(tf.nest.flatten(list(places)), default=-1))

    def _counts_micro_batches(self, spec: IPUPipelineEstimatorSpec) -> bool:
        return False
