"""What each iteration of an IPUEstimator sends to the host, and what the host makes of it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._estimation.call import Results, take_summaries
from meshipu.ipu.ipu_run_config import IPURunConfig


class Report(NamedTuple):
    """The nest to enqueue, and a `Loop.finish` that reads it."""

    tensors: Any
    finish: Callable[[Results], dict[str, Any]]


def of(spec: Any, mode: str, options: IPURunConfig) -> Report:
    if mode == tf.estimator.ModeKeys.TRAIN:
        return _training(spec, options)
    if mode == tf.estimator.ModeKeys.EVAL:
        return _evaluation(spec, options.num_replicas)
    return Report(spec.predictions, predictions)


def predictions(results: Results) -> dict[str, Any]:
    return {"predictions": tf.nest.map_structure(results.rows, results.raw)}


def call_on_host(function: Callable[..., Any], arguments: Any) -> Any:
    return function(**arguments) if isinstance(arguments, Mapping) else function(*arguments)


def _training(spec: Any, options: IPURunConfig) -> Report:
    function, arguments = getattr(spec, "host_call", None) or (None, [])
    if function and options.iterations_per_loop > 1:
        raise UserError(
            "host_call is not allowed for iterations_per_loop > 1. tf.summary.scalar and "
            "IPULoggingTensorHook work in a loop of any length."
        )
    arguments = tf.nest.map_structure(tf.convert_to_tensor, arguments)
    scalars = {
        np.asarray(tf.get_static_value(summary.op.inputs[0])).item(): summary.op.inputs[1]
        for summary in take_summaries("ScalarSummary")
    }
    replicas = [options.num_replicas] if options.num_replicas > 1 else []

    def finish(results: Results) -> dict[str, Any]:
        losses = results.means(results.raw["loss"])
        fields = {"losses": losses}
        if options.iterations_per_loop == 1:  # As on the IPU, this is replica 0's.
            fields["loss"] = losses[0]
        for tag, x in results.raw["scalars"].items():
            summary = tf.raw_ops.ScalarSummary(tags=tag, values=tf.reduce_mean(results.means(x)))
            tf.add_to_collection(tf.GraphKeys.SUMMARIES, summary)
        if function:
            last = tf.nest.map_structure(
                lambda x, like: tf.ensure_shape(x[-1], replicas + like.shape),
                *(results.raw["arguments"], arguments),
            )
            fields["train_op"] = [
                x for x in tf.nest.flatten(call_on_host(function, last)) if x is not None
            ]
        return fields

    return Report({"loss": spec.loss, "scalars": scalars, "arguments": arguments}, finish)


def _evaluation(spec: Any, replicas: int) -> Report:
    take_summaries()  # Evaluation writes only its results.
    function, arguments = getattr(spec, "eval_metrics", None) or (None, [])
    if not (function or spec.eval_metric_ops):
        raise UserError(
            "In evaluation, the spec must contain either eval_metric_ops or eval_metrics. For "
            "the loss alone, return an IPUEstimatorSpec with eval_metrics=(dict, [])."
        )
    running = {name: _updated(*pair) for name, pair in spec.eval_metric_ops.items()}

    def finish(results: Results) -> dict[str, Any]:
        if function:
            stacked = tf.nest.map_structure(results.stacked, results.raw["arguments"])
            metrics = call_on_host(function, stacked)
        else:
            latest = results.raw["metrics"].items()
            metrics = {name: _over_replicas(results.means(x), replicas) for name, x in latest}
        return {"losses": results.means(results.raw["loss"]), "eval_metric_ops": metrics}

    arguments = tf.nest.map_structure(tf.convert_to_tensor, arguments)
    return Report({"loss": spec.loss, "metrics": running, "arguments": arguments}, finish)


def _updated(value: tf.Tensor, update: Any) -> tf.Tensor:
    """A replica's metric, with this iteration counted. A Keras metric's update has no value."""
    with tf.control_dependencies([update]):
        latest = value if isinstance(update, tf.Operation) else update
        return tf.reduce_mean(tf.cast(tf.identity(latest), tf.float32))


def _over_replicas(values: tf.Tensor, replicas: int) -> tuple[tf.Tensor, tf.Operation]:
    """Averages each replica's last value, weighted by the batches that it has really had."""
    latest, counts = (
        tf.Variable(
            lambda: tf.zeros([replicas], tf.float64),
            trainable=False,
            collections=[tf.GraphKeys.LOCAL_VARIABLES],
            use_resource=True,
            name=name,
        )
        for name in ("metric_by_replica", "batches_by_replica")
    )
    rows = tf.range(tf.size(values))
    last_rows = rows[-replicas:]
    added = tf.unsorted_segment_sum(tf.ones_like(rows, tf.float64), rows % replicas, replicas)
    update = tf.group(
        latest.scatter_update(
            tf.IndexedSlices(tf.cast(values[-replicas:], tf.float64), last_rows % replicas)
        ),
        counts.assign_add(added),
    )
    mean = tf.reduce_sum(latest * counts) / tf.reduce_sum(counts)
    return tf.cast(mean, tf.float32), update
