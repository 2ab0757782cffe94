"""Pipelines of scalars, whose results can be worked out by hand, and one against NumPy."""

import logging

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

from meshipu import ipu
from meshipu.ipu.ipu_pipeline_estimator import IPUPipelineEstimator
from meshipu.ipu.ipu_pipeline_estimator import IPUPipelineEstimatorSpec as Spec
from meshipu.ipu.ops.pipelining_ops import OptimizerFunctionOutput
from tests.ipu.estimators import support
from tests.ipu.estimators.support import START, Trace, batches, config, descend, input_of

FLAG = "count_gradient_accumulation_as_iterations"
# The lengths of a host call that, with 4 micro-batches, hold one weight update.
EITHER_READING = pytest.mark.parametrize("length", [1, 4], ids=["updates", "micro_batches"])


def pipeline(folder, length, stages, count, *, replicas=1, shards=2, run=None, **fields):
    def model_fn(mode):
        made = {name: x() if name == "inputs" else x for name, x in fields.items()}
        return Spec(mode, stages, count, **made)

    run = run or config(folder, length, replicas, shards)
    return IPUPipelineEstimator(model_fn, config=run)


def counting(stop, dtype=np.float32):
    return input_of(np.arange(stop, dtype=dtype)[:, np.newaxis])


def constant_pairs(count):
    return input_of(np.full(count, 1.5, np.float32), np.ones(count, np.float32))


def scale(name, start=1.0):
    return lambda x: tf.get_variable(name, initializer=start) * x


def scale_first(x, target):
    return scale("w", 2.0)(x), target


def descent(rate):
    return lambda loss: OptimizerFunctionOutput(tf.train.GradientDescentOptimizer(rate), loss)


def mean_and_loss(value, square):
    return {"mean": tf.metrics.mean(value), "loss": square}


@pytest.mark.parametrize(
    ("count", "length", "steps", "size", "mean", "loss"),
    [(6, 1, 2, 12, 5.5, 506 / 12), (3, 3, 3, 3, 1.0, 5 / 3)],
)
def test_three_stages_on_two_devices(tmp_path, count, length, steps, size, mean, loss):
    stages = [scale("a"), scale("b"), lambda x: (x, x * x)]
    estimator = pipeline(
        tmp_path, length, stages, count, device_mapping=[0, 1, 0], eval_metrics_fn=mean_and_loss
    )
    results = estimator.evaluate(counting(size), steps=steps)
    assert (results["mean"], results["loss"]) == (np.float32(mean), np.float32(loss))


@pytest.mark.parametrize(("length", "size"), [(1, 4), (2, 8), (4, 4), (8, 8)])
def test_the_global_step_can_be_an_input(tmp_path, length, size):
    estimator = pipeline(
        tmp_path,
        length,
        [lambda step, x, y: (step, *scale_first(x, y)), lambda step, x, y: (step, x + y)],
        4,
        inputs=lambda: [tf.cast(tf.train.get_global_step(), tf.float32)],
        optimizer_function=lambda step, loss: descent(0.1 - step / 1000)(loss),
        eval_metrics_fn=lambda step, loss: {"seen": tf.metrics.mean(step), "loss": loss},
    )
    w = 2.0
    for call in range(2):
        estimator.train(constant_pairs(size), steps=length)
        w -= (0.1 - call * length / 1000) * 1.5 * size
        assert estimator.get_variable_value("global_step") == (call + 1) * length
        assert estimator.get_variable_value("w") == pytest.approx(w, abs=1e-5)
    assert estimator.evaluate(constant_pairs(size), steps=length)["seen"] == 2 * length


@pytest.mark.parametrize("last", [lambda x: [x, x * x], lambda x: {"square": x * x, "value": x}])
@pytest.mark.parametrize(
    ("count", "length", "size", "expected"), [(4, 1, 8, (3.5, 17.5)), (2, 2, 2, (0.5, 0.5))]
)
def test_metrics_take_a_list_by_position_and_a_dict_by_name(
    tmp_path, last, count, length, size, expected
):
    estimator = pipeline(tmp_path, length, [scale("a"), last], count, eval_metrics_fn=mean_and_loss)
    results = estimator.evaluate(counting(size), steps=2)
    assert (results["mean"], results["loss"]) == expected


@pytest.mark.parametrize("counts_micro_batches", [None, True, False])
def test_a_pipeline_needs_its_stages_and_an_optimizer(tmp_path, counts_micro_batches):
    data, flag = (
        lambda: tf.data.Dataset.from_tensor_slices(([0], [0])),
        {FLAG: counts_micro_batches},
    )
    complaint = "This pipeline requires 0 devices, but `IPURunConfig.num_shards` was set to 2"
    with pytest.raises(ValueError, match=complaint):
        pipeline(tmp_path, 1, [], 1, optimizer_function=lambda: None, **flag).train(data, steps=1)
    with pytest.raises(ValueError, match="must contain `optimizer_function` when training"):
        pipeline(tmp_path, 1, [lambda *x: x, tf.add], 1, **flag).train(data, steps=1)


@EITHER_READING
def test_a_prediction_is_one_tensor(tmp_path, length):
    estimator = pipeline(tmp_path, length, [scale("w", 1), lambda x: (x * x, x)], 4)
    with pytest.raises(ValueError, match="must return exactly one prediction tensor"):
        next(estimator.predict(input_of(np.int32([0]))))


@EITHER_READING
def test_metrics_include_the_loss(tmp_path, length):
    def evaluate(metrics):
        stages = [tf.square, lambda x: x + x]
        estimator = pipeline(tmp_path, length, stages, 4, eval_metrics_fn=metrics)
        estimator.evaluate(input_of(np.int32([0])), steps=length)

    with pytest.raises(KeyError, match="must contain 'loss'"):
        evaluate(lambda x: {"x": tf.metrics.mean(x)})
    with pytest.raises(TypeError, match="must return a dict"):
        evaluate(lambda x: x)


@pytest.mark.parametrize("micro_batches", [False, True])
@pytest.mark.parametrize(("count", "updates"), [(4, 1), (4, 2), (8, 1), (8, 2)])
def test_predictions_of_an_integer_model(tmp_path, count, updates, micro_batches):
    size = count * updates
    length = size if micro_batches else updates
    estimator = pipeline(tmp_path, length, [scale("w", 1), tf.square], count)
    predictions = estimator.predict(counting(size, np.int32), num_predictions=size)
    assert list(predictions) == [n * n for n in range(size)]


@pytest.mark.parametrize("micro_batches", [False, True])
@pytest.mark.parametrize(
    ("count", "updates", "weights", "losses"),
    [
        (4, 1, [-1, -4], [4, -0.5]),
        (4, 2, [-4, -10], [1.75, -7.25]),
        (8, 1, [-4, -10], [4, -5]),
        (8, 2, [-10, -22], [-0.5, -18.5]),
    ],
)
def test_training_sums_gradients(tmp_path, count, updates, weights, losses, micro_batches):
    length = count * updates if micro_batches else updates
    stages = [scale_first, tf.add]
    estimator = pipeline(tmp_path, length, stages, count, optimizer_function=descent(0.5))
    for call, w in enumerate(weights, 1):
        estimator.train(constant_pairs(count * updates), steps=length)
        assert estimator.get_variable_value("w") == w
        assert estimator.get_variable_value("global_step") == call * length
    assert support.summaries(tmp_path) == dict(zip([length, 2 * length], losses))
    assert len(list(tmp_path.glob("*tfevents*"))) == 1


@pytest.mark.parametrize(
    ("flag", "legacy", "updates"),
    [(None, False, 1), (None, True, 2), (True, True, 1), (False, True, 2)],
)
def test_the_flag_decides_when_both_readings_fit(tmp_path, caplog, flag, legacy, updates):
    run = config(tmp_path, 2, shards=2, legacy=legacy)
    fields = {"optimizer_function": descent(0.5), FLAG: flag}
    estimator = pipeline(tmp_path, 2, [scale_first, tf.add], 2, run=run, **fields)
    with caplog.at_level(logging.INFO, "meshipu"):
        estimator.train(constant_pairs(8), steps=2)
    assert estimator.get_variable_value("w") == 2 - 1.5 * updates
    [said] = [record for record in caplog.records if "iterations_per_loop=2" in record.message]
    assert said.levelno == logging.INFO
    assert ("count weight updates" in said.message) == (updates == 2)


@pytest.mark.parametrize(
    ("length", "fields", "complaint"),
    [
        (2, {FLAG: True}, r"\(got 2\) cannot be less than `gradient_accumulation_count` \(got 4\)"),
        (6, {FLAG: True}, r"\(got 6\) must be divisible by `gradient_accumulation_count`"),
        (4, {"accumulate_outfeed": True}, "`accumulate_outfeed` pipeline keyword argument cannot"),
        (4, {"pipeline_depth": 2}, "must contain `gradient_accumulation_count`"),
        (4, {"device_mapping": [0, 0]}, "This pipeline requires 1 devices"),
        (4, {"device_mapping": [0, 2]}, "Number the devices from 0"),
    ],
)
def test_wrong_specs_are_refused(tmp_path, length, fields, complaint):
    with pytest.raises(ValueError, match=complaint):
        next(pipeline(tmp_path, length, [tf.abs, tf.abs], 4, **fields).predict(counting(8)))


def test_wrong_model_functions_are_refused(tmp_path):
    run = config(tmp_path, shards=2)
    with pytest.raises(ValueError, match="must not have `features` or `labels` arguments"):
        IPUPipelineEstimator(lambda features, mode: None, config=run)
    with pytest.raises(TypeError, match="must return `IPUPipelineEstimatorSpec`"):
        IPUPipelineEstimator(lambda mode: None, config=run).evaluate(counting(1))
    with pytest.raises(ValueError, match="must contain `eval_metrics_fn` when evaluating"):
        pipeline(tmp_path, 1, [tf.abs, tf.abs], 1).evaluate(counting(1))


def regression(mode, params):
    def first(x, target=None):
        x = ipu.rand_ops.dropout(x, rate=0.4) if params.get("dropout") else x
        y = tf.linalg.matvec(x, tf.get_variable("w", initializer=START))
        return y if target is None else (y, target)

    def second(y, target=None):
        return {"y": y} if target is None else tf.reduce_mean(tf.square(y - target))

    def optimizer_function(loss):
        inner = tf.train.GradientDescentOptimizer(support.RATE)
        return OptimizerFunctionOutput(ipu.optimizers.CrossReplicaOptimizer(inner), loss)

    return Spec(
        mode,
        [first, second],
        pipeline_depth=3,
        eval_metrics_fn=lambda losses: {"loss": losses},
        optimizer_function=optimizer_function,
        reduction_method="mean",
    )


def test_replicas_of_a_pipeline_use_up_a_finite_input(tmp_path):
    x, y = batches(23)
    trace = Trace()
    estimator = IPUPipelineEstimator(regression, config=config(tmp_path, 6, 2, 2))
    estimator.train(input_of(x, y), hooks=[trace])
    w, _ = descend(x, y, together=6)
    assert estimator.get_variable_value("global_step") == 9
    assert_allclose(estimator.get_variable_value("w"), w, rtol=1e-5)
    assert trace.devices_of("MatMul") == {"CPU:0", "CPU:2"}
    assert trace.devices_of("Square") == {"CPU:1", "CPU:3"}

    loss = estimator.evaluate(input_of(x, y))["loss"]
    assert loss == pytest.approx(np.mean((x @ w - y) ** 2), rel=1e-5)
    assert_allclose([row["y"] for row in estimator.predict(input_of(x))], x @ w, atol=1e-5)
    served = tf.saved_model.load_v2(estimator.export_saved_model(tmp_path / "export"))
    result = served.signatures["serving_default"](tf.constant(x[:, 0]))
    assert_allclose(result["y"], x[:, 0] @ w, atol=1e-5)


@pytest.mark.parametrize("length", [2, 6], ids=["updates", "micro_batches"])
def test_a_resumed_pipeline_equals_an_undisturbed_one_with_dropout(tmp_path, length):
    def train(name, calls):
        run = config(tmp_path / name, length, shards=2, tf_random_seed=3)
        estimator = IPUPipelineEstimator(regression, None, run, {"dropout": True})
        estimator.train(input_of(*batches(7), repeat=True), max_steps=calls * length)
        return estimator.get_variable_value("w")

    train("stopped", 1)
    assert_array_equal(train("stopped", 3), train("whole", 3))
