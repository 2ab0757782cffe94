"""An Estimator that runs its model function in a loop, on replicas and shards."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.estimator.arguments import call_with, parameters_of
from meshipu.ipu import loops
from meshipu.ipu._core.placement import ipus_for
from meshipu.ipu._estimation import reports
from meshipu.ipu._estimation.base import LoopEstimator
from meshipu.ipu._estimation.call import Call, Loop, refuse_step_writes, shards_used
from meshipu.ipu._estimation.tracer import EVAL, PREDICT, TRAIN, Tracer
from meshipu.ipu.autoshard import automatic_sharding
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedQueue
from meshipu.ipu.scopes import ipu_shard
from meshipu.paths import PathLike
from meshipu.runtime.host_ops import ancestors

__all__ = ["IPUEstimator", "IPUEstimatorSpec"]

logger = logging.getLogger("meshipu")


class _Fields(NamedTuple):
    mode: str
    predictions: Any = None
    loss: Any = None
    train_op: Any = None
    eval_metric_ops: Any = None
    eval_metrics: Any = None
    host_call: Any = None
    training_hooks: Any = None
    evaluation_hooks: Any = None
    prediction_hooks: Any = None


class IPUEstimatorSpec(_Fields):
    """An EstimatorSpec that can also hand tensors to functions on the host.

    Attributes:
        eval_metrics: `(function, tensors)`, in place of `eval_metric_ops`. The function gets the
            list or dict of tensors, each `[iterations, (replicas,) ...]`, and returns the metrics.
        host_call: `(function, tensors)`. In training, the function gets the list of tensors, each
            `[(replicas,) ...]`, and what it returns is run after each step.
    """

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls, *args, **kwargs)
        if self.eval_metric_ops and self.eval_metrics is not None:
            raise UserError(
                "An IPUEstimatorSpec cannot contain both eval_metric_ops and eval_metrics. Move "
                "every metric into the function of eval_metrics."
            )
        if self.host_call is not None and self.mode != TRAIN:
            raise UserError(f"A `host_call` can only be used in training mode, not {self.mode!r}.")
        shared = self._asdict()
        for name in ("eval_metrics", "host_call"):
            _check_host_function(name, shared.pop(name))
        checked = tf.estimator.EstimatorSpec(**shared)
        return self._replace(**{name: getattr(checked, name) for name in shared})


class IPUEstimator(LoopEstimator):
    """Trains, evaluates and predicts `iterations_per_loop` steps at a time.

    In a step each replica takes one batch. The model function must leave the global step alone.

    Args:
        model_fn: A function of `features` and any of `labels`, `mode`, `params` and `config`. It
            returns an `EstimatorSpec` or an `IPUEstimatorSpec`.
        config: An `ipu_run_config.RunConfig`.
        train_batch_size: Examples in a step, over all replicas. One replica's share becomes
            `params["batch_size"]`. So too for the next two.

    The other arguments are those of `meshipu.SafeEstimator`.
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: Any = None,
        params: Any = None,
        warm_start_from: Any = None,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
        *,
        seed: int | None = None,
        settings: Any = None,
    ) -> None:
        sizes = train_batch_size, eval_batch_size, predict_batch_size
        tracer = ModelTracer(model_fn, config, params, *sizes)
        super().__init__(tracer, model_dir, warm_start_from, seed=seed, settings=settings)


class ModelTracer(Tracer):
    """Calls a model function once, as the body of the loop."""

    def __init__(
        self,
        model_fn: Callable[..., Any],
        config: Any,
        params: Any,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
    ) -> None:
        super().__init__(model_fn, config, params)
        if "features" not in parameters_of(model_fn):
            raise UserError(
                f"model_fn ({model_fn}) must include features argument. For one that returns an "
                "IPUPipelineEstimatorSpec, use IPUPipelineEstimator."
            )
        self._batch_sizes = {
            TRAIN: self._share_of("train_batch_size", train_batch_size),
            EVAL: self._share_of("eval_batch_size", eval_batch_size),
            PREDICT: self._share_of("predict_batch_size", predict_batch_size),
        }

    def _share_of(self, name: str, size: int | None) -> int | None:
        replicas = self.options.num_replicas
        if (size := check_count(name, size)) is None:
            return None
        params = self.params or {}
        if not isinstance(params, dict) or "batch_size" in params:
            raise UserError(f"With {name}, `params` must be a dict that has no 'batch_size'.")
        if size % replicas:
            raise UserError(
                f"{name} (got {size}) must be divisible by num_workers * num_replicas "
                f"(1 * {replicas}), such as {size + -size % replicas}."
            )
        return size // replicas

    def params_in(self, mode: str, params: Any) -> Any:
        size = self._batch_sizes[mode]
        return params if size is None else {**params, "batch_size": size}

    def _serve(self, features: Any, params: Any, config: Any) -> tf.estimator.EstimatorSpec:
        spec = self._call_model(features, None, PREDICT, params, config)
        if isinstance(spec, tf.estimator.EstimatorSpec):
            return spec
        return tf.estimator.EstimatorSpec(PREDICT, spec.predictions)

    def _trace(self, call: Call) -> Loop:
        outfeed = IPUOutfeedQueue(device_ordinal=self.options.ordinal)
        traced = []

        def body(*args: Any, **kwargs: Any) -> list[tf.Operation]:
            batch = tf.nest.flatten((args, kwargs))
            features, labels = _unpack(tf.nest.pack_sequence_as(call.supply.element_spec, batch))
            effects = self._start_iteration(call)
            graph = tf.get_default_graph()
            start = len(graph.get_operations())
            labels = None if call.mode == PREDICT else labels
            spec = self._call_model(features, labels, call.mode, call.params, call.config)
            refuse_step_writes(graph.get_operations()[start:])
            report = reports.of(spec, call.mode, self.options)
            self._shard(call.mode, features, spec, graph.get_operations()[start:])
            if call.mode == TRAIN:
                self._check_replication(graph.get_operations()[start:])
                effects.append(tf.group(spec.train_op))
            traced.append((spec, report))
            tensors = self._from_last_shard(report.tensors, graph.get_operations()[start:])
            return [*effects, outfeed.enqueue(tensors)]

        program = loops.repeat(call.supply.iterations, body, [], call.supply.queue)
        [(spec, report)] = traced
        hooks = {
            TRAIN: [*getattr(spec, "training_chief_hooks", ()), *spec.training_hooks],
            EVAL: spec.evaluation_hooks,
            PREDICT: spec.prediction_hooks,
        }
        scaffold = getattr(spec, "scaffold", None)
        return Loop(program, outfeed, report.finish, hooks[call.mode], scaffold)

    def _start_iteration(self, call: Call) -> list[tf.Operation]:
        """The ops that come before the model's."""
        return []

    def _call_model(self, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        if labels is not None and "labels" not in parameters_of(self._model_fn):
            raise UserError("model_fn does not take labels, but input_fn returns labels.")
        offered = {"labels": labels, "mode": mode, "params": params, "config": config}
        spec = call_with(self._model_fn, features=features, **offered)
        if not isinstance(spec, tf.estimator.EstimatorSpec | IPUEstimatorSpec):
            raise UserError(
                f"`model_fn` must return an EstimatorSpec or an IPUEstimatorSpec, not {spec!r}."
            )
        if spec.mode != mode:
            raise UserError(f"`model_fn` was called in mode {mode!r}, and returned {spec.mode!r}.")
        return spec

    def _shard(self, mode: str, features: Any, spec: Any, ops: Sequence[tf.Operation]) -> None:
        if self.options.autosharding and mode != PREDICT:
            shard_automatically(self.options.num_shards, features, spec.loss)

    def _from_last_shard(self, tensors: Any, ops: Sequence[tf.Operation]) -> Any:
        """Makes the program span `num_shards`. IPUs left idle would be taken for more replicas."""
        used, shards = shards_used(ops), self.options.num_shards
        if used > shards:
            raise UserError(
                f"The model uses {used} shards, but `IPURunConfig.num_shards` was set to {shards}. "
                f"Set it to {ipus_for(used)}, and select that many IPUs for each replica."
            )
        if ipus_for(used) >= shards:
            return tensors
        if not self.options.autosharding:
            logger.warning("The model uses only %d of its %d shards.", used, shards)
        with ipu_shard(shards - 1):
            return tf.nest.map_structure(tf.identity, tensors)


def shard_automatically(shards: int, features: Any, result: tf.Tensor) -> None:
    """Cuts between `result` and the first of the features that it depends on."""
    needed = set(ancestors([result]))
    flat = tf.nest.flatten(features)
    used = (x for x in flat if not needed.isdisjoint(x.consumers()))
    automatic_sharding(shards, next(used, flat[0]), result)


def _unpack(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple):
        return batch, None
    if len(batch) > 2:
        raise UserError(
            f"The input function gives {len(batch)} values for each batch. Give features, or "
            "(features, labels) pairs; the features may be a dict."
        )
    return batch[0], batch[1] if len(batch) == 2 else None


def _check_host_function(name: str, pair: Any) -> None:
    if pair is not None and not (
        isinstance(pair, tuple | list)
        and len(pair) == 2
        and callable(pair[0])
        and isinstance(pair[1], list | tuple | Mapping)
    ):
        raise UserError(f"`{name}` is {pair!r}. Give (function, list or dict of tensors).")
