import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue
from meshipu.ipu.pipelining_ops import OptimizerFunctionOutput, PipelineSchedule, pipeline
from tests.ipu.running import compiled, configure, devices_of, infeed_of, started, traced

RNG = np.random.default_rng(0)
A, B = (RNG.normal(size=shape).astype(np.float32) / 2 for shape in [(4, 5), (5, 5)])
XS, YS = (RNG.normal(size=(24, 3, 4)).astype(np.float32) for _ in range(2))


def weight(name, value):
    with tf.variable_scope("model", reuse=tf.AUTO_REUSE):
        return tf.get_variable(name, initializer=value)


# The first and the last stage share a matrix.
STAGES = [
    lambda rate, x, y: (rate, tf.tanh(x @ weight("a", A)), y),
    lambda rate, h, y: (rate, tf.tanh(h @ weight("b", B)), y),
    lambda rate, h, y: (rate, tf.reduce_sum((h @ tf.transpose(weight("a", A)) - y) ** 2)),
]


def descend(rate, loss):
    optimizer = tf.train.GradientDescentOptimizer(rate)
    return OptimizerFunctionOutput(ipu.optimizers.CrossReplicaOptimizer(optimizer), loss)


def by_hand(rounds, count, rate):
    """NumPy's losses and final weights, for `count` micro-batches in a round."""
    a, b, losses = A.astype(float), B.astype(float), []
    for x, y in zip(*(z[: rounds * count].reshape(rounds, -1, 4) for z in (XS, YS))):
        first = np.tanh(x @ a)
        second = np.tanh(first @ b)
        error = 2 * (second @ a.T - y)
        losses += list((error**2 / 4).reshape(count, -1).sum(1))
        inner = error @ a * (1 - second**2)
        da = error.T @ second + x.T @ (inner @ b.T * (1 - first**2))
        a, b = a - rate * da, b - rate * first.T @ inner
    return losses, a, b


def train(count, stages=STAGES, **options):
    infeed, outfeed = infeed_of(XS, YS), IPUOutfeedQueue()
    options = {"repeat_count": 2, "optimizer_function": descend, "inputs": 0.02} | options
    op = compiled(
        lambda: pipeline(stages, count, infeed_queue=infeed, outfeed_queue=outfeed, **options)
    )
    return op, infeed, outfeed.dequeue()


def check(session, entries, expected):
    np.testing.assert_allclose(session.run(entries)[1].ravel(), expected[0], rtol=1e-4)
    for variable, value in zip(tf.trainable_variables(), expected[1:], strict=True):
        np.testing.assert_allclose(session.run(variable), value, atol=1e-5)


@pytest.mark.parametrize("schedule", list(PipelineSchedule))
@pytest.mark.parametrize(
    ("mapping", "ipus", "recompute"), [(None, 4, False), ([0, 1, 0], 4, True), ([2, 0, 1], 3, True)]
)
def test_training_matches_numpy_for_any_count(schedule, mapping, ipus, recompute):
    count, replicas = tf.placeholder(tf.int32, []), 2 if mapping == [0, 1, 0] else 1
    op, infeed, entries = train(count, pipeline_schedule=schedule, device_mapping=mapping)
    configure(ipus, recompute)
    with started() as session:
        start = [infeed.initializer, tf.global_variables_initializer()]
        for micro_batches in (1, 2, 5):
            session.run(start)
            session.run(op, {count: micro_batches})
            check(session, entries, by_hand(2, micro_batches * replicas, 0.02 / replicas))


@pytest.mark.parametrize("method", ["mean", "Running_Mean"])
def test_reduction_methods(method):
    configure(4)
    op, infeed, entries = train(3, reduction_method=method)
    with started(infeed) as session:
        session.run(op)
        check(session, entries, by_hand(2, 3, 0.02 / 3))


@pytest.mark.parametrize(
    ("schedule", "first", "second"),
    [
        (PipelineSchedule.Grouped, "FFFBFBFBBB", "FBFBFBFBFB"),
        (PipelineSchedule.Interleaved, "FFBFBFBFBB", "FBFBFBFBFB"),
        (PipelineSchedule.Sequential, "FBFBFBFBFB", "FBFBFBFBFB"),
    ],
)
def test_each_device_follows_the_schedule(schedule, first, second):
    """Host calls in the forward and backward passes record the order."""
    events = []

    def stage(number):
        def note(phase, x):
            noted = tf.py_func(lambda _: events.append((number, phase)) or True, [x], tf.bool)
            with tf.control_dependencies([noted]):
                return tf.identity(x)

        watched = tf.custom_gradient(lambda x: (note("F", x), lambda g: note("B", g)))
        return lambda x: watched(x * tf.get_variable(f"w{number}", initializer=1.0))

    configure(2)
    op = compiled(
        lambda: pipeline(
            [stage(0), stage(1)],
            5,
            inputs=1.0,
            optimizer_function=lambda x: descend(0.1, x),
            outfeed_mask=[True],
            pipeline_schedule=schedule,
        )
    )
    started().run(op)
    assert ["".join(phase for n, phase in events if n == k) for k in (0, 1)] == [first, second]
    if schedule is PipelineSchedule.Sequential:
        assert events == [(0, "F"), (1, "F"), (1, "B"), (0, "B")] * 5


@pytest.mark.timeout(60)
@pytest.mark.parametrize("schedule", [PipelineSchedule.Grouped, PipelineSchedule.Interleaved])
def test_stages_work_at_the_same_time(schedule):
    """Stage 0 on micro-batch 1 and stage 1 on micro-batch 0 wait for each other."""
    both, met = threading.Barrier(2, timeout=20), []

    def meet(turn):
        def wait(x):
            if x == turn:
                met.append(both.wait())
            return x

        return lambda x: tf.py_func(wait, [x], x.dtype)

    configure(2)
    infeed, outfeed = infeed_of(np.arange(3)), IPUOutfeedQueue()
    options = {"infeed_queue": infeed, "outfeed_queue": outfeed, "pipeline_schedule": schedule}
    op = compiled(lambda: pipeline([meet(1), meet(0)], 3, **options))
    started(infeed).run(op)
    assert sorted(met) == [0, 1]


@pytest.mark.parametrize("recompute", [False, True])
def test_stages_run_on_their_devices_and_recomputation_repeats_the_forward_pass(recompute):
    configure(2, recompute)
    op, infeed, _ = train(4, device_mapping=[0, 1, 0], repeat_count=1)
    with started(infeed) as session:
        trace = traced(session, op)
    assert devices_of(trace, "Tanh") == dict.fromkeys(["CPU:0", "CPU:1"], 8 if recompute else 4)
    assert devices_of(trace, "TanhGrad") == {"CPU:0": 4, "CPU:1": 4}
    assert devices_of(trace, "ResourceApplyGradientDescent") == {"CPU:0": 1, "CPU:1": 1}


def test_side_effects_happen_once_and_dropout_repeats_under_recomputation():
    def run(schedule, recompute):
        with tf.Graph().as_default():
            tf.set_random_seed(3)
            configure(2, recompute)
            outfeed = IPUOutfeedQueue()

            def first(x, y):
                count = tf.get_variable("count", initializer=0, trainable=False).assign_add(1)
                tf.metrics.mean(x)
                hidden = tf.nn.dropout(tf.tanh(x @ weight("a", A)), rate=0.3)
                hidden = ipu.pipelining_ops.recomputation_checkpoint(hidden)
                return count, ipu.rand_ops.dropout(tf.tanh(hidden), 0.4)

            def second(count, hidden):
                return count, tf.reduce_sum((hidden @ weight("b", B)) ** 2)

            infeed = infeed_of(XS, YS)
            op = compiled(
                lambda: pipeline(
                    [first, second],
                    5,
                    repeat_count=2,
                    infeed_queue=infeed,
                    outfeed_queue=outfeed,
                    optimizer_function=lambda _, loss: descend(0.01, loss),
                    pipeline_schedule=schedule,
                )
            )
            with started(infeed) as session:
                session.run(op)
                return session.run([outfeed.dequeue(), tf.local_variables(), tf.global_variables()])

    expected = run(PipelineSchedule.Sequential, False)
    (counts, _), (total, seen), _ = expected
    assert counts.tolist() == list(range(1, 11)) and seen == XS[:10].size
    np.testing.assert_allclose(total, XS[:10].sum(), rtol=1e-5)
    for schedule in (PipelineSchedule.Grouped, PipelineSchedule.Interleaved):
        tf.nest.map_structure(np.testing.assert_array_equal, run(schedule, True), expected)


def scale(x):
    return x * tf.get_variable("w", initializer=2.0)


X = np.float32([1, 2, 3, 4])
TRAIN = {"optimizer_function": lambda *x: descend(0.0, tf.nest.flatten(x)[-1])}


@pytest.mark.parametrize(
    ("last", "options", "expected"),
    [
        (lambda x: {"y": x}, {}, {"y": 2 * X}),
        (lambda x: x, {}, [2 * X]),
        (lambda x: (x, -x), {}, [2 * X, -2 * X]),
        (lambda x: {"y": x}, TRAIN, [{"y": 2 * X}]),
        (lambda x: (x, -x), TRAIN | {"outfeed_mask": [True, False]}, [-2 * X]),
        (lambda x: (x, -x), TRAIN | {"outfeed_loss": True}, -2 * X),
        (
            lambda x: x,
            {"accumulate_outfeed": True, "reduction_method": "mean"},
            [np.float32([6, 14])],
        ),
        (
            lambda x: x,
            TRAIN | {"accumulate_outfeed": True, "accumulate_outfeed_dtype": tf.float64},
            [np.float64([6, 14])],
        ),
        (
            [lambda x: x + 1, lambda x: (x * x, x)],
            {"device_mapping": [0, [1, 0]]},
            [2 * X + 1, 4 * X * X, 2 * X],
        ),
    ],
)
def test_outfeed_forms(last, options, expected):
    configure(2)
    infeed, outfeed = infeed_of(X), IPUOutfeedQueue()
    queues = {"infeed_queue": infeed, "outfeed_queue": outfeed}
    op = compiled(lambda: pipeline([scale, last], 2, repeat_count=2, **queues, **options))
    with started(infeed) as session:
        session.run(op)
        got = session.run(outfeed.dequeue())
    tf.nest.map_structure(
        lambda x, y: np.testing.assert_array_equal(x, y, strict=True), got, expected
    )


def test_the_optimizer_gets_its_arguments_and_the_last_micro_batchs_values():
    configure(2)
    infeed, applied = infeed_of(X), IPUOutfeedQueue()
    step = tf.get_variable("step", initializer=0, trainable=False, use_resource=True)

    class Watching(tf.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs, global_step):
            ((gradient, w),) = pairs
            seen = applied.enqueue([gradient, self._learning_rate])
            narrow = [(tf.cast(gradient, w.dtype), w)]
            return tf.group(seen, super().apply_gradients(narrow, global_step))

    def optimize(x, y):
        return OptimizerFunctionOutput(Watching(x / 10), y, apply_gradients_args=(step,))

    op = compiled(
        lambda: pipeline(
            [lambda x: (x, scale(x)), lambda x, y: (x, y)],
            gradient_accumulation_dtype=tf.float64,
            repeat_count=2,
            infeed_queue=infeed,
            optimizer_function=optimize,
            outfeed_mask=[True, True],
            pipeline_depth=2,
        )
    )
    with started(infeed) as session:
        session.run(op)
        (gradients, rates), (steps, w) = session.run([applied.dequeue(), tf.global_variables()])
    np.testing.assert_array_equal(gradients, np.float64([3, 7]), strict=True)
    np.testing.assert_allclose([*rates, steps, w], [0.2, 0.4, 2, 2 - 0.6 - 2.8], rtol=1e-6)


def test_a_fed_count_of_zero_is_refused_and_changes_no_weight():
    def optimize(loss):
        return OptimizerFunctionOutput(tf.train.AdamOptimizer(0.5), loss)

    configure(2)
    count, stages = tf.placeholder(tf.int32, []), [lambda: weight("w", 1.0) * 1, tf.identity]
    train = compiled(
        lambda: pipeline(stages, count, optimizer_function=optimize, outfeed_mask=[True])
    )
    with started() as session:
        session.run(train, {count: 1})
        with pytest.raises(tf.errors.FailedPreconditionError, match="at least 1"):
            session.run(train, {count: 0})
        np.testing.assert_allclose(session.run(tf.trainable_variables()), [0.5], rtol=1e-5)


def test_a_round_that_runs_out_of_data_changes_no_weight():
    configure(4)
    op, infeed, _ = train(10, repeat_count=3)
    with started(infeed) as session:
        with pytest.raises(tf.errors.OutOfRangeError):
            session.run(op)
        got = session.run(tf.trainable_variables())
    for value, expected in zip(got, by_hand(2, 10, 0.02)[1:]):
        np.testing.assert_allclose(value, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gradient_accumulation_count": None}, ValueError, "count must be specified"),
        ({"gradient_accumulation_count": 0}, ValueError, "at least 1"),
        ({"computational_stages": [scale]}, ValueError, "at least two computational stages"),
        ({"computational_stages": [scale, lambda: 1]}, TypeError, "stage 1 cannot be called"),
        ({"device_mapping": 1}, TypeError, "needs to be a list or a tuple"),
        ({"device_mapping": [0]}, ValueError, "Each stage must be mapped to an IPU"),
        ({"device_mapping": [0, -1]}, ValueError, "whole number from 0 up"),
        ({"outfeed_queue": None}, ValueError, "no outfeed_queue has been provided"),
        ({"outfeed_loss": True}, ValueError, "An optimizer_function must be provided"),
        (TRAIN | {"outfeed_loss": True, "outfeed_mask": [True]}, ValueError, "Only one of"),
        ({"accumulate_outfeed": True, "outfeed_queue": None}, ValueError, "queue must be provided"),
        ({"accumulate_outfeed": True}, ValueError, "must be in IPUOutfeedMode ALL"),
        (TRAIN | {"outfeed_mask": [True, False]}, ValueError, "need to match in size"),
        ({"forward_propagation_stages_poplar_options": []}, ValueError, "a list or a tuple"),
        ({"reduction_method": "median"}, ValueError, "Cannot parse median"),
        ({"continuous_weight_updates": True}, NotImplementedError, "currently not supported"),
        ({"optimizer_function": lambda x: x}, TypeError, "must return OptimizerFunctionOutput"),
        ({"optimizer_function": lambda x: descend(0.1, 1)}, TypeError, "a TensorFlow Tensor"),
    ],
)
def test_mistakes_are_refused(options, error, message):
    usual = {
        "computational_stages": [scale, lambda x: x],
        "gradient_accumulation_count": 2,
        "inputs": [1.0],
        "outfeed_queue": IPUOutfeedQueue(IPUOutfeedMode.LAST),
    }
    with pytest.raises(error, match=message):
        compiled(lambda: pipeline(**usual | options))
