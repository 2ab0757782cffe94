import logging

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from numpy.testing import assert_allclose, assert_array_equal

from meshipu import NonFiniteError, ipu
from meshipu.ipu.ipu_estimator import IPUEstimator, IPUEstimatorSpec
from tests.ipu.estimators import support
from tests.ipu.estimators.support import Trace, batches, config, descend, input_of, regression

CLOSE = {"rtol": 1e-5, "atol": 1e-6}


def test_replicas_run_on_devices_of_their_own_and_match_one_large_batch(tmp_path):
    x, y = batches(12)
    estimator = IPUEstimator(regression, config=config(tmp_path, 3, 2, save_summary_steps=2))
    trace = Trace()
    estimator.train(input_of(x, y, repeat=True), steps=6, hooks=[trace])
    w, losses = descend(x, y, together=2)
    assert_allclose(estimator.get_variable_value("w"), w, **CLOSE)
    assert estimator.get_variable_value("global_step") == 6
    expected = {3: losses[:3].mean(), 6: losses[3:].mean()}
    assert support.summaries(tmp_path) == pytest.approx(expected, rel=1e-5)
    assert trace.calls == 2
    assert trace.devices_of("MatMul") == {"CPU:0", "CPU:1"}


@pytest.mark.parametrize(
    ("count", "accumulate", "steps"), [(11, None, 5), (15, 2, 6)], ids=["plain", "accumulated"]
)
def test_training_takes_every_whole_update_of_a_finite_input(
    tmp_path, caplog, count, accumulate, steps
):
    x, y = batches(count)
    estimator = IPUEstimator(regression, None, config(tmp_path, 4, 2), {"accumulate": accumulate})
    estimator.train(input_of(x, y))
    assert estimator.get_variable_value("global_step") == steps
    w, _ = descend(x, y, together=2 * (accumulate or 1))
    assert_allclose(estimator.get_variable_value("w"), w, **CLOSE)
    assert f"last batches ({count - 2 * steps})" in caplog.text


def test_steps_reads_the_input_from_its_start_and_max_steps_goes_on(tmp_path):
    x, y = batches(5)
    estimator = IPUEstimator(regression, config=config(tmp_path, 2))
    estimator.train(input_of(x, y), steps=2).train(input_of(x, y), steps=2)
    estimator.train(input_of(x, y), max_steps=6)
    order = [0, 1, 0, 1, 2, 3]
    assert_allclose(estimator.get_variable_value("w"), descend(x[order], y[order])[0], **CLOSE)


@pytest.mark.parametrize("passes", [1, -1])
def test_an_input_that_takes_the_step_is_not_skipped_as_well(tmp_path, passes):
    x, y = batches(6)
    estimator = IPUEstimator(regression, config=config(tmp_path, 2))
    for last in (2, 4):
        estimator.train(lambda step: input_of(x, y)().repeat(passes).skip(step), max_steps=last)
    assert_allclose(estimator.get_variable_value("w"), descend(x[:4], y[:4])[0], **CLOSE)


@pytest.mark.parametrize("generated", [False, True])
def test_max_steps_reads_another_input_from_its_start(tmp_path, generated):
    def reading(x, y):
        spec = tf.TensorSpec(x.shape[1:]), tf.TensorSpec(y.shape[1:])

        def generator():
            return tf.data.Dataset.from_generator(lambda: zip(x, y), output_signature=spec)

        return generator if generated else input_of(x, y)

    first, second = batches(5), batches(4)
    estimator = IPUEstimator(regression, config=config(tmp_path, 2))
    estimator.train(reading(*first), max_steps=2).train(reading(*second), max_steps=4)
    estimator.train(reading(*second), max_steps=6)
    x, y = (np.concatenate([a[:2], b]) for a, b in zip(first, second))
    assert_allclose(estimator.get_variable_value("w"), descend(x, y)[0], **CLOSE)


@pytest.mark.parametrize("endless", [True, False])
def test_a_resumed_run_equals_an_undisturbed_one_with_dropout(tmp_path, endless):
    x, y = batches(13)

    def input_fn():
        return input_of(x, y)().shuffle(13).repeat(-1 if endless else 1)

    def train(name, last_step, **seed):
        run = config(tmp_path / name, 2, 2, **seed)
        estimator = IPUEstimator(regression, None, run, {"dropout": True})
        return estimator.train(input_fn, max_steps=last_step).get_variable_value("w")

    train("stopped", 2, tf_random_seed=5)
    assert_array_equal(train("stopped", 6), train("whole", 6, tf_random_seed=5))


def test_each_step_and_replica_draws_its_own_numbers(tmp_path):
    drawn = []

    def model_fn(features, mode):
        noise = tf.random.uniform([])
        report = (lambda x: tf.numpy_function(drawn.append, [x], []), [noise])
        return IPUEstimatorSpec(mode, None, tf.identity(noise), meet(noise), host_call=report)

    def meet(x):
        return tf.group(ipu.cross_replica_ops.cross_replica_sum(x))

    estimator = IPUEstimator(model_fn, config=config(tmp_path, 1, 2))
    for _ in range(2):
        estimator.train(input_of(batches(4)[0]), steps=2)
    assert np.shape(drawn) == (4, 2)
    assert len(np.unique(drawn)) == 8
    # With one iteration in a host call, the loss is the first replica's.
    assert support.summaries(tmp_path)[4] == drawn[-1][0]


def test_the_model_sees_one_step_for_a_whole_host_call(tmp_path, caplog):
    hook = ipu.ipu_session_run_hooks.IPULoggingTensorHook
    every = hook(
        1, formatter=lambda v: f"saw {v['step'].tolist()}", logging_mode=hook.LoggingMode.ALL
    )
    last = hook(at_end=True)

    def model_fn(features, mode):
        tf.summary.scalar("feature", features)
        tf.cond(features > 0, lambda: tf.summary.scalar("branch", features), lambda: "")
        logs = every.log({"step": tf.train.get_global_step()}), last.log({"x": features})
        return tf.estimator.EstimatorSpec(
            mode, None, features, tf.group(logs), training_hooks=[last]
        )

    estimator = IPUEstimator(model_fn, config=config(tmp_path, 2))
    with caplog.at_level(logging.INFO, "tensorflow"):
        estimator.train(input_of(np.float32([1, 2, 4, 8])), steps=4, hooks=[every])
    logged = [line for line in caplog.messages if line.startswith(("saw", "x ="))]
    assert logged == ["saw [0, 0]", "saw [2, 2]", "x = 8.0"]
    assert support.summaries(tmp_path, "feature") == {4: 6.0}
    assert "cannot leave the program: branch." in caplog.text


def test_a_run_that_diverges_or_meets_a_bad_batch_keeps_a_checkpoint_true_to_its_step(tmp_path):
    x, y = batches(6)
    x[3, 0, 0] = np.nan

    def checked(repeat):
        dataset = input_of(x, y, repeat=repeat)()
        return dataset.map(lambda x, y: (tf.debugging.check_numerics(x, "bad batch"), y))

    estimator = IPUEstimator(regression, config=config(tmp_path, 2))
    with pytest.raises(NonFiniteError):
        estimator.train(input_of(x, y), steps=6)
    for repeat, step in (True, 0), (False, 2):
        with pytest.raises(tf.errors.InvalidArgumentError, match="bad batch"):
            estimator.train(lambda: checked(repeat), steps=6)  # noqa: B023
        assert estimator.get_variable_value("global_step") == step
        assert_allclose(estimator.get_variable_value("w"), descend(x[:step], y[:step])[0], **CLOSE)


def test_the_seed_fixes_the_weights_of_keras_layers(tmp_path):
    def model_fn(features, labels, mode):
        loss = tf.reduce_mean(tf.square(tf.keras.layers.Dense(1)(features)[:, 0] - labels))
        update = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        return tf.estimator.EstimatorSpec(mode, None, loss, update)

    def kernel(name, seed):
        estimator = IPUEstimator(model_fn, config=config(tmp_path / name, tf_random_seed=seed))
        return estimator.train(input_of(*batches(1))).get_variable_value("dense/kernel").tolist()

    assert kernel("a", 1) == kernel("b", 1) != kernel("c", 2)


def test_one_dense_layer_is_cut_four_ways(tmp_path):
    x, y = batches(10, width=5)
    start = np.linspace(-1, 1, 5, dtype=np.float32)

    def model_fn(features, labels, mode):
        with tf.variable_scope("net", use_resource=True):
            initializer = tf.constant_initializer(start)
            out = tf.layers.Dense(1, kernel_initializer=initializer, name="only")(features)
        loss = tf.losses.mean_squared_error(labels[:, None], out)
        optimizer = ipu.optimizers.ShardedOptimizer(tf.train.GradientDescentOptimizer(support.RATE))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    trace = Trace()
    run = config(tmp_path, 2, shards=4, autosharding=True, legacy=True)
    estimator = IPUEstimator(model_fn, config=run).train(input_of(x, y), steps=10, hooks=[trace])
    with_ones = np.concatenate([x, np.ones((10, 2, 1))], axis=2)
    w, _ = descend(with_ones, y, w=np.append(start, 0))
    assert_allclose(estimator.get_variable_value("net/only/kernel")[:, 0], w[:5], **CLOSE)
    assert_allclose(estimator.get_variable_value("net/only/bias"), w[5:], **CLOSE)
    assert trace.devices_of("SquaredDifference") != trace.devices_of("MatMul") == {"CPU:0"}
    assert trace.devices_of("") == {f"CPU:{n}" for n in range(4)}


def test_two_replicas_of_two_shards(tmp_path):
    x, y = batches(20, width=5)
    a, b = np.linspace(-1, 1, 5), 0.7

    def model_fn(features, labels, mode):
        out = features
        for shard, (name, value) in enumerate({"a": a, "b": b}.items()):
            with ipu.scopes.ipu_shard(shard):
                start = tf.constant_initializer(value)
                out = tf.layers.Dense(1, None, False, start, name=name)(out)
                loss = tf.losses.mean_squared_error(labels[:, None], out)
        optimizer = ipu.optimizers.ShardedOptimizer(tf.train.GradientDescentOptimizer(0.1))
        update = ipu.optimizers.CrossReplicaOptimizer(optimizer).minimize(loss)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=update)

    trace = Trace()
    estimator = IPUEstimator(model_fn, config=config(tmp_path, 2, 2, 2))
    estimator.train(input_of(x, y), steps=10, hooks=[trace])
    for inputs, targets in zip(x.reshape(10, 4, 5), y.reshape(10, 4)):
        slopes = 0.1 * 2 * (inputs @ a * b - targets) / 4
        a, b = a - b * slopes @ inputs, b - slopes @ (inputs @ a)
    assert_allclose(estimator.get_variable_value("a/kernel")[:, 0], a, **CLOSE)
    assert_allclose(estimator.get_variable_value("b/kernel"), [[b]], **CLOSE)
    assert trace.devices_of("MatMul") == {f"CPU:{n}" for n in range(4)}


def test_idle_shards_do_not_turn_into_replicas(tmp_path, caplog):
    x, y = batches(4)
    estimator = IPUEstimator(regression, config=config(tmp_path, 2, shards=2))
    estimator.train(input_of(x, y), steps=4)
    assert_allclose(estimator.get_variable_value("w"), descend(x, y)[0], **CLOSE)
    assert "only 1 of its 2 shards" in caplog.text
