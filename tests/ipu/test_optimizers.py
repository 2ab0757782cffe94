import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu import optimizers as wrap
from tests.ipu.running import compiled, started
from tests.ipu.training import (
    assert_same_state,
    ipu_session,
    joined,
    normal,
    train_in_loop,
    train_plainly,
)

BATCHES = normal(12, 5, 3), np.random.default_rng(0).integers(7, size=[12, 5]), normal(12, 5, 2)
V1, V2 = wrap.GradientAccumulationOptimizer, wrap.GradientAccumulationOptimizerV2


def momentum():
    return tf.train.MomentumOptimizer(0.05, 0.8, use_nesterov=True)


def adam():
    return tf.train.AdamOptimizer(0.05, epsilon=0.1)  # So that the gradient's scale shows.


def regression(optimizer, scale=1, sparse=False):
    """Has a sparse gradient and a missing one."""

    def step(x, ids, y):
        weights, table = tf.get_variable("weights", [3, 2]), tf.get_variable("table", [7, 2])
        tf.get_variable("unused", [1])
        rows = tf.gather(table, ids) if sparse else tf.one_hot(ids, 7) @ table
        loss = scale * tf.reduce_mean((tf.tanh(x @ weights) + rows - y) ** 2)
        return optimizer().minimize(loss, tf.train.get_or_create_global_step())

    return step


@pytest.mark.parametrize(
    ("wrapper", "inner", "replicas", "group", "scale"),
    [
        (wrap.CrossReplicaOptimizer, adam, 4, 1, 1),
        (lambda o: V2(o, 3), adam, 1, 3, 3),
        (lambda o: V2(o, 3, reduction_method="Mean"), adam, 1, 3, 1),
        (lambda o: V2(o, tf.constant(4), reduction_method="running_mean"), momentum, 1, 4, 1),
        (lambda o: wrap.CrossReplicaGradientAccumulationOptimizerV2(o, 3), adam, 2, 3, 3),
        (lambda o: wrap.CrossReplicaOptimizer(V2(wrap.ShardedOptimizer(o), 2)), adam, 3, 2, 2),
    ],
)
def test_replicas_and_accumulation_match_one_large_batch(wrapper, inner, replicas, group, scale):
    step = regression(lambda: wrapper(inner()), sparse=True)
    _, actual = train_in_loop(replicas, step, BATCHES)
    _, expected = train_plainly(regression(inner, scale), joined(BATCHES, replicas * group))
    assert_same_state(actual, expected)


@pytest.mark.parametrize(
    ("wrapper", "replicas"), [(V1, 1), (wrap.CrossReplicaGradientAccumulationOptimizer, 2)]
)
def test_the_first_generation_sums_and_counts_every_iteration(wrapper, replicas):
    _, actual = train_in_loop(replicas, regression(lambda: wrapper(momentum(), 3)), BATCHES)
    _, expected = train_plainly(regression(momentum, 3), joined(BATCHES, replicas * 3))
    assert_same_state(actual, expected | {"global_step": 12 // replicas})


def linear(optimizer, dtype=tf.float32):
    """The gradient is the batch itself."""

    def step(x):
        return optimizer().minimize(tf.reduce_sum(tf.get_variable("w", x.shape, dtype) * x))

    return step


def test_unverified_optimizers_also_run_on_zeros():
    gradients = normal(4, 3)
    _, actual = train_in_loop(1, linear(lambda: V1(adam(), 2, verify_usage=False)), (gradients,))
    gated = np.zeros_like(gradients)
    gated[1::2] = gradients[::2] + gradients[1::2]
    assert_same_state(actual, train_plainly(linear(adam), (gated,))[1])


def test_gradients_are_mapped_before_they_are_accumulated():
    def optimizer():
        return V2(wrap.MapGradientOptimizer(adam(), lambda g, w: tf.sign(g)), 2)

    gradients = normal(4, 3)
    _, actual = train_in_loop(1, linear(optimizer), (gradients,))
    sums = np.sign(gradients).reshape(2, 2, 3).sum(1)
    assert_same_state(actual, train_plainly(linear(adam), (sums,))[1])


@pytest.mark.parametrize("dtype", [np.float32, lambda variable: tf.float32])
def test_a_wide_accumulator_reaches_the_optimizer_uncast(dtype):
    class Storing(tf.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs, global_step=None, name=None):
            return total[0].assign(pairs[0][0], read_value=False)

    def optimizer():
        total.append(tf.get_variable("total", [1], trainable=False))
        return V2(Storing(1), 2, dtype=dtype)

    total = []
    _, state = train_in_loop(1, linear(optimizer, tf.float16), (np.float16([[60000], [60000]]),))
    assert state["total"] == 120000


def test_wrappers_forward_slots_and_names():
    with tf.Graph().as_default():
        inner, weight = momentum(), tf.get_variable("w", [2])
        outer = wrap.ShardedOptimizer(wrap.MapGradientOptimizer(inner, lambda g, w: g))
        outer.minimize(tf.reduce_sum(weight))
        assert (outer.get_name(), outer.get_slot_names()) == ("Momentum", ["momentum"])
        assert outer.variables() == [outer.get_slot(weight, "momentum")] == inner.variables()


@pytest.mark.parametrize(
    ("optimizer", "iterations", "message"),
    [
        (lambda: V2(momentum(), 3), 4, "3 number of mini batches inside a loop with 4 iterations"),
        (lambda: V1(momentum(), 3), "fed", "inside a loop with a fed number of iterations"),
        (lambda: V2(momentum(), 3), None, "which is not inside a training loop"),
        (lambda: V1(adam(), 2), 4, "only gradient descent and momentum, not AdamOptimizer"),
    ],
)
def test_misuse_fails_when_run_and_changes_no_weight(optimizer, iterations, message):
    with ipu_session(1) as session:
        fed = tf.placeholder(tf.int32, [])

        def program():
            def body():
                return linear(optimizer)(tf.ones([2]))

            count = fed if iterations == "fed" else iterations
            return body() if iterations is None else ipu.loops.repeat(count, body)

        train = compiled(program)
        session.run(tf.global_variables_initializer())
        before = session.run(tf.trainable_variables())
        with pytest.raises(tf.errors.FailedPreconditionError, match=message):
            session.run(train, {fed: 4})
        np.testing.assert_equal(session.run(tf.trainable_variables()), before)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: V1(adam(), 0), ValueError, "num_mini_batches must be a positive number"),
        (lambda: V2(adam(), 1.5), ValueError, "num_mini_batches must be a positive number"),
        (lambda: V2(adam(), 2, reduction_method="max"), ValueError, "Cannot parse max as one of"),
        (lambda: wrap.CrossReplicaOptimizer(tf.train.AdamOptimizer), TypeError, "an instance of"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_while_loop_may_not_end_with_gradients_left_over():
    def body(n):
        optimizer = V2(tf.train.GradientDescentOptimizer(1), 2)
        return n + 1, optimizer.minimize(tf.get_variable("w", initializer=0.0) * n)

    train = compiled(lambda: ipu.loops.while_loop(lambda n: n < 6, body, [1.0]))
    with pytest.raises(tf.errors.FailedPreconditionError, match="ended between two updates"):
        started().run(train)


def test_accumulation_in_a_while_loop_applies_whole_groups():
    def body(n):
        optimizer = V2(tf.train.GradientDescentOptimizer(1), 2)
        return n + 1, optimizer.minimize(tf.get_variable("w", initializer=0.0) * n)

    train = compiled(lambda: ipu.loops.while_loop(lambda n: n < 5, body, [1.0]))
    with started() as session:
        session.run(train)
        session.run(train)
        assert session.run(tf.trainable_variables()) == [-2 * (1 + 2 + 3 + 4)]
