"""The ways in which IPU programs are usually written, each against plain TensorFlow."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu.autoshard import automatic_sharding
from meshipu.ipu.optimizers import (
    CrossReplicaOptimizer,
    GradientAccumulationOptimizer,
    GradientAccumulationOptimizerV2,
    ShardedOptimizer,
)
from meshipu.ipu.scopes import ipu_scope, ipu_shard
from tests.ipu.running import compiled, infeed_of, traced
from tests.ipu.training import (
    assert_same_state,
    initialize,
    ipu_session,
    joined,
    normal,
    state,
    train_in_loop,
    train_plainly,
)

layers = tf.keras.layers
IMAGES = normal(4, 2, 6, 5, 3), np.eye(4, dtype=np.float32)[np.arange(8).reshape(4, 2) % 3]
SEQUENCES = normal(4, 5, 2, 3), np.abs(normal(4, 5, 2, 4))


def sgd(rate=0.05):
    return tf.train.GradientDescentOptimizer(rate)


def sharded_sgd(rate=0.05):
    return ShardedOptimizer(sgd(rate))


def convolutions(x, scope=contextlib.nullcontext):
    for n in range(2):
        with scope(n):
            x = layers.Conv2D(4, 3, padding="same", name=f"conv{n}")(x)
    return tf.reduce_max(x, [1, 2])


def lstm(x):
    return ipu.rnn_ops.PopnnLSTM(4)(x, training=True)[0]


def keras_lstm(x):
    """The same layer, made of stock parts."""
    kernel = tf.get_variable("popnn_lstm/kernel", [7, 16])
    biases = tf.get_variable("popnn_lstm/biases", [4, 4])
    cell = layers.LSTMCell(4, recurrent_activation="sigmoid")
    cell.kernel, cell.recurrent_kernel, cell.bias = kernel[:3], kernel[3:], tf.reshape(biases, [-1])
    states, outputs = [tf.zeros([2, 4])] * 2, []
    for row in tf.unstack(x):
        output, states = cell.call(row, states)
        outputs.append(output)
    return tf.stack(outputs)


def classify(logits, y, optimizer):
    losses = tf.nn.softmax_cross_entropy_with_logits_v2(labels=tf.stop_gradient(y), logits=logits)
    return [tf.reduce_mean(losses), optimizer.minimize(losses)]


def assert_all_tagged():
    on_ipu = [op for op in tf.get_default_graph().get_operations() if op.device == "/device:IPU:0"]
    assert {ipu.sharding.get_sharding(op)[0] for op in on_ipu} == {0, 1}
    assert all(op.get_attr("_XlaSharding") for op in on_ipu)


@pytest.mark.parametrize("how", ["by hand", "after compile", "after compile, scope inside"])
def test_a_sharded_step(how):
    def step(x, y):
        if how == "by hand":
            with tf.device("/device:IPU:0"):
                return classify(convolutions(x, ipu_shard), y, sharded_sgd())
        with ipu_scope("/device:IPU:0"):
            return classify(convolutions(x), y, sharded_sgd())

    with ipu_session(2) as session:
        inputs = [tf.placeholder_with_default(array[0], array.shape[1:]) for array in IMAGES]
        build = compiled if how == "after compile" else lambda f, *x: ipu.ipu_compiler.compile(f, x)
        (loss,) = build(step, *inputs)
        if how != "by hand":
            automatic_sharding(2, inputs[0], loss)
            assert_all_tagged()
        weights = [ipu.sharding.get_sharding(variable.op) for variable in tf.trainable_variables()]
        initialize(session)
        losses = [session.run(loss, dict(zip(inputs, row))) for row in zip(*IMAGES)]
        actual = state(session)
        trace = traced(session, loss)
    results, expected = train_plainly(lambda x, y: classify(convolutions(x), y, sgd()), IMAGES)
    np.testing.assert_allclose(losses, [loss for loss, _ in results], rtol=1e-4)
    assert_same_state(actual, expected)
    assert (weights[0], weights[2]) == ([0], [1])
    # The graph optimizer may fuse a filter's gradient with its bias's, under a longer name.
    for kind in "Conv2DBackpropFilter", "ResourceApplyGradientDescent":
        assert len({device for device, _, op, _, _ in trace if kind in op}) == 2, kind


@pytest.mark.parametrize(
    ("network", "plain", "batches"),
    [(convolutions, convolutions, IMAGES), (lstm, keras_lstm, SEQUENCES)],
)
def test_automatic_sharding_inside_a_loop_that_carries_the_rate(network, plain, batches):
    def body(rate, _, x, y):
        loss, update = classify(network(x), y, sharded_sgd(rate))
        automatic_sharding(2, x, loss)
        assert_all_tagged()
        return [rate, loss, update]

    (_, loss), actual = train_in_loop(2, body, batches, [0.05, 0.0], iterations=4)
    results, expected = train_plainly(lambda x, y: classify(plain(x), y, sgd()), batches)
    assert loss == pytest.approx(results[-1][0], rel=1e-4)
    assert_same_state(actual, expected)


def test_a_marked_model_is_sharded_without_compile(graph):
    with ipu_scope("/device:IPU:0"):
        with ipu.autoshard.ipu_autoshard(), tf.name_scope("gradients"):
            x, y = (tf.placeholder(tf.float32, array.shape[1:]) for array in IMAGES)
            loss = tf.losses.softmax_cross_entropy(y, convolutions(x), reduction="weighted_sum")
        update = sharded_sgd().minimize(loss)
        automatic_sharding(2, x, loss)
    marked = graph.get_collection(ipu.sharding._IPU_AUTOSHARD)
    assert [ipu.sharding.get_sharding(op) for op in marked if op.type == "Conv2D"] == [[0], [1]]
    with ipu_session(2) as session:
        initialize(session)
        for row in zip(*IMAGES):
            session.run(update, dict(zip([x, y], row)))
        actual = {name.removeprefix("gradients/"): value for name, value in state(session).items()}
    _, expected = train_plainly(lambda x, y: classify(convolutions(x), y, sgd()), IMAGES)
    assert_same_state(actual, expected)


def test_automatic_sharding_sees_through_a_loop():
    def program(x, y):
        def body(x, _):
            return [x, *classify(convolutions(x), y, sharded_sgd())]

        return ipu.loops.repeat(2, body, [x, 0.0])[1]

    with ipu_session(2):
        x, y = (tf.placeholder(tf.float32, array.shape[1:]) for array in IMAGES)
        automatic_sharding(2, x, compiled(program, x, y)[0])
        kernels = tf.trainable_variables()[::2]
        assert [ipu.sharding.get_sharding(kernel.op) for kernel in kernels] == [[0], [1]]


def test_shards_replicas_and_accumulation_together():
    def body(x, y):
        optimizer = GradientAccumulationOptimizerV2(CrossReplicaOptimizer(sharded_sgd(0.1)), 2)
        return classify(convolutions(x, ipu_shard), y, optimizer)[1]

    _, actual = train_in_loop(4, body, IMAGES, iterations=2)
    # The mean over two replicas halves the sum, so half the rate matches it.
    _, expected = train_plainly(lambda x, y: classify(convolutions(x), y, sgd()), joined(IMAGES, 4))
    assert_same_state(actual, expected)


def test_gradients_are_scaled_decayed_and_clipped_on_each_replica():
    def gradients(x, y):
        hidden = tf.layers.dense(x, 4, name="l2tag")
        hidden = tf.layers.batch_normalization(hidden, training=True, momentum=0.5, name="norm")
        loss = 64 * tf.losses.absolute_difference(y, tf.layers.dense(hidden, 1, name="out") * 9)
        weights = tf.trainable_variables()
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)[:2]):
            scaled = tf.gradients(loss, weights)
        decay = [0.3 * w if w.op.name == "l2tag/kernel" else 0 for w in weights]
        return [tf.clip_by_value(g / 64 + d, -1, 1) for g, d in zip(scaled, decay)]

    def body(x, y):
        pairs = zip(gradients(x, y), tf.trainable_variables())
        return CrossReplicaOptimizer(sgd()).apply_gradients(pairs)

    def both(x, y):  # Only replica 0's moving statistics are updated, as the host sees them.
        with tf.variable_scope("", reuse=tf.AUTO_REUSE):
            halves = [gradients(*half) for half in zip(tf.split(x, 2), tf.split(y, 2))]
        with tf.control_dependencies(tf.nest.flatten(halves)):
            means = [(a + b) / 2 for a, b in zip(*halves)]
        return sgd().apply_gradients(zip(means, tf.trainable_variables()))

    batches = normal(6, 5, 3), normal(6, 5, 1)
    _, actual = train_in_loop(2, body, batches)
    assert_same_state(actual, train_plainly(both, joined(batches, 2))[1])
    assert actual["norm/moving_mean"].all()


def test_a_keras_model_whose_update_hangs_on_the_outfeed():
    def step(x, y, wrap=lambda optimizer: optimizer):
        with tf.variable_scope("main"):
            parts = [layers.Conv3D(2, 2), layers.LeakyReLU(), layers.MaxPool3D(), layers.Flatten()]
            model = tf.keras.Sequential([*parts, layers.Dense(4)])
            loss = tf.losses.mean_squared_error(y, model(x, training=True))
        return loss, wrap(sgd()).minimize(loss)

    batches = normal(4, 2, 3, 5, 3, 1), normal(4, 2, 4)
    with ipu_session(2) as session:
        infeed = infeed_of(*batches)
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

        def body(_, x, y):
            loss, update = step(x, y, CrossReplicaOptimizer)
            with tf.control_dependencies([update]):
                return loss, outfeed.enqueue(loss)

        program = compiled(lambda: ipu.loops.repeat(2, body, [0.0], infeed))
        session.run(infeed.initializer)
        initialize(session)
        session.run(program)
        losses, actual = session.run(outfeed.dequeue()), state(session)
    results, expected = train_plainly(step, joined(batches, 2))
    np.testing.assert_allclose(losses.mean(axis=1), [loss for loss, _ in results], rtol=1e-4)
    assert_same_state(actual, expected)


def test_a_policy_gradient_accumulates_under_replication_and_totals_its_loss():
    def losses(observations, rewards, lookup, recurrent):
        x = lookup(tf.get_variable("embedding", [5, 3]), observations)
        x = recurrent.LSTM(4, recurrent_activation="sigmoid", return_sequences=True)(x)
        x = recurrent.GRU(3, recurrent_activation="sigmoid", reset_after=True)(x)
        return tf.nn.log_softmax(x)[:, 0] * rewards

    def body(total, *elements):
        with ipu_scope("/device:IPU:0"):
            loss = tf.reduce_sum(
                losses(*elements, ipu.embedding_ops.embedding_lookup, ipu.keras.layers)
            )
            optimizer = CrossReplicaOptimizer(GradientAccumulationOptimizer(sgd(), 2))
            with tf.control_dependencies([optimizer.minimize(loss)]):
                return total + loss

    def step(*elements):
        each = losses(*elements, tf.gather, layers)
        return each, sgd().minimize(each / 2)

    batches = np.random.default_rng(0).integers(5, size=[8, 3, 4], dtype=np.int32), normal(8, 3)
    (total,), actual = train_in_loop(2, body, batches, [0.0])
    results, expected = train_plainly(step, joined(batches, 4))
    first_replica = np.reshape([each for each, _ in results], [4, 2, 3])[:, 0]
    assert total == pytest.approx(first_replica.sum(), rel=1e-4)
    assert_same_state(actual, expected)
