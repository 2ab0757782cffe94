import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu.rand_ops import dropout
from tests.ipu.running import compiled, infeed_of
from tests.ipu.training import initialize, ipu_session, normal


def masks(session, **options):
    """Returns a function that runs two dropouts in a loop: [iteration, replica, op, entry]."""
    queue = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def body():
        return queue.enqueue(tf.stack([dropout(tf.ones([64]), **options) for _ in range(2)]))

    program, read = compiled(lambda: ipu.loops.repeat(3, body)), queue.dequeue()

    def run():
        session.run(program)
        return session.run(read)

    return run


def distinct(array):
    return len(np.unique(np.reshape(array, [-1, 64]), axis=0))


def test_masks_are_new_everywhere_and_follow_the_stream():
    with ipu_session(2) as session:
        run = masks(session)
        ipu.utils.reset_ipu_seed(5)
        first = [run(), run()]
        assert distinct(first) == 2 * 3 * 2 * 2
        ipu.utils.reset_ipu_seed(5)
        np.testing.assert_equal([run(), run()], first)
        ipu.utils.reset_ipu_seed(6, experimental_identical_replicas=True)
        same = run()
        np.testing.assert_equal(same[:, 0], same[:, 1])
        assert distinct([*first, same]) == 24 + 6


def test_a_seed_fixes_the_mask():
    with ipu_session(2) as session:
        run, other = masks(session, seed=[10, 10]), masks(session, seed=np.int32([10, 11]))
        assert distinct([run(), run()]) == 1
        assert distinct([run(), other()]) == 2


@pytest.mark.parametrize(("rate", "dtype"), [(0, "float32"), (0.2, "float16"), (0.9, "float64")])
def test_the_rate_the_scale_and_the_gradient(rate, dtype):
    def program(x):
        y = dropout(x, rate, noise_shape=[1, 20_000])
        return y, tf.gradients(y, x)[0]

    x = normal(2, 20_000).astype(dtype)
    with ipu_session(1) as session:
        ipu.utils.reset_ipu_seed(0)
        y, gradient = session.run(compiled(program, x))
    kept = gradient[0] != 0
    assert kept.mean() == pytest.approx(1 - rate, abs=0.01)
    np.testing.assert_allclose(gradient, [kept / (1 - rate)] * 2, rtol=1e-3)
    np.testing.assert_allclose(y, x * gradient, rtol=1e-3)


def test_dropout_works_where_no_program_can_be_built():
    dropped = tf.function(lambda: dropout(tf.ones([64])))()
    with tf.Session() as session:
        assert distinct([session.run(dropped), session.run(dropped)]) == 2


def test_a_classifier_with_dropout_a_metric_and_an_outfeed():
    """NumPy repeats the training, with the masks that the program reports."""
    x, labels = normal(4, 6, 3), np.random.default_rng(1).integers(2, size=[4, 6], dtype=np.int32)
    with ipu_session(1) as session:
        infeed = infeed_of(x, labels)
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
        rate = tf.placeholder(tf.float32, [])

        def body(x, labels):
            dropped = dropout(x, rate=0.2)
            logits = dropped @ tf.get_variable("w", [3, 2])
            accuracy, count = tf.metrics.accuracy(
                labels, tf.argmax(logits, 1, output_type=tf.int32)
            )
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
            update = tf.train.MomentumOptimizer(rate, 0.5, use_nesterov=True).minimize(losses)
            with tf.control_dependencies([update, count]):
                loss = tf.reduce_mean(losses)
            return outfeed.enqueue({"loss": loss, "accuracy": accuracy, "kept": dropped / x})

        program = compiled(lambda: ipu.loops.repeat(4, body, infeed_queue=infeed))
        session.run(infeed.initializer)
        initialize(session)
        (w,) = session.run(tf.trainable_variables())
        session.run(program, {rate: 0.1})
        seen, (trained,) = session.run([outfeed.dequeue(), tf.trainable_variables()])
    velocity, hits = 0, []
    for n in range(4):
        dropped = x[n] * (seen["kept"][n] != 0) / 0.8
        odds = np.exp(dropped @ w)
        odds /= odds.sum(1, keepdims=True)
        assert seen["loss"][n] == pytest.approx(-np.log(odds[range(6), labels[n]]).mean(), rel=1e-5)
        hits.append(np.mean(odds.argmax(1) == labels[n]))
        assert seen["accuracy"][n] == pytest.approx(np.mean(hits))
        gradient = dropped.T @ (odds - np.eye(2)[labels[n]])
        velocity = 0.5 * velocity + gradient
        w = w - 0.1 * (gradient + 0.5 * velocity)
    np.testing.assert_allclose(trained, w, atol=1e-5)


def test_dropout_follows_the_stream_without_compile():
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        dropped = dropout(tf.ones([64]), tf.placeholder_with_default(0.5, []))
    draws = []
    with ipu_session(1) as session:
        for seed in 1, 2, 1:
            ipu.utils.reset_ipu_seed(seed)
            draws.append(session.run(dropped).tolist())
    assert draws[0] == draws[2] != draws[1]
