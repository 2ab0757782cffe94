import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose

from meshipu import ipu
from meshipu.ipu.ipu_estimator import IPUEstimator, IPUEstimatorSpec
from tests.ipu.estimators.support import START, batches, config, descend, input_of, regression

CLOSE = {"rtol": 1e-5, "atol": 1e-6}


@pytest.mark.parametrize(("count", "replicas"), [(7, 1), (11, 4), (1, 2)])
def test_evaluation_counts_each_batch_of_a_finite_input_once(tmp_path, count, replicas):
    x, y = batches(count)
    results = IPUEstimator(regression, config=config(tmp_path, 2, replicas)).evaluate(
        input_of(x, y)
    )
    errors = x @ START - y
    expected = {"loss": np.mean(errors**2), "mae": np.abs(errors).mean(), "global_step": 0}
    assert results == pytest.approx(expected, rel=1e-5)


def test_a_metric_of_the_device_is_averaged_over_replicas_and_one_of_the_host_is_exact(tmp_path):
    x, y = (a.reshape(7, -1)[:, :2] for a in batches(7))
    shapes = []

    def metrics(first, second):
        note = tf.numpy_function(lambda a: shapes.append(a.shape), [first], [])
        with tf.control_dependencies([note]):
            first = tf.identity(first)
        return {"rmse": tf.metrics.root_mean_squared_error(first, second)}

    def model_fn(features, labels, mode, params):
        loss = tf.cast(tf.train.get_global_step(), tf.float32)
        if params["on_host"]:
            tensors = {"second": labels, "first": features}
            return IPUEstimatorSpec(mode, loss=loss, eval_metrics=(metrics, tensors))
        keras = tf.keras.metrics.Mean()
        keras.update_state(labels)
        ops = {"rmse": tf.metrics.root_mean_squared_error(features, labels), "mean": keras}
        return IPUEstimatorSpec(mode, loss=loss, eval_metric_ops=ops)

    def evaluate(on_host, steps):
        estimator = IPUEstimator(model_fn, None, config(tmp_path, 2, 2), {"on_host": on_host})
        return estimator.evaluate(input_of(x, y, repeat=bool(steps)), steps)

    squares = (x - y) ** 2
    exact = evaluate(True, None)
    assert exact["rmse"] == pytest.approx(squares.mean() ** 0.5, rel=1e-5)
    assert shapes == [(2, 2, 2), (3, 1, 2)]
    # The step that the model sees advances, and the one that is reported does not.
    assert (exact["loss"], exact["global_step"]) == (pytest.approx(2 * 3 / 7), 0)
    averaged = evaluate(False, 2)
    each = [squares[replica:4:2].mean() ** 0.5 for replica in range(2)]
    assert averaged["rmse"] == pytest.approx(np.mean(each), rel=1e-5)
    assert averaged["mean"] == pytest.approx(y[:4].mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("replicas", "single", "shapes"),
    [
        (1, True, [()] * 14),
        (1, False, [(2,)] * 7),
        (2, True, [(2,)] * 7),
        (2, False, [(2, 2)] * 3 + [(1, 2)]),
    ],
)
def test_every_prediction_comes_once_and_in_order(tmp_path, replicas, single, shapes):
    x, y = batches(7)
    estimator = IPUEstimator(regression, config=config(tmp_path, 3, replicas))
    rows = list(estimator.predict(input_of(x, y), ["y"], yield_single_examples=single))
    assert [{name: a.shape for name, a in row.items()} for row in rows] == [
        {"y": s} for s in shapes
    ]
    assert_allclose(
        np.concatenate([row["y"].ravel() for row in rows]), (x @ START).ravel(), **CLOSE
    )


def test_predictions_are_lazy_and_can_be_limited(tmp_path):
    read = []

    def input_fn():
        def endless():
            while True:
                read.append(len(read))
                yield {"n": np.int64([read[-1]])}

        return tf.data.Dataset.from_generator(endless, {"n": tf.int64}, {"n": [1]})

    def model_fn(features, mode):
        return IPUEstimatorSpec(mode, predictions=features["n"] * 3)

    estimator = IPUEstimator(model_fn, config=config(tmp_path, 2))
    assert list(estimator.predict(input_fn, num_predictions=5)) == [0, 3, 6, 9, 12]
    assert len(read) < 20


def test_a_repeat_that_runs_dry_is_not_taken_for_the_end(tmp_path):
    once = iter(batches(3)[0])

    def input_fn():
        return tf.data.Dataset.from_generator(lambda: once, tf.float32, [2, 3]).repeat()

    with pytest.raises(tf.errors.FailedPreconditionError):
        list(IPUEstimator(regression, config=config(tmp_path, 2)).predict(input_fn))


def test_batch_sizes_are_shared_among_the_replicas(tmp_path):
    x, y = (np.concatenate(a) for a in batches(6))

    def input_fn(params):
        return input_of(x, y)().batch(params["batch_size"], drop_remainder=True)

    def model_fn(features, labels, mode, params):
        assert features.shape[0] == params["batch_size"] == {"train": 3, "infer": 2}[mode]
        return regression(features, labels, mode, params)

    run = config(tmp_path, 1, 2)
    estimator = IPUEstimator(model_fn, config=run, train_batch_size=6, predict_batch_size=4)
    w, _ = descend(x.reshape(2, 6, 3), y.reshape(2, 6))
    predicted = np.concatenate([row["y"] for row in estimator.train(input_fn).predict(input_fn)])
    assert_allclose(predicted, x @ w, **CLOSE)


def test_all_modes_work_where_variables_are_references_by_default(tmp_path):
    x, y = batches(4)
    w, _ = descend(x, y, together=2)
    tf.disable_resource_variables()
    try:
        estimator = IPUEstimator(regression, config=config(tmp_path, 2, 2)).train(input_of(x, y))
        loss = estimator.evaluate(input_of(x, y))["loss"]
        predicted = [row["y"] for row in estimator.predict(input_of(x))]
    finally:
        tf.enable_resource_variables()
    assert loss == pytest.approx(np.mean((x @ w - y) ** 2), rel=1e-5)
    assert_allclose(predicted, x @ w, **CLOSE)


def test_an_export_serves_any_batch_size_without_an_ipu_device(tmp_path):
    def model_fn(features, labels, mode):
        with ipu.scopes.ipu_scope("/device:IPU:0"), ipu.scopes.ipu_shard(1):
            return regression(features, labels, mode, {})

    x, y = batches(4)
    estimator = IPUEstimator(model_fn, config=config(tmp_path, 2, 2, 2)).train(input_of(x, y))
    served = tf.saved_model.load_v2(estimator.export_saved_model(tmp_path / "export"))
    rows = np.concatenate(x)[:5]
    result = served.signatures["serving_default"](tf.constant(rows))
    assert_allclose(result["y"], rows @ descend(x, y, together=2)[0], **CLOSE)
