"""`compile` and loops, on one replica."""

import logging

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import UserError, ipu
from tests.ipu.running import compiled, configure, devices_of, infeed_of, started, traced

RNG = np.random.default_rng(0)


def test_results_keep_their_structure_and_ops_run_with_any_of_them():
    calls = tf.get_variable("calls", initializer=0, use_resource=True)
    x = tf.placeholder(tf.float32, [3])
    one = compiled(lambda x: x * 2, x)
    flat = compiled(lambda x, y: (x + y, x - y, calls.assign_add(1).op), x, 1.0)
    nested = compiled(lambda d: {"a": d["x"] + 1, "b": [d["x"], 7]}, {"x": x})
    only_op = compiled(lambda: calls.assign_add(10).op)
    assert isinstance(one, list) and len(flat) == 2 and isinstance(only_op, tf.Operation)
    assert isinstance(compiled(lambda: None), tf.Operation)
    with started() as session:
        feed = {x: [1, 2, 3]}
        np.testing.assert_array_equal(session.run(one, feed), [[2, 4, 6]])
        np.testing.assert_array_equal(session.run(flat[1], feed), [0, 1, 2])
        assert session.run(nested, feed)["b"][1] == 7
        session.run(only_op)
        assert session.run(calls) == 11


def test_only_what_is_returned_runs_and_in_program_order():
    def program():
        v = tf.get_variable("v", initializer=1.0)
        before = v + 0
        doubled = v.assign(v * 2)
        v.assign(100.0)
        between = v + 0
        added = v.assign_add(5.0)
        return before, between, v + 0, doubled.op, added.op

    results = compiled(program)
    with started() as session:
        assert session.run(results) == [1, 2, 7]
        assert session.run(results) == [7, 14, 19]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: [tf.no_op(), tf.constant(1)], "zero or more Tensor values followed by"),
        (lambda: {"a": tf.no_op()}, "inside a nested structure"),
        (lambda: tf.estimator.EstimatorSpec("eval", loss=tf.constant(1.0)), "an EstimatorSpec"),
    ],
)
def test_wrong_results_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        compiled(function)


def test_a_program_has_to_be_on_an_ipu_and_at_the_top_of_a_graph():
    with pytest.raises(UserError, match="it was not placed on an IPU device"):
        ipu.ipu_compiler.compile(lambda: tf.constant(1))
    with pytest.raises(UserError, match="top level of a graph"):
        tf.cond(tf.constant(True), lambda: compiled(lambda: 1), lambda: [2])


def test_device_names_work_in_plain_scopes_and_name_their_own_ipus():
    configure([1, 2])
    x = tf.placeholder(tf.float32, [2, 2])
    with tf.device("/device:IPU:0"):
        first = tf.matmul(x, x, name="first")
    with tf.device("/device:IPU:1"):
        second = tf.matmul(first, x, name="second")
    with tf.Session(config=tf.ConfigProto(allow_soft_placement=False)) as session:
        assert session.run(second, {x: [[1, 1], [0, 1]]})[0, 1] == 3
    assert first.device.endswith("CPU:0") and second.device.endswith("CPU:1")


def test_a_program_on_two_devices_is_refused():
    def program(x):
        with tf.device("/device:IPU:1"):
            return x + 1

    with pytest.raises(UserError, match="names /device:IPU:0 and /device:IPU:1"):
        compiled(program, 1)


def test_a_variable_may_start_from_another():
    def program():
        first = tf.get_variable("first", initializer=3.0)
        return first + tf.get_variable("second", initializer=first.initialized_value() * 2)

    configure(2)
    result = compiled(program)
    with started() as session:
        assert session.run(result) == [9]


def test_a_device_that_is_not_configured_is_named():
    with tf.device("/device:IPU:1"):
        x = tf.constant(1)
    with tf.Session() as session:
        with pytest.raises(UserError, match=r"/device:IPU:1.*auto_select_ipus"):
            session.run(x)
        configure([1, 1])
        assert session.run(x) == 1


def test_ipu_scope_adds_nothing_to_names():
    with tf.variable_scope("model"):
        for _ in range(2):
            with ipu.scopes.ipu_scope("/device:IPU:0"):
                tf.layers.dense(tf.zeros([1, 2]), 3, use_bias=False)
    names = [v.name for v in tf.global_variables()]
    assert names == ["model/dense/kernel:0", "model/dense_1/kernel:0"]


def test_repeat_loops_on_the_device_with_a_fed_count():
    n = tf.placeholder(tf.int32, [])
    bodies = []

    def body(a, b):
        bodies.append(1)
        return b, a + b

    results = compiled(lambda: ipu.loops.repeat(n, body, [0, 1]))
    with started() as session:
        assert [session.run(results, {n: count})[0] for count in (0, 1, 10)] == [0, 1, 55]
    assert len(bodies) == 1


def test_loop_results_are_bare_or_an_op_and_need_no_compile():
    v = tf.get_variable("v", initializer=0, use_resource=True)
    bare = ipu.loops.repeat(3, lambda x: x * 2, 1)
    op = ipu.loops.repeat(4, lambda: v.assign_add(1).op)
    with started() as session:
        assert session.run(bare) == 8 and session.run(op) is None and session.run(v) == 4


def test_nested_and_chained_loops_share_an_infeed():
    data = np.arange(1, 12, dtype=np.int64)
    infeed = infeed_of(data)

    def program():
        def outer(total):
            return ipu.loops.repeat(3, lambda t, x: t * 2 + x, total, infeed)

        first = ipu.loops.repeat(2, outer, tf.constant(0, tf.int64))
        return ipu.loops.while_loop(lambda t: t < 3000, lambda t, x: t * 2 + x, first, infeed, 2)

    result, expected = compiled(program), 0
    for x in data[:8]:
        expected = expected * 2 + x
    with started(infeed) as session:
        assert session.run(result) == [expected]


def test_while_loop_sees_the_variables_that_its_body_writes():
    def program():
        v = tf.get_variable("v", initializer=1)
        return ipu.loops.while_loop(lambda n: v < 100, lambda n: (n + 1, v.assign(v * 3).op), [0])

    result = compiled(program)
    with started() as session:
        assert session.run(result) == [5]


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda: 1, TypeError, "Supplied loop body function cannot be called"),
        (lambda x: 1.0, TypeError, "Mismatch between input types and output types"),
        (lambda x: (x, x), TypeError, "Mismatch between input types and output types"),
        (lambda x: [x, x], TypeError, "Mismatch between input types and output types"),
        (lambda x: (tf.no_op(), x), ValueError, "IPU loop body must return zero or more Tensor"),
    ],
)
def test_wrong_bodies_are_refused(body, error, message):
    with pytest.raises(error, match=message):
        compiled(lambda: ipu.loops.repeat(2, body, [1]))


@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x.op])
def test_a_tensor_or_op_that_leaks_from_a_loop_is_named(use):
    def program():
        inner = []
        end = ipu.loops.repeat(2, lambda x: inner.append(tf.add(x, 1, "leak")) or x, 1)
        return end, use(inner[0])

    result = compiled(program)
    with pytest.raises(UserError, match=r"leak.*after the loop"):
        tf.Session().run(result)


def test_a_gradient_through_a_device_loop_is_refused():
    def program(x):
        return tf.gradients(ipu.loops.repeat(2, lambda y: y * x, x) + x, x)

    with pytest.raises(UserError, match=r"tf\.while_loop"):
        compiled(program, 2.0)


def model(x, y):
    """Keras 2, tf.layers, batch norm, a metric and an optimizer with slots."""
    start = tf.constant_initializer(np.linspace(-1, 1, 20))
    hidden = tf.keras.layers.Dense(4, "tanh", kernel_initializer=start)(x)
    hidden = tf.layers.batch_normalization(hidden, training=True, momentum=0.5)
    out = tf.layers.dense(hidden, 1, kernel_initializer=tf.ones_initializer())
    loss = tf.losses.mean_squared_error(y, out)
    _, error = tf.metrics.mean_absolute_error(y, out)
    with tf.control_dependencies([error, *tf.get_collection(tf.GraphKeys.UPDATE_OPS)]):
        return loss, tf.train.AdamOptimizer(0.05, epsilon=0.1).minimize(loss)


def test_training_in_a_loop_equals_a_run_for_each_step():
    xs, ys = (RNG.normal(size=(6, 7, n)).astype(np.float32) for n in (5, 1))
    with tf.Graph().as_default():
        x, y = tf.placeholder(tf.float32, [7, 5]), tf.placeholder(tf.float32, [7, 1])
        step = model(x, y)
        with started() as session:
            losses = [session.run(step, {x: a, y: b})[0] for a, b in zip(xs, ys)]
            expected = session.run(
                {v.name: v for v in tf.global_variables() + tf.local_variables()}
            )
    infeed = infeed_of(xs, ys)
    last = compiled(lambda: ipu.loops.repeat(3, lambda _, x, y: model(x, y), 0.0, infeed))
    with started(infeed) as session:
        got = [session.run(last)[0] for _ in range(2)]
        values = session.run({v.name: v for v in tf.global_variables() + tf.local_variables()})
    np.testing.assert_allclose(got, losses[2::3], rtol=1e-5)
    assert values.keys() == expected.keys()
    for name, value in values.items():
        np.testing.assert_allclose(value, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("ipus", [1, 2])
def test_tensorflows_own_control_flow_with_side_effects_and_gradients(ipus):
    configure(ipus)

    def program(x, choice):
        w = tf.get_variable("w", initializer=1.5)
        steps = tf.get_variable("steps", initializer=0, trainable=False)

        def body(i, y):
            with tf.control_dependencies([steps.assign_add(1)]):
                return i + 1, y * w

        power = tf.while_loop(lambda i, _: i < 3, body, [0, x])[1]
        pure = tf.foldl(lambda a, b: a * w + b, tf.stack([x, x]))
        bump = tf.function(lambda n: steps.assign_add(n))
        picked = tf.switch_case(choice, [lambda n=n: bump(n) for n in (10, 20, 30)])
        return power, tf.gradients(power + pure, w)[0], picked

    choice = tf.placeholder(tf.int32, [])
    results = compiled(program, 2.0, choice)
    with started() as session:
        assert session.run(results, {choice: 1}) == [6.75, 15.5, 23]
        assert session.run(results, {choice: 7})[2] == 56


@pytest.mark.parametrize("ipus", [1, 2])
def test_errors_inside_a_program_keep_their_type_and_text(ipus):
    configure(ipus)

    def program(x):
        return tf.check_numerics(x / tf.get_variable("w", initializer=0.0), "divided by w")

    result = compiled(program, 1.0)
    with tf.Session() as session:
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"\bw\b"):
            session.run(result)
        session.run(tf.global_variables_initializer())
        with pytest.raises(tf.errors.InvalidArgumentError, match="divided by w"):
            session.run(result)


def test_host_code_runs_in_each_iteration():
    seen = []

    def body(x):
        with ipu.scopes.outside_compilation_scope():
            with pytest.raises(ValueError, match="Illegal nesting"):
                ipu.scopes.outside_compilation_scope().__enter__()
            y = tf.py_func(lambda x: seen.append(int(x)) or x + 2, [x], tf.int32)
        return y * 2

    result = compiled(lambda: ipu.loops.repeat(3, body, 1))
    assert tf.Session().run(result) == [36] and seen == [1, 6, 16]
    with pytest.raises(ValueError, match="only allowed in XLA context"):
        ipu.scopes.outside_compilation_scope().__enter__()


def two_shards(x):
    with ipu.scopes.ipu_shard(0):
        hidden = tf.matmul(x, tf.get_variable("a", initializer=np.float32([[1, 2], [3, 4]]) / 9))
    with ipu.scopes.ipu_shard(1):
        out = tf.matmul(tf.tanh(hidden), tf.get_variable("b", initializer=[[0.5], [-1.0]]))
        loss = tf.reduce_sum(out**2)
        return loss, tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)


@pytest.mark.parametrize("ipus", [2, 4])
def test_shards_hold_their_ops_gradients_variables_and_slots(ipus):
    x = RNG.normal(size=(3, 2)).astype(np.float32)
    with tf.Graph().as_default():
        step = two_shards(x)
        with started() as session:
            expected = [session.run(step)[0] for _ in range(3)]
    result = compiled(two_shards, x)
    configure(ipus)
    with started() as session:
        np.testing.assert_allclose([session.run(result)[0] for _ in range(3)], expected, rtol=1e-5)
    # With the graph optimizer off, it is the translation that drops the unused gradient of `x`.
    with tf.Session(config=meshipu.session_config("")) as session:
        session.run(tf.global_variables_initializer())
        trace = traced(session, result)
    first, second = ([f"CPU:{k}" for k in range(shard, ipus, 2)] for shard in (0, 1))
    assert devices_of(trace, "MatMul") == dict.fromkeys(first, 2) | dict.fromkeys(second, 3)
    assert devices_of(trace, "TanhGrad") == dict.fromkeys(second, 1)
    assert devices_of(trace, "ResourceApplyMomentum") == dict.fromkeys(first + second, 1)
    homes = {v.op.name: v.handle.device[-1] for v in tf.global_variables()}
    assert homes == {"a": "0", "a/Momentum": "0", "b": "1", "b/Momentum": "1"}


def test_a_branch_may_use_variables_of_several_shards():
    def program(x):
        two_shards(x)
        a, b = tf.trainable_variables()
        return tf.cond(x[0, 0] > 0, lambda: a.assign(a * 9) @ b, lambda: b + 0), a @ b

    configure(4)
    results = compiled(program, np.ones((1, 2), np.float32))
    with started() as session:
        np.testing.assert_allclose(session.run(results), [[[-1.5], [-2.5]]] * 2, rtol=1e-6)


def test_two_programs_may_place_one_variable_differently():
    configure(2)
    train = compiled(two_shards, np.ones((1, 2), np.float32))
    b = tf.trainable_variables()[1]
    doubled = compiled(lambda: ipu.cross_replica_ops.cross_replica_sum(b))
    with started() as session:
        for _ in range(2):
            session.run(train)
            np.testing.assert_array_equal(session.run(doubled)[0], 2 * session.run(b))


def test_shards_that_do_not_fit_are_refused():
    result = compiled(two_shards, np.ones((1, 2), np.float32))
    configure(3)
    with pytest.raises(tf.errors.InternalError, match="number of shards needs to divide"):
        tf.Session().run(result)


def test_a_program_that_ran_unconfigured_does_not_pass_for_a_replicated_one():
    result = compiled(lambda: ipu.cross_replica_ops.cross_replica_sum(1))
    with tf.Session() as session:
        session.run(result)
        configure(2)
        for _ in range(2):
            with pytest.raises(UserError, match="cannot use the 2 that are configured"):
                session.run(result)


def test_an_enqueue_that_never_runs_is_reported(caplog):
    used, forgotten = (ipu.ipu_outfeed_queue.IPUOutfeedQueue() for _ in range(2))
    compiled(lambda: ipu.loops.repeat(2, lambda i: (i + 1, used.enqueue(i)), 0))
    assert "never runs" not in caplog.text
    compiled(lambda: ipu.loops.repeat(2, lambda i: (forgotten.enqueue(i), i + 1)[1], 0))
    assert "never runs, so its outfeed stays empty" in caplog.text


def test_a_program_keeps_the_configuration_that_it_first_ran_under(caplog):
    configure(1)
    result = compiled(lambda: ipu.cross_replica_ops.cross_replica_sum(1))
    with tf.Session() as session, caplog.at_level(logging.WARNING, "meshipu"):
        session.run(result)
        configure(2)
        assert session.run(result) == [1]
    assert "Configure before the first run" in caplog.text
