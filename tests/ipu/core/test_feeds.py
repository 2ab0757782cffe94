import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu.ipu_infeed_queue import IPUInfeedQueue
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue
from tests.ipu.running import compiled, configure, infeed_of, started


def copy_through(count, infeed, outfeed, body=lambda x: x):
    def each(*args, **kwargs):
        return outfeed.enqueue(body(*args, **kwargs))

    return compiled(lambda: ipu.loops.repeat(count, each, infeed_queue=infeed))


@pytest.mark.parametrize("replicas", [1, 3])
def test_elements_go_round_the_replicas_and_come_out_in_order(replicas):
    data = np.arange(48.0).reshape(24, 2)
    infeed, outfeed = infeed_of(data), IPUOutfeedQueue()
    program = copy_through(2, infeed, outfeed, lambda x: {1: x, 2: [x[0], 5]})
    entries = outfeed.dequeue()
    configure(replicas)
    axis = (replicas,) if replicas > 1 else ()
    with started(infeed) as session:
        assert session.run(entries)[1].shape == (0, *axis, 2)
        session.run(program)
        session.run(program)
        got = session.run(entries)
        assert len(session.run(entries)[1]) == 0
    np.testing.assert_array_equal(got[1], data[: 4 * replicas].reshape(4, *axis, 2))
    np.testing.assert_array_equal(got[2][1], np.full((4, *axis), 5))


@pytest.mark.parametrize("replicas", [1, 2])
def test_last_mode_keeps_the_newest_entry(replicas):
    configure(replicas)
    infeed = infeed_of(np.arange(20))
    outfeed = IPUOutfeedQueue(outfeed_mode=IPUOutfeedMode.LAST)
    program = copy_through(5, infeed, outfeed)
    with started(infeed) as session:
        session.run(program)
        entry = outfeed.dequeue()
        np.testing.assert_array_equal(session.run(entry), 4 if replicas == 1 else [8, 9])
        with pytest.raises(tf.errors.FailedPreconditionError, match="Trying to get the last value"):
            session.run(entry)
        session.run(program)
        assert np.max(session.run(entry)) == 10 * replicas - 1


@pytest.mark.parametrize(
    ("element", "body", "count"),
    [
        ({"b": [1], "a": [2]}, lambda a, b: a * 10 + b, 2),
        (({"b": [1], "a": [2]},), lambda a, b: a * 10 + b, 2),
        (({"a": [2]}, [1]), lambda d, b: d["a"] * 10 + b, 2),
        ([21], lambda x: x, 1),
    ],
)
def test_elements_become_arguments(element, body, count):
    infeed = IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(element))
    outfeed = IPUOutfeedQueue()
    assert not infeed.dequeued and infeed.number_of_tuple_elements == count
    program = copy_through(1, infeed, outfeed, body)
    with started(infeed) as session:
        session.run(program)
        assert infeed.dequeued and list(session.run(outfeed.dequeue())) == [21]


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_iteration_that_finds_no_data_changes_nothing(replicas):
    configure(replicas)
    infeed, outfeed = infeed_of(np.arange(4 * replicas - 1)), IPUOutfeedQueue()
    steps = tf.get_variable("steps", initializer=0, use_resource=True)

    def body(x):
        return steps.assign_add(1).op, outfeed.enqueue(x)

    program = compiled(lambda: ipu.loops.repeat(10, body, [], infeed))
    start = infeed.initializer
    with started() as session:
        for done in range(3, 60, 3):
            session.run(start)
            with pytest.raises(tf.errors.OutOfRangeError):
                session.run(program)
            assert session.run(steps) == done
        assert len(session.run(outfeed.dequeue())) == 57


def test_deleter_and_initializer_restart_the_data():
    infeed, outfeed = infeed_of(np.arange(9)), IPUOutfeedQueue()
    program, start = copy_through(2, infeed, outfeed), infeed.initializer
    with tf.Session() as session:
        with pytest.raises(tf.errors.NotFoundError, match="Infeed with id="):
            session.run(infeed.deleter)
        for op in (start, program, outfeed.deleter, program, infeed.deleter, start, program):
            session.run(op)
        assert list(session.run(outfeed.dequeue())) == [2, 3, 0, 1]


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_enqueue_under_cond_adds_entries_when_its_branch_is_taken(replicas):
    configure(replicas)
    outfeed = IPUOutfeedQueue()

    def body():
        count = tf.get_variable("count", initializer=0)
        weight = tf.get_variable("weight", initializer=1.0)
        due = tf.equal(count % 3, 0)
        updates = [count.assign_add(1), weight.assign(weight * 2)]
        entry = {"count": count, "weight": weight}
        return tf.group(tf.cond(due, lambda: outfeed.enqueue(entry), tf.no_op), *updates)

    program = compiled(lambda: ipu.loops.repeat(7, body))
    with started() as session:
        session.run(program)
        got = session.run(outfeed.dequeue())
    assert got["count"].reshape(3, -1).tolist() == [[n] * replicas for n in (1, 4, 7)]
    assert got["weight"].reshape(3, -1)[:, 0].tolist() == [2, 16, 128]


def test_a_metric_and_a_loss_reach_the_outfeed_in_each_training_step():
    """Nothing orders the metric's value against its update, or the loss against the weights."""
    rng = np.random.default_rng(0)
    xs, labels = rng.normal(size=(6, 5, 4)).astype(np.float32), rng.integers(3, size=(6, 5))
    infeed, outfeed = infeed_of(xs, labels), IPUOutfeedQueue()
    weights = rng.normal(size=(4, 3)).astype(np.float32)

    def body(x, label):
        logits = x @ tf.get_variable("w", initializer=weights)
        accuracy, count = tf.metrics.accuracy(label, tf.argmax(logits, 1))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=label, logits=logits)
        update = tf.train.GradientDescentOptimizer(0.1).minimize(losses)
        with tf.control_dependencies([update, count]):
            loss = tf.reduce_mean(losses)
        return outfeed.enqueue({"loss": loss, "accuracy": accuracy})

    program = compiled(lambda: ipu.loops.repeat(6, body, [], infeed))
    with started(infeed) as session:
        session.run(program)
        got = session.run(outfeed.dequeue())
    hits, losses = [], []
    for x, label in zip(xs, labels):
        p = np.exp(x @ weights) / np.exp(x @ weights).sum(1, keepdims=True)
        hits.append(np.mean(p.argmax(1) == label))
        losses.append(-np.log(p[np.arange(5), label]).mean())
        weights = weights - 0.1 * x.T @ (p - np.eye(3)[label])
    np.testing.assert_allclose(got["loss"], losses, rtol=1e-5)
    np.testing.assert_allclose(got["accuracy"], np.cumsum(hits) / np.arange(1, 7), rtol=1e-6)


def test_replicas_that_disagree_about_a_shared_branch_get_an_error():
    configure(2)
    outfeed = IPUOutfeedQueue()

    def program():
        first = tf.equal(ipu.replication_ops.replication_index(), 0)
        return tf.cond(first, lambda: outfeed.enqueue(1), tf.no_op).op

    with pytest.raises(tf.errors.InvalidArgumentError, match="must all take the same way"):
        tf.Session().run(compiled(program))


@pytest.mark.timeout(60)
@pytest.mark.parametrize("mode", list(IPUOutfeedMode))
def test_another_thread_reads_while_the_program_runs(mode):
    """The program cannot end before the reader has seen an entry."""
    seen, got, outfeed = threading.Event(), [], IPUOutfeedQueue(mode)

    def body(i):
        with tf.control_dependencies([outfeed.enqueue(i)]):
            return tf.py_func(lambda i: i + np.int32(i != 20 or seen.wait(30)), [i], tf.int32)

    program = compiled(lambda: ipu.loops.repeat(200, body, 0))
    entries = outfeed.dequeue()
    with tf.Session() as session:
        runner = threading.Thread(target=session.run, args=[program])
        runner.start()
        while got[-1:] != [199]:
            try:
                got += np.ravel(session.run(entries)).tolist()
            except tf.errors.FailedPreconditionError:
                continue
            if got:
                seen.set()
        runner.join()
    assert got[0] <= 20
    assert got == (list(range(200)) if mode is IPUOutfeedMode.ALL else sorted(set(got)))


@pytest.mark.timeout(60)
def test_an_infeed_that_computes_needs_no_spare_session_thread():
    data = tf.data.Dataset.range(50).map(
        lambda x: tf.reduce_sum(tf.ones([300, 300]) @ tf.fill([300, 1], tf.cast(x, tf.float32)))
    )
    infeed = IPUInfeedQueue(data)
    total = compiled(lambda: ipu.loops.repeat(50, tf.add, 0.0, infeed))
    one_thread = tf.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    with tf.Session(config=one_thread) as session:
        session.run(infeed.initializer)
        assert session.run(total) == [pytest.approx(90000 * 1225, rel=1e-5)]


def test_entries_need_no_static_shape():
    outfeed, size = IPUOutfeedQueue(), tf.placeholder(tf.int32, [])
    program = compiled(lambda: ipu.loops.repeat(2, lambda: outfeed.enqueue(tf.range(size))))
    with tf.Session() as session:
        assert len(session.run(outfeed.dequeue())) == 0
        session.run(program, {size: 3})
        assert session.run(outfeed.dequeue()).tolist() == [[0, 1, 2]] * 2


def test_the_older_arguments_work_and_a_wrong_replica_count_is_refused():
    configure(2)
    data = tf.data.Dataset.range(8)
    infeed = IPUInfeedQueue(data, "in", 0, 2)
    outfeed = IPUOutfeedQueue("out", IPUOutfeedMode.LAST, 0, 2)
    program = copy_through(2, infeed, outfeed)
    with started(infeed) as session:
        session.run(program)
        assert session.run(outfeed.dequeue()).tolist() == [2, 3]
        wrong = IPUInfeedQueue(data, feed_name="wrong", replication_factor=4)
        program = copy_through(1, wrong, IPUOutfeedQueue(feed_name="other"))
        with pytest.raises(tf.errors.FailedPreconditionError, match=r"'wrong'.*has 2 replicas"):
            session.run(program)


def test_a_queue_starts_afresh_in_a_new_graph():
    outfeed = IPUOutfeedQueue()
    for number in (1, 2):
        with tf.Graph().as_default(), tf.Session() as session:
            assert not outfeed.enqueued
            session.run(compiled(lambda n: outfeed.enqueue(n), number))
            assert session.run(outfeed.dequeue()).tolist() == [number]
            with pytest.raises(ValueError, match="An outfeed can only be enqueued once"):
                outfeed.enqueue(3)


def initializer_twice():
    infeed = infeed_of([1])
    return infeed.initializer, infeed.initializer


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: IPUInfeedQueue(tf.data.Dataset.range(5).batch(2)), "drop_remainder=True"),
        (lambda: IPUInfeedQueue(tf.data.Dataset.range(5), 0, -1), "greater than zero"),
        (lambda: IPUInfeedQueue(tf.data.Dataset.range(5), prefetch_depth=256), "less than 256"),
        (lambda: IPUInfeedQueue(tf.data.Dataset.range(5), depth=2), "no argument 'depth'"),
        (lambda: IPUInfeedQueue(np.zeros(3)), "needs a tf.data.Dataset"),
        (lambda: infeed_of([1]).get_next(), "is now obsolete"),
        (initializer_twice, "can only be accessed once"),
        (lambda: ipu.loops.repeat(1, print, [], tf.data.Dataset.range(5)), "Wrap the dataset"),
        (lambda: IPUOutfeedQueue().dequeue(), "has not been enqueued"),
        (lambda: IPUOutfeedQueue(outfeed_mode="all"), "Expected `outfeed_mode` value to be of"),
        (lambda: IPUOutfeedQueue(device_ordinal=-1), "Device ordinal must be >= 0"),
        (lambda: IPUOutfeedQueue(buffer_depth=0), "cannot be less than 1"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake()
