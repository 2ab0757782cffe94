import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import UserError, ipu
from meshipu.compat.internals import control_flow
from meshipu.ipu.cross_replica_ops import cross_replica_mean, cross_replica_sum
from meshipu.ipu.replication_ops import replication_index
from tests.ipu.running import compiled, configure, devices_of, infeed_of, started, traced

RNG = np.random.default_rng(0)


def on_replicas(function, data):
    """Gives replica r the r-th row of `data`, and returns each replica's results."""
    infeed, outfeed = infeed_of(data), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    program = compiled(
        lambda: ipu.loops.repeat(1, lambda x: outfeed.enqueue(function(x)), [], infeed)
    )
    configure(len(data))
    with started(infeed) as session:
        session.run(program)
        entries = session.run(outfeed.dequeue())
    return tf.nest.map_structure(lambda x: x[0] if len(data) > 1 else x, entries)


@pytest.mark.parametrize("replicas", [1, 6])
def test_cross_replica_ops_match_numpy(replicas):
    data, size = RNG.normal(size=(replicas, 5)).astype(np.float32), min(replicas, 3)

    def ops(x):
        scatter = ipu.reduce_scatter_op.reduce_scatter
        return {
            "index": replication_index(),
            "sum": cross_replica_sum(x),
            "mean": cross_replica_mean(x),
            "group": cross_replica_mean(x, size),
            "integers": cross_replica_sum(replication_index() + 1),
            "half": cross_replica_mean(tf.constant(60000, tf.float16)),
            "gathered": ipu.all_to_all_op.all_gather(x, size),
            "scattered": scatter(x, size),
            "largest": scatter(x, size, "COLLECTIVE_OP_MAX"),
        }

    got, groups = on_replicas(ops, data), data.reshape(-1, size, 5)

    def scattered(reduced):
        return np.pad(reduced, [(0, 0), (0, -5 % size)]).reshape(replicas, -1)

    expected = {
        "index": np.arange(replicas),
        "sum": np.tile(data.sum(0), (replicas, 1)),
        "mean": np.tile(data.mean(0), (replicas, 1)),
        "group": groups.mean(1).repeat(size, 0),
        "integers": np.full(replicas, replicas * (replicas + 1) // 2),
        "half": np.full(replicas, 60000),
        "gathered": groups.repeat(size, 0),
        "scattered": scattered(groups.sum(1)),
        "largest": scattered(groups.max(1)),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, atol=1e-6, err_msg=name)


def test_gradients_pass_through_collectives():
    data = RNG.normal(size=(3, 4)).astype(np.float32)

    def gradients(x):
        weight = tf.cast(replication_index() + 1, tf.float32)
        gathered = ipu.all_to_all_op.all_gather(x, 3)
        losses = [weight * cross_replica_sum(x * x), weight * gathered * [[1.0], [2.0], [3.0]]]
        return [tf.gradients(loss, x)[0] for loss in losses]

    summed, gathered = on_replicas(gradients, data)
    np.testing.assert_allclose(summed, 12 * data, rtol=1e-6)
    np.testing.assert_allclose(gathered, np.outer([6, 12, 18], np.ones(4)))


def test_a_group_has_to_divide_the_replicas():
    with pytest.raises(UserError, match="groups of 3 replicas, but the program has 4"):
        on_replicas(lambda x: cross_replica_sum(x, 3), np.zeros((4, 1)))


def test_replicas_go_their_own_ways_where_they_do_not_meet():
    def count_to(limit):
        total = tf.get_variable("total", initializer=0)
        end = ipu.loops.while_loop(
            lambda i: i < limit, lambda i: (i + 1, total.assign_add(i).op), 0
        )
        bumped = tf.cond(limit > 3, lambda: total.assign_add(100), lambda: total + 0)
        return end, bumped

    ends, totals = on_replicas(count_to, np.int32([2, 5, 0]))
    assert ends.tolist() == [2, 5, 0] and totals.tolist() == [1, 110, 0]


@pytest.mark.timeout(60)
def test_replicas_run_at_the_same_time():
    both = threading.Barrier(2, timeout=30)
    arrivals = on_replicas(lambda x: tf.py_func(lambda _: both.wait(), [x], tf.int64), [0, 1])
    assert sorted(arrivals) == [0, 1]


def test_replicas_own_their_variables_until_the_host_writes(tmp_path):
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    a, b = (tf.get_variable(name, initializer=0, use_resource=True) for name in "ab")

    def drift():
        return outfeed.enqueue([v.assign_add(replication_index() + 1) for v in (a, b)])

    program, saver, entries = compiled(drift), tf.train.Saver(), outfeed.dequeue()
    configure(3)

    def run():
        session.run(program)
        return [x[0].tolist() for x in session.run(entries)]

    with started() as session:
        assert run() == [[1, 2, 3]] * 2
        path = saver.save(session, str(tmp_path / "model"))
        assert run() == [[2, 4, 6]] * 2 and session.run(a) == 2
        session.run(a.assign(2))
        assert run() == [[3, 4, 5], [3, 6, 9]]
        saver.restore(session, path)
        assert run() == [[2, 3, 4]] * 2
    assert [name for name, _ in tf.train.list_variables(path)] == ["a", "b"]
    with started() as session:
        assert run() == [[1, 2, 3]] * 2


def test_a_host_write_after_a_program_in_one_run_reaches_the_replicas():
    configure(2)
    step = tf.train.get_or_create_global_step()
    (total,) = compiled(lambda: cross_replica_sum(step))
    with tf.control_dependencies([total]):
        advance = step.assign_add(5)
    with started() as session:
        assert [session.run([total, advance])[0] for _ in range(20)] == list(range(0, 200, 10))


@pytest.mark.parametrize("functional", [False, True])
def test_a_host_write_inside_a_branch_reaches_the_replicas(functional):
    configure(2)
    v = tf.get_variable("v", initializer=3, use_resource=True)
    total = compiled(lambda: cross_replica_sum(v))
    with control_flow.functional(functional):
        write = tf.cond(v > 0, lambda: v.assign_add(1), lambda: v + 0)
    with started() as session:
        assert [session.run(x) for x in (total, write, total)] == [[6], 4, [8]]


def test_a_program_may_be_added_after_the_session_has_run():
    configure(2)
    v = tf.get_variable("v", initializer=3, use_resource=True)
    reset = v.assign(4)
    with started() as session:
        total = compiled(lambda: cross_replica_sum(v))
        assert session.run(total) == [6]
        session.run(reset)
        assert session.run(total) == [8]


def test_each_replica_multiplies_on_its_own_device_and_gradients_travel_together(monkeypatch):
    monkeypatch.setattr("meshipu.backends.tensorflow.emitter._FEW_OPS", 0)

    def step(x):
        loss = tf.reduce_sum(tf.layers.dense(tf.layers.dense(x, 3), 2))
        pairs = tf.train.GradientDescentOptimizer(0.1).compute_gradients(loss)
        return [v.assign_sub(cross_replica_mean(gradient)).op for gradient, v in pairs]

    program = compiled(step, tf.ones([4, 5]))
    configure(3)
    with started() as session:
        trace = traced(session, program)
    assert devices_of(trace, "MatMul") == {f"CPU:{r}": 4 for r in range(3)}
    assert sum(devices_of(trace, "PartitionedCall", "all_reduce").values()) == 1


def draws(ipus, seed=None):
    """A function that runs a program and returns [op, iteration, replica, 4] random numbers."""
    configure(ipus)
    tf.set_random_seed(seed)
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body():
        looped = tf.map_fn(lambda _: tf.random.normal([4]), tf.zeros([2]))
        return outfeed.enqueue(
            [tf.random.uniform([4]), tf.random.uniform([4]), *tf.unstack(looped)]
        )

    program, entries = compiled(lambda: ipu.loops.repeat(2, body)), outfeed.dequeue()

    def run(session):
        session.run(program)
        return np.array(session.run(entries))

    return run


def test_random_numbers_are_new_for_each_op_iteration_replica_and_run():
    run = draws(2, seed=1)
    with tf.Session() as session:
        numbers = np.array([run(session), run(session)])
    assert len(np.unique(numbers)) == numbers.size == 2 * 4 * 2 * 2 * 4
    with tf.Session() as session:
        np.testing.assert_array_equal(run(session), numbers[0])


@pytest.mark.parametrize(
    ("draw", "means"),
    [
        (lambda: tf.random.gamma([500], [1.0, 9.0]), [1, 9]),
        (lambda: tf.random.poisson([1.0, 9.0], [500], tf.int32), [1, 9]),
        (lambda: tf.random.shuffle(tf.range(500.0))[:, None], [249.5]),
    ],
)
def test_seeded_replicas_draw_apart_from_rarer_distributions(draw, means):
    tf.set_random_seed(0)
    configure(2)
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
    program = compiled(lambda: outfeed.enqueue(draw()))
    with started() as session:
        session.run(program)
        [[first, second]] = session.run(outfeed.dequeue())
    assert (first != second).mean() > 0.5
    np.testing.assert_allclose([first.mean(0), second.mean(0)], [means] * 2, rtol=0.2)


def test_resetting_the_seed_restarts_the_stream_in_a_running_session():
    run = draws(2)
    with tf.Session() as session:
        run(session)
        ipu.utils.reset_ipu_seed(7)
        first, second = run(session), run(session)
        ipu.utils.reset_ipu_seed(7)
        np.testing.assert_array_equal(run(session), first)
        assert (
            not np.isin(first, second).any() and not np.isin(first[:, :, 0], first[:, :, 1]).any()
        )
        ipu.utils.reset_ipu_seed(7, experimental_identical_replicas=True)
        same = run(session)
        np.testing.assert_array_equal(same[:, :, 0], same[:, :, 1])


def test_without_activation_replicas_are_folded_onto_one_device():
    script = """
import tensorflow.compat.v1 as tf
from meshipu import ipu
with tf.Graph().as_default(), ipu.scopes.ipu_scope("/device:IPU:0"):
    total = ipu.ipu_compiler.compile(
        lambda: ipu.cross_replica_ops.cross_replica_sum(ipu.replication_ops.replication_index())
    )
    ipu.utils.configure_ipu_system(ipu.utils.auto_select_ipus(ipu.utils.create_ipu_config(), 4))
    print(tf.Session().run(total)[0])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "6", done.stderr
    assert "folded onto CPU:0" in done.stderr and "meshipu.activate()" in done.stderr
