"""Labels and table indices that are out of range."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from tests.ipu.running import compiled, configure, infeed_of, started

LOGITS = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)
LOSSES = {
    "one_hot": lambda y, table: tf.losses.softmax_cross_entropy(
        tf.one_hot(y, 3), table, label_smoothing=0.1
    ),
    "by_hand": lambda y, table: -tf.one_hot(y, 3) * tf.nn.log_softmax(table),
    "in_branch": lambda y, table: tf.cond(
        y[0] >= 0, lambda: -tf.one_hot(y, 3) * tf.nn.log_softmax(table), lambda: table
    ),
    "sparse": lambda y, table: tf.losses.sparse_softmax_cross_entropy(y, table),
    "ipu_lookup": lambda y, table: ipu.embedding_ops.embedding_lookup(table, y),
    "lookup": lambda y, table: tf.nn.embedding_lookup(table, y),
}


@pytest.mark.parametrize(
    ("kind", "replicas", "wrong", "bound"),
    [
        ("one_hot", 1, 3, "3 classes"),
        ("by_hand", 2, -2, "3 classes"),
        ("in_branch", 1, 7, "3 classes"),
        ("sparse", 2, 3, "3 classes"),
        ("ipu_lookup", 2, 2, "2 rows of .*table"),
        ("lookup", 2, -1, "2 rows of .*table"),
    ],
)
def test_the_run_stops_and_names_the_value(kind, replicas, wrong, bound):
    configure(replicas)
    infeed = infeed_of(np.int32([[0, 1], [1, wrong]]))

    def body(_, y):
        loss = tf.reduce_mean(LOSSES[kind](y, tf.get_variable("table", initializer=LOGITS)))
        optimizer = tf.train.GradientDescentOptimizer(0.1)
        return loss, ipu.optimizers.CrossReplicaOptimizer(optimizer).minimize(loss)

    train = compiled(lambda: ipu.loops.repeat(2 // replicas, body, [0.0], infeed))
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"the {bound}.*\[{wrong}\]"):
        started(infeed).run(train)


def test_padding_and_other_uses_of_one_hot_give_zeros():
    def program(y):
        return LOSSES["by_hand"](y, tf.constant(LOGITS)), tf.one_hot(y + 2, 3)

    losses, features = started().run(compiled(program, np.int32([2, -1])))
    expected = np.log(np.exp(LOGITS[0]).sum()) - LOGITS[0, 2]
    np.testing.assert_allclose(losses, [[0, 0, expected], [0, 0, 0]], rtol=1e-5)
    assert features.tolist() == [[0, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("last", [1, 3])
def test_a_pipeline_that_recomputes_checks_each_micro_batch(last):
    configure(2, recompute=True)
    infeed = infeed_of(np.int32([[0, 1], [1, last]]))

    def first(y):
        return LOSSES["ipu_lookup"](y, tf.get_variable("table", initializer=LOGITS))

    def optimize(loss):
        optimizer = tf.train.GradientDescentOptimizer(1.0)
        return ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    feeds = {"infeed_queue": infeed, "outfeed_queue": ipu.ipu_outfeed_queue.IPUOutfeedQueue()}
    train = compiled(
        lambda: ipu.pipelining_ops.pipeline(
            [first, tf.reduce_sum], 2, optimizer_function=optimize, **feeds
        )
    )
    with started(infeed) as session:
        if last == 3:
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"2 rows of .*\[3\]"):
                session.run(train)
        else:
            session.run(train)
        steps = [[1], [3]] if last == 1 else 0
        np.testing.assert_allclose(session.run(tf.trainable_variables()[0]), LOGITS - steps, 1e-6)
