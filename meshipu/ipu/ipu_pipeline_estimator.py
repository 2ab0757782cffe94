"""An Estimator whose model function returns the stages of a pipeline."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.estimator.arguments import call_with, parameters_of
from meshipu.ipu._estimation import reports
from meshipu.ipu._estimation.base import LoopEstimator
from meshipu.ipu._estimation.call import Call, Loop, Results, refuse_step_writes
from meshipu.ipu._estimation.tracer import EVAL, PREDICT, TRAIN, Tracer
from meshipu.ipu._tracing.arguments import as_list
from meshipu.ipu.gradient_accumulation import GradientAccumulationReductionMethod
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedQueue
from meshipu.ipu.ops import pipelining_ops
from meshipu.paths import PathLike

__all__ = ["IPUPipelineEstimator", "IPUPipelineEstimatorSpec"]

logger = logging.getLogger("meshipu")

_FLAG = "count_gradient_accumulation_as_iterations"
_SET_BY_ESTIMATOR = (
    "accumulate_outfeed accumulate_outfeed_dtype infeed_queue outfeed_loss outfeed_mask "
    "outfeed_queue repeat_count"
).split()


class IPUPipelineEstimatorSpec:
    """What the model function of an `IPUPipelineEstimator` returns.

    Args:
        computational_stages: The first gets the pipeline's `inputs`, then a batch of the input.
        gradient_accumulation_count: The micro-batches of one weight update, on each replica.
        eval_metrics_fn: Gets the last stage's outputs on the host, each `[micro_batches,
            (replicas,) ...]`. Returns a dict of metrics, and under "loss" a tensor to average.
        optimizer_function: Gets the last stage's outputs. Returns an `OptimizerFunctionOutput`.
        loss_accumulator_dtype: For the hardware. Losses are always averaged in float32 or wider.
        count_gradient_accumulation_as_iterations: Whether `iterations_per_loop` and steps count
            micro-batches, or weight updates. By default they count micro-batches if
            `gradient_accumulation_count` divides `iterations_per_loop`.
        pipeline_depth: The old name of `gradient_accumulation_count`.
        **pipeline_op_kwargs: For `pipelining_ops.pipeline`, as are the other arguments.
    """

    def __init__(
        self,
        mode: str,
        computational_stages: Sequence[Any],
        gradient_accumulation_count: int | None = None,
        eval_metrics_fn: Callable[..., Any] | None = None,
        optimizer_function: Callable[..., Any] | None = None,
        device_mapping: Sequence[Any] | None = None,
        loss_accumulator_dtype: Any = None,
        training_hooks: Sequence[tf.train.SessionRunHook] | None = None,
        evaluation_hooks: Sequence[tf.train.SessionRunHook] | None = None,
        prediction_hooks: Sequence[tf.train.SessionRunHook] | None = None,
        reduction_method: Any = GradientAccumulationReductionMethod.SUM,
        *,
        count_gradient_accumulation_as_iterations: bool | None = None,
        pipeline_depth: int | None = None,
        **pipeline_op_kwargs: Any,
    ) -> None:
        if mode == TRAIN and optimizer_function is None:
            raise UserError("The spec must contain `optimizer_function` when training.")
        if mode == EVAL and eval_metrics_fn is None:
            raise UserError("The spec must contain `eval_metrics_fn` when evaluating.")
        counts = {gradient_accumulation_count, pipeline_depth} - {None}
        if len(counts) != 1:
            raise UserError(
                "The spec must contain `gradient_accumulation_count`, or else its old name, "
                "`pipeline_depth`."
            )
        for name in pipeline_op_kwargs.keys() & _SET_BY_ESTIMATOR:
            raise UserError(
                f"The `{name}` pipeline keyword argument cannot be passed, because the estimator "
                "sets it."
            )
        self.mode = mode
        self.computational_stages = computational_stages
        self.gradient_accumulation_count = (
            check_count("gradient_accumulation_count", counts.pop()) or 1
        )
        self.eval_metrics_fn = eval_metrics_fn
        self.optimizer_function = optimizer_function
        self.device_mapping = device_mapping
        self.loss_accumulator_dtype = loss_accumulator_dtype
        self.training_hooks = tuple(training_hooks or ())
        self.evaluation_hooks = tuple(evaluation_hooks or ())
        self.prediction_hooks = tuple(prediction_hooks or ())
        self.reduction_method = reduction_method
        self.count_gradient_accumulation_as_iterations = count_gradient_accumulation_as_iterations
        self.pipeline_op_kwargs = pipeline_op_kwargs


class IPUPipelineEstimator(LoopEstimator):
    """Trains, evaluates and predicts with a pipeline, `iterations_per_loop` steps at a time.

    Args:
        model_fn: A function of any of `mode`, `params` and `config`, that returns an
            `IPUPipelineEstimatorSpec`. The input goes to the first stage.
        config: An `ipu_run_config.RunConfig`.

    The other arguments are those of `meshipu.SafeEstimator`.
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: Any = None,
        params: Any = None,
        warm_start_from: Any = None,
        *,
        seed: int | None = None,
        settings: Any = None,
    ) -> None:
        tracer = PipelineTracer(model_fn, config, params)
        super().__init__(tracer, model_dir, warm_start_from, seed=seed, settings=settings)


class PipelineTracer(Tracer):
    """Makes the loop of the stages that a model function returns."""

    def __init__(self, model_fn: Callable[..., Any], config: Any, params: Any) -> None:
        if {"features", "labels"}.intersection(parameters_of(model_fn)):
            raise UserError(
                "`model_fn` must not have `features` or `labels` arguments. The first "
                "computational stage is given them."
            )
        super().__init__(model_fn, config, params)

    def _trace(self, call: Call) -> Loop:
        graph, supply = tf.get_default_graph(), call.supply
        start = len(graph.get_operations())
        spec = self._call_model(call.mode, call.params, call.config)
        self._check_devices(spec)
        count = supply.multiple = spec.gradient_accumulation_count
        supply.step_iterations = 1 if self._counts_micro_batches(spec) else count
        outfeed = IPUOutfeedQueue(device_ordinal=self.options.ordinal)
        training = call.mode == TRAIN
        program = pipelining_ops.pipeline(
            spec.computational_stages,
            count,
            repeat_count=supply.iterations // count,
            infeed_queue=supply.queue,
            outfeed_queue=outfeed,
            optimizer_function=spec.optimizer_function if training else None,
            device_mapping=spec.device_mapping,
            outfeed_loss=training,
            reduction_method=spec.reduction_method,
            **spec.pipeline_op_kwargs,
        )
        refuse_step_writes(graph.get_operations()[start:])

        def finish(results: Results) -> dict[str, Any]:
            if call.mode == EVAL:
                return _evaluation(spec, results)
            if training:
                return {"losses": results.means(results.raw)}
            return {"predictions": tf.nest.map_structure(results.rows, _prediction(results.raw))}

        hooks = {
            TRAIN: spec.training_hooks,
            EVAL: spec.evaluation_hooks,
            PREDICT: spec.prediction_hooks,
        }
        return Loop(program, outfeed, finish, hooks[call.mode])

    def _serve(self, features: Any, params: Any, config: Any) -> tf.estimator.EstimatorSpec:
        spec = self._call_model(PREDICT, params, config)
        named = dict(features) if isinstance(features, Mapping) else {}
        values = [*as_list(spec.pipeline_op_kwargs.get("inputs")), *([] if named else [features])]
        for stage in spec.computational_stages:
            results = [part(*values, **named) for part in as_list(stage)]
            values, named = [x for result in results for x in as_list(result)], {}
        return tf.estimator.EstimatorSpec(PREDICT, _prediction(values))

    def _call_model(self, mode: str, params: Any, config: Any) -> IPUPipelineEstimatorSpec:
        spec = call_with(self._model_fn, mode=mode, params=params, config=config)
        if not isinstance(spec, IPUPipelineEstimatorSpec):
            raise TypeError(f"`model_fn` must return `IPUPipelineEstimatorSpec`, not {spec!r}.")
        if spec.mode != mode:
            raise UserError(f"`model_fn` was called in mode {mode!r}, and returned {spec.mode!r}.")
        return spec

    def _check_devices(self, spec: IPUPipelineEstimatorSpec) -> None:
        shards, mapping = self.options.num_shards, spec.device_mapping
        places = set(tf.nest.flatten(mapping) if mapping else range(len(spec.computational_stages)))
        if not shards / 2 < len(places) <= shards:
            raise UserError(
                f"This pipeline requires {len(places)} devices, but `IPURunConfig.num_shards` was "
                f"set to {shards}. Set it to the number of devices, rounded up to a power of two."
            )
        if max(places) >= shards:
            raise UserError(
                f"`device_mapping` is {mapping}, but `IPURunConfig.num_shards` was set to "
                f"{shards}. Number the devices from 0."
            )

    def _counts_micro_batches(self, spec: IPUPipelineEstimatorSpec) -> bool:
        """Releases of the IPU's software differ on what `iterations_per_loop` counts."""
        length, count = self.options.iterations_per_loop, spec.gradient_accumulation_count
        given, fits = spec.count_gradient_accumulation_as_iterations, length % count == 0
        if given and not fits:
            rule = "cannot be less than" if length < count else "must be divisible by"
            raise UserError(
                f"`IPURunConfig.iterations_per_loop` (got {length}) {rule} "
                f"`gradient_accumulation_count` (got {count}). To count weight updates instead, "
                f"set {_FLAG}=False."
            )
        # The releases that `create_ipu_config` was made for count weight updates.
        chosen = fits and not self.system.legacy if given is None else bool(given)
        unit = f"micro-batches, {count} to a weight update" if chosen else "weight updates"
        logger.info("iterations_per_loop=%d and steps count %s.", length, unit)
        return chosen


def _evaluation(spec: IPUPipelineEstimatorSpec, results: Results) -> dict[str, Any]:
    assert spec.eval_metrics_fn, "The spec has checked."
    stacked = tf.nest.map_structure(results.stacked, results.raw)
    metrics = reports.call_on_host(spec.eval_metrics_fn, stacked)
    if not isinstance(metrics, Mapping):
        raise TypeError(f"`eval_metrics_fn` must return a dict, not {metrics!r}.")
    if "loss" not in metrics:
        raise KeyError(f"The dict from `eval_metrics_fn` must contain 'loss'; it has {[*metrics]}.")
    metrics = dict(metrics)
    loss = metrics.pop("loss")
    if isinstance(loss, tuple):
        raise UserError("The 'loss' from `eval_metrics_fn` must be a tensor, not a metric's pair.")
    mean = tf.reduce_mean(tf.cast(loss, tf.float64))
    return {"losses": tf.fill([results.batches], mean), "eval_metric_ops": metrics}


def _prediction(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return outputs
    if len(outputs) != 1:
        raise UserError(
            "The last computational stage must return exactly one prediction tensor, or a dict "
            f"of them, but it returns {len(outputs)} values."
        )
    return outputs[0]
