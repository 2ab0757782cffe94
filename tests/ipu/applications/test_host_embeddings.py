"""A table on the host, against gradient descent in NumPy."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.errors import UserError
from meshipu.ipu.ops.embedding_ops import (
    HostEmbedding,
    HostEmbeddingOptimizerSpec,
    HostEmbeddingSGDGAOptimizerSpec,
    create_host_embedding,
)
from tests.ipu.running import compiled, configure, infeed_of, started

RNG = np.random.default_rng(0)
START = RNG.normal(size=[7, 3]).astype(np.float32)
IDS = RNG.integers(0, 7, [12, 2, 4]).astype(np.int32)
TARGETS = RNG.normal(size=[12, 2, 4, 3]).astype(np.float32)
RATE = 0.05


def table_with(spec):
    return create_host_embedding(
        "table", [7, 3], tf.float32, optimizer_spec=spec, initializer=START
    )


def spec_for(factor):
    return (
        HostEmbeddingSGDGAOptimizerSpec(RATE, factor)
        if factor
        else HostEmbeddingOptimizerSpec(RATE)
    )


def descended(batches):
    """The table, if each update sums the gradients of so many batches."""
    table = START.astype(np.float64)
    for ids, targets in zip(IDS.reshape(-1, batches * 8), TARGETS.reshape(-1, batches * 8, 3)):
        np.subtract.at(table, ids, RATE * (table[ids] - targets))
    return table


def trained(table, program):
    infeed = infeed_of(IDS, TARGETS)
    train, session = compiled(lambda: program(infeed)), started(infeed)
    with table.register(session):
        session.run(train)
    return session.run(table.get_embedding_tensor())


def in_loop(table, count):
    def body(ids, targets):
        halves = tf.stack([table.lookup(ids[0]), table.lookup(ids[1])])
        return tf.train.AdamOptimizer(7.0).minimize(tf.nn.l2_loss(halves - targets))

    return lambda infeed: ipu.loops.repeat(count, body, [], infeed)


def in_pipeline(table, count, schedule="Grouped"):
    ops, optimizer = ipu.pipelining_ops, tf.train.GradientDescentOptimizer(7.0)
    return lambda infeed: ops.pipeline(
        [lambda ids, y: (table.lookup(ids), y), lambda x, y: tf.nn.l2_loss(x - y)],
        gradient_accumulation_count=3,
        repeat_count=count // 3,
        infeed_queue=infeed,
        optimizer_function=lambda loss: ops.OptimizerFunctionOutput(optimizer, loss),
        outfeed_mask=[True],
        pipeline_schedule=ops.PipelineSchedule[schedule],
    )


@pytest.mark.parametrize(
    ("replicas", "factor"),
    [
        pytest.param(1, None, marks=pytest.mark.full),
        (2, None),
        pytest.param(1, 4, marks=pytest.mark.full),
        (2, 3),
    ],
)
def test_all_replicas_train_the_one_table(replicas, factor):
    configure(replicas)
    table = table_with(spec_for(factor))
    result = trained(table, in_loop(table, 12 // replicas))
    np.testing.assert_allclose(result, descended(replicas * (factor or 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "replicas", "factor"),
    [
        ("Grouped", 1, None),
        pytest.param("Interleaved", 2, 3, marks=pytest.mark.full),
        pytest.param("Sequential", 1, None, marks=pytest.mark.full),
    ],
)
def test_a_pipeline_updates_it_once_in_a_round(schedule, replicas, factor):
    configure(2 * replicas, recompute=schedule == "Interleaved")
    table = table_with(spec_for(factor))
    result = trained(table, in_pipeline(table, 12 // replicas, schedule))
    np.testing.assert_allclose(result, descended(3 * replicas), atol=1e-5)


@pytest.mark.parametrize(
    ("program", "message"),
    [(in_loop, "loop with 12 iterations"), (in_pipeline, "pipeline's count")],
)
def test_a_factor_that_would_lose_gradients_stops_the_run(program, message):
    configure(2 if program is in_pipeline else 1)
    table = table_with(spec_for(5))
    with pytest.raises(tf.errors.FailedPreconditionError, match=message):
        trained(table, program(table, 12))


def test_without_an_optimizer_it_is_only_read_and_indices_are_clipped():
    table, ids = table_with(None), tf.placeholder(tf.int32, [3])

    def program(ids):
        scale = tf.get_variable("scale", initializer=1.0)
        rows = table.lookup(ids)
        return rows, tf.train.GradientDescentOptimizer(1.0).minimize(scale * tf.reduce_sum(rows))

    (rows,), (strict,) = compiled(program, ids), compiled(lambda x: table.lookup(x, False), ids)
    session = started()
    np.testing.assert_array_equal(session.run(rows, {ids: [-2, 4, 9]}), START[[0, 4, 6]])
    np.testing.assert_array_equal(session.run(table.get_embedding_tensor()), START)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"9 is not in \[0, 7\)"):
        session.run(strict, {ids: [0, 4, 9]})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: create_host_embedding("t", [3], tf.float32), "rows, features"),
        (lambda: create_host_embedding("t", [3, 7], tf.float32, initializer=START), "shape is"),
        (lambda: create_host_embedding("t", [3, 2], tf.float32, "ROWS"), "partition strategy"),
        (lambda: table_with(tf.train.AdamOptimizer()), "must be a HostEmbeddingOptimizerSpec"),
        (lambda: HostEmbedding("t", tf.constant(START)), "resource variable"),
        (lambda: HostEmbeddingOptimizerSpec(0.1, "Adam"), "no optimizer 'Adam'"),
        (lambda: spec_for(-1), "accumulation_factor must be a positive"),
        (lambda: table_with(None).lookup([0.5]), "must be integers"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(UserError, match=message):
        mistake()
