"""A linear regression, as a model function and in NumPy."""

import collections
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import ipu

RATE = 0.1
START = np.float32([0.5, -1.0, 2.0])


def config(folder, length=1, replicas=1, shards=1, autosharding=False, legacy=False, **others):
    if legacy:
        options = ipu.utils.auto_select_ipus(ipu.utils.create_ipu_config(), replicas * shards)
    else:
        options = ipu.config.IPUConfig()
        options.auto_select_ipus = replicas * shards
    run = ipu.ipu_run_config.IPURunConfig(
        length, options, replicas, shards, autosharding=autosharding
    )
    return ipu.ipu_run_config.RunConfig(run, model_dir=folder, **others)


def batches(count, size=2, width=3):
    rng = np.random.default_rng(count)
    x, y = rng.normal(size=(count, size, width)), rng.normal(size=(count, size))
    return x.astype(np.float32), y.astype(np.float32)


def input_of(*arrays, repeat=False):
    def input_fn():
        dataset = tf.data.Dataset.from_tensor_slices(arrays if len(arrays) > 1 else arrays[0])
        return dataset.repeat() if repeat else dataset

    return input_fn


def regression(features, labels, mode, params):
    if params.get("dropout"):
        features = ipu.rand_ops.dropout(tf.nn.dropout(features, rate=0.3), rate=0.3)
    y = tf.linalg.matvec(features, tf.get_variable("w", initializer=START))
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions={"y": y, "twice": 2 * y})
    loss = tf.reduce_mean(tf.square(y - labels))
    if mode == tf.estimator.ModeKeys.EVAL:
        metrics = {"mae": tf.metrics.mean_absolute_error(labels, y)}
        return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
    optimizer = ipu.optimizers.CrossReplicaOptimizer(tf.train.GradientDescentOptimizer(RATE))
    if count := params.get("accumulate"):
        optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(
            optimizer, count, reduction_method="mean"
        )
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))


def descend(x, y, together=1, w=START):
    """Returns the weights, and each update's loss, after updates on so many batches at a time."""
    losses = []
    for start in range(0, len(x) - together + 1, together):
        inputs, targets = (np.concatenate(a[start : start + together]) for a in (x, y))
        errors = inputs @ w - targets
        losses.append(np.mean(errors**2))
        w = w - RATE * 2 * errors @ inputs / len(errors)
    return w, np.array(losses)


def summaries(folder, tag="loss"):
    """The values under a tag, by step."""
    return {
        event.step: value.simple_value
        for path in sorted(Path(folder).glob("*tfevents*"))
        for event in tf.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag == tag
    }


class Trace(tf.train.SessionRunHook):
    """Counts the host calls, and notes where each type of op has run."""

    def __init__(self):
        self.calls, self.devices = 0, collections.defaultdict(set)

    def before_run(self, run_context):
        options = tf.RunOptions(trace_level=tf.RunOptions.SOFTWARE_TRACE)
        return tf.train.SessionRunArgs(None, options=options)

    def after_run(self, run_context, run_values):
        self.calls += 1
        for device in run_values.run_metadata.step_stats.dev_stats:
            for node in device.node_stats:
                kind = node.timeline_label.partition(" = ")[2].partition("(")[0]
                self.devices[kind].add(device.device.rpartition("device:")[2])

    def devices_of(self, kind):
        return set().union(*(found for name, found in self.devices.items() if kind in name))
