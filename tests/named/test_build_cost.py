"""The work of building a training step, counted in calls."""

import cProfile
import pstats

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.compat.internals.graphs import create_op
from meshipu.runtime.control_flow import while_loop


def lower(weights):
    """Each weight starts at its own number, and a step takes a tenth off it."""
    mesh = mtf.Mesh(mtf.Graph(), "mesh")
    variables = [
        mtf.get_variable(mesh, f"w{i}", [], initializer=tf.constant_initializer(i))
        for i in range(weights)
    ]
    updates = [mtf.assign(x, x * 0.9) for x in variables]
    return meshipu.Lowering(mesh.graph, {mesh: meshipu.MeshImpl([], [])}, seed=0), updates


def calls_to_build(weights):
    with tf.Graph().as_default(), cProfile.Profile() as profile:
        lowering, updates = lower(weights)
        lowering.train_step(updates, steps=3)
        tf.train.Scaffold().finalize()
    return pstats.Stats(profile).total_calls


def test_each_further_variable_costs_as_much_as_the_one_before():
    calls_to_build(2)  # Fills caches, and imports what is loaded late.
    few, more, most = (calls_to_build(weights) for weights in (40, 80, 120))
    assert most - more < 1.02 * (more - few)


def test_a_loop_of_steps_reads_and_writes_every_variable():
    with tf.Graph().as_default():
        lowering, updates = lower(7)
        steps, _ = lowering.train_step(updates, steps=3)
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(steps)
            values = session.run(tf.trainable_variables())
    np.testing.assert_allclose(values, np.arange(7) * 0.9**3, rtol=1e-6)


def test_an_op_that_brings_a_tensor_into_a_loop_keeps_its_control_dependencies():
    def body(count):
        with tf.control_dependencies([awaited := count + 1]):
            op = create_op("Neg", [outside], {}, "negated")
        assert op.control_inputs == [awaited.op]
        return [awaited - op.outputs[0]]

    with tf.Graph().as_default(), tf.Session() as session:
        outside = tf.constant(3)
        final = while_loop(lambda count: tf.reshape(count < 5, []), body, [tf.constant(0)])
        assert session.run(final) == [8]


def test_reading_too_early_gives_an_error_that_names_the_variable():
    with tf.Graph().as_default():
        lower(2)
        with tf.Session() as session, pytest.raises(tf.errors.FailedPreconditionError, match="w1"):
            session.run(tf.trainable_variables()[1].read_value())


def test_a_variable_is_read_in_its_own_graph_and_not_once_that_is_final():
    with tf.Graph().as_default() as graph:
        lower(1)
        (variable,) = tf.trainable_variables()
    with tf.Graph().as_default():
        assert variable.read_value().graph is variable.is_initialized().graph is graph
    graph.finalize()
    with graph.as_default(), pytest.raises(RuntimeError, match="finalized"):
        variable.is_initialized()
