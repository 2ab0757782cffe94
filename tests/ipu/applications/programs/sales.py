"""Forecasts sales from categories and numbers, as Graphcore's applications do: embeddings, batch
norm, a rate that falls on a plateau, and summaries of the input's latency.
"""

import json

import numpy as np
import tensorflow as tf
from tensorflow.python.ipu import ipu_compiler, ipu_infeed_queue, loops, rand_ops, utils
from tensorflow.python.ipu.cross_replica_optimizer import CrossReplicaOptimizer
from tensorflow.python.ipu.ops.embedding_ops import embedding_lookup
from tensorflow.python.ipu.scopes import ipu_scope

STORES, BATCH, STEPS, REPLICAS = 9, 16, 25, 2


def records():
    rng = np.random.RandomState(0)
    store, numbers = rng.randint(STORES, size=400), rng.rand(400, 3).astype(np.float)
    sales = 1 + store / STORES + numbers[:, 0]
    columns = store.astype(np.int32), numbers.astype(np.float32), sales.astype(np.float32)
    data = tf.data.Dataset.from_tensor_slices(columns).repeat().batch(BATCH, drop_remainder=True)
    data = data.apply(tf.data.experimental.latency_stats("latency"))
    aggregator, options = tf.data.experimental.StatsAggregator(), tf.data.Options()
    options.experimental_stats.aggregator = aggregator
    tf.add_to_collection(tf.GraphKeys.SUMMARIES, aggregator.get_summary())
    return data.with_options(options).prefetch(4)


def forecast(store, numbers):
    xavier = tf.contrib.layers.xavier_initializer()
    table = tf.get_variable("stores", [STORES, (STORES + 1) / 2], initializer=xavier)
    numbers = tf.layers.batch_normalization(numbers, training=True)
    x = tf.concat([embedding_lookup(table, store), numbers], 1)
    decay = tf.contrib.layers.l2_regularizer(1e-5)
    x = tf.layers.dense(x, 32, tf.nn.relu, kernel_initializer=xavier, kernel_regularizer=decay)
    x = tf.layers.dense(rand_ops.dropout(x, rate=0.01), 1, kernel_initializer=xavier)
    return 4 * tf.sigmoid(tf.squeeze(x, 1))


def step(rate, total, store, numbers, sales):
    with tf.variable_scope("model", use_resource=True):
        error = tf.sqrt(tf.reduce_mean(tf.square(forecast(store, numbers) / sales - 1)))
    optimizer = CrossReplicaOptimizer(tf.train.AdamOptimizer(rate))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        return total + error, optimizer.minimize(error + tf.losses.get_regularization_loss())


tf.set_random_seed(3)
rate = tf.placeholder(tf.float32, [])
infeed = ipu_infeed_queue.IPUInfeedQueue(records(), "training", replication_factor=REPLICAS)
with ipu_scope("/device:IPU:0"):
    (total,) = ipu_compiler.compile(
        lambda: loops.repeat(STEPS, lambda *values: step(rate, *values), [0.0], infeed)
    )
tf.summary.scalar("rmspe", total / STEPS)
summaries = tf.summary.merge_all()
utils.move_variable_initialization_to_cpu()
utils.configure_ipu_system(utils.auto_select_ipus(utils.create_ipu_config(), REPLICAS))

best, learning_rate, errors = np.Inf, 0.01, []
with tf.Session() as session, tf.summary.FileWriter("logs", session.graph) as writer:
    session.run([tf.global_variables_initializer(), infeed.initializer])
    for epoch in range(8):
        error, summary = session.run([total, summaries], {rate: learning_rate})
        writer.add_summary(summary, epoch)
        learning_rate *= 1 if error < best else 0.5
        best = min(best, error)
        errors.append(float(error) / STEPS)
batches = {x.tag: x.histo.num for x in tf.Summary.FromString(summary).value}["latency"]
print(json.dumps({"first": errors[0], "last": errors[-1], "batches": batches}))
