"""Pretrains a tiny BERT in half precision, as Graphcore's applications do: a replicated pipeline
with a tied embedding, an optimizer of its own, and a checkpoint that a second graph starts from.
"""

import argparse
import collections
import functools
import json
from contextlib import ExitStack

import numpy as np
import popdist
import popdist.tensorflow
import tensorflow as tf
from tensorflow import pywrap_tensorflow
from tensorflow.python import ipu
from tensorflow.python.distribute import distribution_strategy_context as distribute_ctx
from tensorflow.python.framework import ops
from tensorflow.python.ipu import horovod as hvd
from tensorflow.python.ipu import ipu_infeed_queue, ipu_outfeed_queue, scopes
from tensorflow.python.ipu.horovod import popdist_strategy
from tensorflow.python.ipu.ops import pipelining_ops
from tensorflow.python.ops import math_ops

VOCABULARY, LENGTH, HIDDEN, HEADS, BATCH, MASKED = 12, 6, 16, 2, 8, 2
DTYPE, LOSS_SCALE, ACCUMULATION, REPLICAS = tf.float16, 16.0, 4, 2


def weight(name, shape):
    return tf.get_variable(name, shape, DTYPE, tf.truncated_normal_initializer(stddev=0.2))


def dense(x, units, name):
    with tf.variable_scope(name):
        kernel = weight("kernel", [x.shape[-1].value, units])
        bias = tf.get_variable("bias", [units], DTYPE, tf.zeros_initializer())
        return tf.nn.bias_add(tf.matmul(x, kernel), bias)


def layer_norm(x, name):
    return ipu.normalization_ops.group_norm(
        x, groups=1, epsilon=0.001, channels_axis=-1, reduction_axes=[-1], scope=name
    )


def embeddings(learning_rate, input_ids, positions, labels):
    with tf.variable_scope("bert/embeddings"):
        table = weight("words", [VOCABULARY, HIDDEN])
        words = ipu.embedding_ops.embedding_lookup(table, input_ids, serialization_factor=2)
        x = tf.reshape(words + weight("positions", [LENGTH, HIDDEN]), [-1, HIDDEN])
        return learning_rate, layer_norm(x, "LayerNorm"), positions, labels


def encoder(number, learning_rate, x, positions, labels):
    def heads(y):
        return tf.transpose(tf.reshape(y, [BATCH, LENGTH, HEADS, -1]), [0, 2, 1, 3])

    @ipu.outlined_function
    def feed_forward(y):
        return dense(ipu.nn_ops.gelu(dense(y, 2 * HIDDEN, "intermediate")), HIDDEN, "output")

    with tf.variable_scope(f"bert/encoder/layer_{number}"):
        query, key, value = map(heads, tf.split(dense(x, 3 * HIDDEN, "qkv"), 3, axis=1))
        scores = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / np.sqrt(HIDDEN / HEADS))
        scores = ipu.rand_ops.dropout(scores, rate=0.05, ref=False)
        context = tf.reshape(tf.transpose(tf.matmul(scores, value), [0, 2, 1, 3]), [-1, HIDDEN])
        x = layer_norm(x + dense(context, HIDDEN, "projection"), "attention_norm")
        x = pipelining_ops.recomputation_checkpoint(x)
        return learning_rate, layer_norm(x + feed_forward(x), "output_norm"), positions, labels


def masked_words(learning_rate, x, positions, labels):
    offsets = tf.reshape(tf.range(BATCH) * LENGTH, [-1, 1])
    chosen = ipu.embedding_ops.embedding_lookup(x, tf.reshape(positions + offsets, [-1]))
    with tf.variable_scope("bert/embeddings", reuse=True):
        table = tf.get_variable("words", dtype=DTYPE)
    logits = ipu.math_ops.serialized_matmul(chosen, table, 2, "b_rows", transpose_b=True)
    log_probs = tf.nn.log_softmax(tf.cast(logits, tf.float32))
    targets = tf.one_hot(tf.reshape(labels, [-1]), VOCABULARY)
    return learning_rate, -tf.reduce_mean(tf.reduce_sum(log_probs * targets, -1))


class AdamWeightDecay(tf.train.Optimizer):
    def __init__(self, learning_rate):
        super().__init__(False, "AdamWeightDecay")
        self.learning_rate = learning_rate

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        assignments = []
        for grad, param in grads_and_vars:
            with ops.init_scope(), ops.colocate_with(param):
                m, v = (
                    tf.get_variable(
                        f"{param.op.name}/{slot}",
                        param.shape,
                        tf.float32,
                        tf.zeros_initializer(),
                        trainable=False,
                    )
                    for slot in ("adam_m", "adam_v")
                )
            grad = math_ops.cast(grad, tf.float32) / LOSS_SCALE
            if distribute_ctx.has_strategy():
                grad = distribute_ctx.get_replica_context().all_reduce("MEAN", grad)
            else:
                grad = ipu.cross_replica_ops.cross_replica_sum(grad) / REPLICAS
            next_m, next_v = 0.9 * m + 0.1 * grad, 0.99 * v + 0.01 * tf.square(grad)
            update = next_m / (tf.sqrt(next_v) + 1e-6) + 0.01 * tf.cast(param, tf.float32)
            step = tf.cast(self.learning_rate * update, param.dtype.base_dtype)
            assignments += [param.assign(param - step), m.assign(next_m), v.assign(next_v)]
        return tf.group(*assignments, name=name)


def sentences():
    """Each repeats one word, so a masked position can be told from the others."""
    rng = np.random.RandomState(0)
    words = rng.randint(1, VOCABULARY, [512, 1]).astype(np.int32)
    positions = np.argsort(rng.rand(512, LENGTH))[:, :MASKED].astype(np.int32)
    ids = np.tile(words, [1, LENGTH])
    np.put_along_axis(ids, positions, 0, 1)
    features = {"input_ids": ids, "positions": positions, "labels": np.tile(words, [1, MASKED])}
    data = tf.data.Dataset.from_tensor_slices(features)
    data = data.shard(popdist.getNumInstances(), popdist.getInstanceIndex()).repeat()
    return data.apply(tf.contrib.data.map_and_batch(lambda x: x, BATCH, drop_remainder=True))


Built = collections.namedtuple("Built", "session train losses learning_rate saver")


def build(options):
    with tf.Graph().as_default() as graph, ExitStack() as stack:
        tf.set_random_seed(1)
        strategy = None
        if options.distributed:
            hvd.init()
            strategy = popdist_strategy.PopDistStrategy()
            stack.enter_context(strategy.scope())
        learning_rate = tf.placeholder(tf.float32, [])
        infeed = ipu_infeed_queue.IPUInfeedQueue(sentences())
        outfeed = ipu_outfeed_queue.IPUOutfeedQueue()

        def network(rate):
            return pipelining_ops.pipeline(
                [embeddings, *(functools.partial(encoder, k) for k in range(2)), masked_words],
                gradient_accumulation_count=ACCUMULATION,
                repeat_count=5,
                inputs=[rate],
                infeed_queue=infeed,
                outfeed_queue=outfeed,
                device_mapping=[0, 0, 1, 0],
                optimizer_function=lambda rate, loss: pipelining_ops.OptimizerFunctionOutput(
                    AdamWeightDecay(rate), loss * LOSS_SCALE
                ),
                forward_propagation_stages_poplar_options=[
                    pipelining_ops.PipelineStageOptions(matmul_options={"partialsType": "half"})
                ]
                * 4,
                offload_weight_update_variables=False,
            )

        def compiled():
            with scopes.ipu_scope("/device:IPU:0"):
                return ipu.ipu_compiler.compile(network, [learning_rate])

        train = strategy.experimental_run_v2(compiled) if strategy else compiled()
        losses = outfeed.dequeue()[1]
        if options.checkpoint:
            reader = pywrap_tensorflow.NewCheckpointReader(options.checkpoint)
            stored = reader.get_variable_to_shape_map()
            shared = {v.op.name: v for v in tf.trainable_variables() if v.op.name in stored}
            tf.train.init_from_checkpoint(options.checkpoint, shared)
        ipu.utils.move_variable_initialization_to_cpu()
        start = [tf.global_variables_initializer(), infeed.initializer]
        saver = tf.train.Saver()
        graph.finalize()
    config = ipu.config.IPUConfig()
    config.allow_recompute = True
    config.floating_point_behaviour.esr = ipu.config.StochasticRoundingBehaviour.ON
    if popdist.isPopdistEnvSet():
        popdist.tensorflow.set_ipu_config(config, ipus_per_replica=2)
    else:
        config.auto_select_ipus = 2 * REPLICAS
    config.configure_ipu_system()
    session = tf.Session(graph=graph)
    session.run(start)
    return Built(session, train, losses, learning_rate, saver)


def run(built, rate):
    built.session.run(built.train, {built.learning_rate: rate})
    return float(built.session.run(built.losses).mean())


parser = argparse.ArgumentParser()
parser.add_argument("--distributed", action="store_true")
parser.set_defaults(checkpoint=None)
options = parser.parse_args()
first = build(options)
losses = [run(first, 0.005) for _ in range(12)]
options.checkpoint = first.saver.save(first.session, "./checkpoints/ckpt")
print(json.dumps({"first": losses[0], "last": losses[-1], "restored": run(build(options), 0.0)}))
