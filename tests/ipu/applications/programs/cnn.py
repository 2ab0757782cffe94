"""Trains a tiny residual network in half precision, as Graphcore's applications do: replicas, an
optimizer made of raw ops, a loop or a pipeline, and then a frozen graph for validation.
"""

import argparse
import json
from contextlib import ExitStack

import numpy as np
import popdist
import pva
import tensorflow as tf
from tensorflow.compiler.plugin.poplar.ops import gen_poputil_ops
from tensorflow.contrib.compiler import xla
from tensorflow.python import ipu
from tensorflow.python.framework import graph_util
from tensorflow.python.ipu import horovod as hvd
from tensorflow.python.ipu import (
    ipu_infeed_queue,
    ipu_multi_worker_strategy,
    ipu_outfeed_queue,
    loops,
)
from tensorflow.python.ipu.ops import cross_replica_ops, image_ops, pipelining_ops
from tensorflow.python.ipu.scopes import ipu_scope
from tensorflow.python.training import moving_averages, optimizer, training_ops

CLASSES, BATCH, REPLICAS, LOSS_SCALE = 3, 8, 2, 8.0
SCHEDULES = {str(x).split(".")[-1]: x for x in pipelining_ops.PipelineSchedule}


def pictures(count):
    """The class is the brightest channel."""
    rng = np.random.RandomState(count)
    labels = rng.randint(CLASSES, size=count).astype(np.int32)
    images = rng.randint(0, 160, [count, 6, 6, 3]) + 90 * np.eye(3)[labels][:, None, None]
    return images.astype(np.uint8), labels


def convolution(x, filters, name):
    initializer = tf.contrib.layers.variance_scaling_initializer(dtype=x.dtype)
    kernel = tf.get_variable(name, [3, 3, x.shape[-1], filters], x.dtype, initializer)
    return tf.nn.conv2d(x, kernel, [1, 1, 1, 1], "SAME")


def batch_norm(x, training):
    def parameter(name, value, trainable):
        initializer = tf.constant_initializer(value)
        return tf.get_variable(name, x.shape[-1:], x.dtype, initializer, trainable=trainable)

    with tf.variable_scope("batch_norm"):
        gamma, beta = parameter("gamma", 1, True), parameter("beta", 0, True)
        moving = parameter("moving_mean", 0, False), parameter("moving_variance", 1, False)
        if not training:
            return tf.nn.fused_batch_norm(x, gamma, beta, *moving, is_training=False)[0]
        y, *statistics = tf.nn.fused_batch_norm(x, gamma, beta)
        for variable, value in zip(moving, statistics):
            update = moving_averages.assign_moving_average(variable, value, 0.9, False)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
        return y


def stem(image, training):
    x = image_ops.normalise_image(image, [0.4] * 3, [4.0] * 3, scale=1 / 255)
    return ipu.nn_ops.swish(batch_norm(convolution(x, 16 / 2, "stem"), training))


def head(x):
    y = ipu.normalization_ops.group_norm(
        convolution(x, 8, "block"), groups=2, channels_axis=-1, reduction_axes=[-3, -2]
    )
    pooled = tf.reduce_mean(tf.nn.relu(x + y), reduction_indices=[1, 2])
    return tf.layers.dense(pooled, CLASSES, name="logits")


def cross_entropy(logits, label):
    return tf.losses.sparse_softmax_cross_entropy(label, tf.cast(logits, tf.float32))


class Replicated(optimizer.Optimizer):
    """Gradient descent on the mean over replicas of the sum of some batches' gradients."""

    def __init__(self, rate, batches):
        super().__init__(False, "Replicated")
        self._rate, self._batches = rate, batches

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        pairs = []
        for grad, var in grads_and_vars:
            if self._batches > 1:
                grad = gen_poputil_ops.ipu_stateful_gradient_accumulate(grad, self._batches)
            total = cross_replica_ops.cross_replica_sum(grad)
            pairs.append((gen_poputil_ops.ipu_replication_normalise(total), var))
        return super().apply_gradients(pairs, global_step, name)

    def _resource_apply_dense(self, grad, var):
        rate = tf.cast(self._rate / LOSS_SCALE, var.dtype.base_dtype)
        return training_ops.resource_apply_gradient_descent(var.handle, rate, grad)


def network(options, infeed, outfeed, rate):
    def body(image, label):
        loss = cross_entropy(head(stem(image, True)), label)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return Replicated(rate, 2).minimize(loss * LOSS_SCALE), outfeed.enqueue([loss])

    if not options.pipeline_schedule:
        return loops.repeat(20, body, [], infeed)
    return pipelining_ops.pipeline(
        [lambda image, label: (stem(image, True), label), lambda x, y: cross_entropy(head(x), y)],
        gradient_accumulation_count=4,
        repeat_count=5,
        infeed_queue=infeed,
        outfeed_queue=outfeed,
        optimizer_function=lambda loss: pipelining_ops.OptimizerFunctionOutput(
            Replicated(rate, 1), loss * LOSS_SCALE
        ),
        pipeline_schedule=SCHEDULES[options.pipeline_schedule],
    )


def train(options):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = REPLICAS * (2 if options.pipeline_schedule else 1)
    config.configure_ipu_system()
    with tf.Graph().as_default(), ExitStack() as stack:
        tf.set_random_seed(2)
        session_config, strategy = tf.ConfigProto(), None
        if options.distributed:
            cluster = tf.distribute.cluster_resolver.SimpleClusterResolver(
                tf.train.ClusterSpec({}), task_type="worker", task_id=0
            )
            strategy = ipu_multi_worker_strategy.IPUMultiWorkerStrategy(cluster)
            session_config = strategy.update_config_proto(session_config)
            stack.enter_context(strategy.scope())
        data = tf.data.Dataset.from_tensor_slices(pictures(256)).shard(hvd.size(), hvd.rank())
        data = data.map(lambda image, label: {"image": image, "label": label})
        infeed = ipu_infeed_queue.IPUInfeedQueue(data.repeat().batch(BATCH, drop_remainder=True))
        outfeed, rate = ipu_outfeed_queue.IPUOutfeedQueue(), tf.placeholder(tf.float32, [])

        def compiled():
            with ipu_scope("/device:IPU:0"):
                return xla.compile(lambda x: network(options, infeed, outfeed, x), [rate])

        step = strategy.experimental_run_v2(compiled) if strategy else compiled()
        (dequeue,), saver, losses = outfeed.dequeue(), tf.train.Saver(), []
        with tf.Session(config=session_config) as session:
            session.run([tf.global_variables_initializer(), infeed.initializer])
            for _ in range(6):
                session.run(step, {rate: 0.03})
                losses.append(float(session.run(dequeue).mean()))
            return losses, saver.save(session, "./logs/ckpt")


def validate(checkpoint):
    images, labels = pictures(64)
    with tf.Graph().as_default() as graph, tf.Session() as session:
        image = tf.placeholder(tf.uint8, images.shape, "image")
        tf.argmax(head(stem(image, False)), 1, name="prediction")
        tf.train.Saver().restore(session, checkpoint)
        frozen = graph_util.convert_variables_to_constants(
            session, graph.as_graph_def(), ["prediction"]
        )
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(frozen, name="")
        return float(np.mean(session.run("prediction:0", {"image:0": images}) == labels))


parser = argparse.ArgumentParser()
parser.add_argument("--pipeline-schedule", choices=list(SCHEDULES))
parser.add_argument("--distributed", action="store_true", default=popdist.isPopdistEnvSet())
parser.add_argument("--profile", action="store_true")
options = parser.parse_args()
if options.profile:
    print(pva.openReport("profile.pop").compilation.target.numIPUs)
losses, checkpoint = train(options)
print(json.dumps({"first": losses[0], "last": losses[-1], "accuracy": validate(checkpoint)}))
