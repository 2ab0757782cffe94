"""What crosses between a program and the graph around it, on purpose or by accident."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import UserError, ipu
from meshipu.compat.internals import control_flow
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedQueue
from meshipu.ipu.pipelining_ops import OptimizerFunctionOutput, pipeline
from tests.ipu.running import compiled, configure, infeed_of, started


def count():
    with tf.variable_scope("", reuse=tf.AUTO_REUSE):
        return tf.get_variable("count", dtype=tf.int32, initializer=0, use_resource=True)


def test_training_sees_the_new_weights_of_an_rnn_that_another_program_made():
    sequences = np.random.default_rng(0).normal(size=[2, 3, 2]).astype(np.float32)

    def loss():
        with tf.variable_scope("net", reuse=tf.AUTO_REUSE, initializer=tf.ones_initializer()):
            cell = tf.nn.rnn_cell.BasicRNNCell(1)
            return tf.reduce_sum(
                tf.nn.dynamic_rnn(cell, tf.constant(sequences), dtype="float32")[1]
            )

    def step():
        return tf.train.GradientDescentOptimizer(0.3).minimize(loss())

    with tf.Graph().as_default():
        plain = step()
        with started() as session:
            for _ in range(3):
                session.run(plain)
            expected = session.run(tf.trainable_variables()[0])
    compiled(loss)
    train = compiled(lambda: ipu.loops.repeat(3, step))
    with started() as session:
        session.run(train)
        np.testing.assert_allclose(session.run(tf.trainable_variables()[0]), expected, rtol=1e-5)


def test_a_stage_does_not_run_the_initializer_of_a_tensor_initial_value():
    def program():
        return pipeline(
            [lambda: tf.Variable(tf.ones([]) * 5) * 1, lambda x: x],
            gradient_accumulation_count=2,
            repeat_count=3,
            optimizer_function=lambda loss: OptimizerFunctionOutput(
                tf.train.GradientDescentOptimizer(0.5), loss
            ),
            outfeed_mask=[True],
        )

    configure(2)
    train = compiled(program)
    with started() as session:
        session.run(train)
        assert session.run(tf.trainable_variables()) == [2]


def test_an_initial_value_sheds_the_control_dependencies_of_its_program():
    def program():
        with tf.control_dependencies([count().assign_add(1)]):
            return tf.Variable(tf.fill([2], 3)) + 0

    result = compiled(program)
    with started() as session:
        assert session.run(result)[0].tolist() == [3, 3]
        assert session.run(count()) == 1


def test_a_stage_may_lay_out_a_keras_model_that_has_updates():
    norm = tf.keras.layers.BatchNormalization(momentum=0.5, input_shape=[1])
    infeed = infeed_of(np.full([2, 3, 1], 8, np.float32))
    stages = [lambda x: tf.keras.Sequential([norm])(x, training=True), lambda x: None]
    configure(2)
    program = compiled(lambda: pipeline(stages, 2, infeed_queue=infeed))
    with started(infeed) as session:
        session.run(program)
        assert session.run(norm.moving_mean) == [6]


def test_summaries_from_inside_are_left_out(caplog):
    tf.summary.scalar("outside", 1)
    program = compiled(lambda: tf.summary.scalar("inside", count().assign_add(1)).op)
    merged = tf.summary.merge_all()
    with started() as session:
        _, summary = session.run([program, merged])
        assert session.run(count()) == 1
    assert [value.tag for value in tf.Summary.FromString(summary).value] == ["outside"]
    assert "cannot leave the program: inside." in caplog.text


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda: ipu.loops.repeat(2, f)])
def test_the_host_cannot_run_a_programs_effects_through_a_tensor_that_leaks(wrap):
    leaked = []

    def step():
        leaked.append(count().assign_add(1) + 0)
        return leaked[0].op

    compiled(wrap(step))
    used = leaked[0] * 2
    with started() as session:
        with pytest.raises(tf.errors.InvalidArgumentError, match="is used outside it"):
            session.run(used)
        assert session.run(count()) == 0


def test_a_tensor_from_inside_cannot_be_fed():
    rates = []

    def program():
        rates.append(tf.placeholder_with_default(tf.constant(1.0) / 2, []))
        return rates[0]

    result = compiled(program)
    with started() as session, pytest.raises(ValueError, match="may not be fed"):
        session.run(result, {rates[0]: 3})


@pytest.mark.parametrize("key", [tf.GraphKeys.UPDATE_OPS, tf.GraphKeys.REGULARIZATION_LOSSES])
def test_a_collection_does_not_carry_one_programs_ops_into_another(key):
    def program():
        with tf.variable_scope("net", reuse=tf.AUTO_REUSE):
            x = tf.layers.dense(tf.ones([2, 1]), 1, kernel_regularizer=tf.nn.l2_loss)
            tf.layers.batch_normalization(x, training=True)
        return tf.group(tf.get_collection(key))

    compiled(program)
    with pytest.raises(UserError, match="inside one compiled function and used in another"):
        compiled(program)


def counting_by_replica():
    """A program in which replica r adds r + 1, and the counts that it has shown."""
    outfeed = IPUOutfeedQueue()
    program = compiled(
        lambda: outfeed.enqueue(count().assign_add(ipu.replication_ops.replication_index() + 1))
    )
    return program, outfeed.dequeue()


@pytest.mark.parametrize("functional", [False, True])
def test_a_host_read_inside_control_flow_leaves_the_replicas_alone(functional):
    configure(2)
    program, counts = counting_by_replica()
    variable = count()
    with control_flow.functional(functional):
        reads = [
            tf.cond(tf.placeholder_with_default(True, []), lambda: variable + 1, lambda: 0),
            tf.while_loop(lambda i: i < 3, lambda i: i + variable, [0]),
            tf.function(lambda: variable + 1)(),
        ]
    with started() as session:
        for fetches in program, reads, program:
            session.run(fetches)
        assert session.run(counts).tolist() == [[1, 2], [2, 4]]


def test_an_initializer_that_ran_before_configuring_still_reaches_the_replicas():
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        variable = count()
    with started() as session:
        configure(2)
        program, counts = counting_by_replica()
        for fetches in program, variable.initializer, program:
            session.run(fetches)
        assert session.run(counts).tolist() == [[1, 2], [1, 2]]


def test_writes_that_cannot_reach_the_replicas_are_refused():
    count()
    with started() as session:
        configure(2)
        with pytest.raises(UserError, match="assign count would reach only replica 0"):
            session.run(counting_by_replica()[0])


def test_several_readers_share_an_outfeeds_entries():
    outfeed = IPUOutfeedQueue()
    program = compiled(lambda: ipu.loops.repeat(5, lambda i: (i + 1, outfeed.enqueue(i)), 0))
    readers = [outfeed.dequeue() for _ in range(8)]
    options = tf.RunOptions(timeout_in_ms=20_000)
    # Without the graph optimizer, the readers tend to count the entries before any takes them.
    config = tf.ConfigProto(inter_op_parallelism_threads=8, use_per_session_threads=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(config=config) as session:
        for _ in range(200):
            session.run(program)
            assert np.concatenate(session.run(readers, options=options)).tolist() == [*range(5)]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_program_starts_once_its_inputs_are_there(replicas):
    """So it sees what the program that made them has written."""
    configure(replicas)
    [last] = compiled(lambda: ipu.loops.repeat(200, lambda _: count().assign_add(1) + 0, 0))
    both = compiled(lambda x: (x + 0, count() + 0), last)
    with started() as session:
        assert session.run(both) == [200, 200]
        assert session.run(both, {last: 7}) == [7, 200]
