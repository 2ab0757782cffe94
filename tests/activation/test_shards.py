"""Data-parallel TPU programs step as their shards would, whatever their loss."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf

assert mtf, "This brings `tf.estimator` back."

pytestmark = pytest.mark.usefixtures("active")

api = tf.estimator.tpu
Feeding = api.InputPipelineConfig
X = np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)
SHARDS = np.split(X, 4)


def data(params):
    return tf.data.Dataset.from_tensor_slices(X).batch(params["batch_size"], drop_remainder=True)


def step(folder, loss_of, feeding=Feeding.PER_HOST_V1, batch=12, noted=None, **options):
    """One step of gradient descent from zero, at a rate of 1. Returns the estimator."""

    def model_fn(features, mode, params):
        assert features.shape[0] == params["batch_size"]
        w = tf.get_variable("w", [3], initializer=tf.zeros_initializer())
        loss = loss_of(features, w)
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(1.0), **options)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            train_op = optimizer.minimize(loss, tf.train.get_global_step())
        call = (lambda x: [tf.py_func(noted, [x], [])], [features]) if noted else None
        return api.TPUEstimatorSpec(mode, loss=loss, train_op=train_op, host_call=call)

    shards = api.TPUConfig(num_shards=4, per_host_input_for_training=feeding)
    config = api.RunConfig(shards, model_dir=str(folder))
    return api.TPUEstimator(model_fn, config=config, train_batch_size=batch).train(data, steps=1)


def summed(x, w):
    return tf.reduce_sum(x * w)


def in_a_loop(x, w):
    body = lambda n, total: (n + 1, total + tf.reduce_sum(x[n] * w))  # noqa: E731
    return tf.while_loop(lambda n, _: n < x.shape[0], body, (0, 0.0))[1]


def centred_over_shards(x, w):
    mean = tf.tpu.cross_replica_sum(tf.reduce_mean(x + w, 0)) / 4
    return tf.reduce_sum(tf.square(x - mean) * x)


CASES = {
    "sum": (summed, {}, X.sum(0) / 4),
    "sum, a batch for each shard": (summed, {"feeding": Feeding.PER_HOST_V2}, X.sum(0) / 4),
    "sum, the whole batch for each": (summed, {"feeding": Feeding.BROADCAST}, X.sum(0)),
    "mean": (lambda x, w: summed(x, w) / 3, {}, X.mean(0)),
    "summed over shards": (summed, {"reduction": tf.losses.Reduction.SUM}, X.sum(0)),
    "groups": (summed, {"group_assignment": [[0, 3], [1, 2]]}, (SHARDS[0] + SHARDS[3]).sum(0) / 2),
    "each shard's own maximum": (
        lambda x, w: summed(tf.reduce_max(x, 0), w),
        {},
        np.mean([x.max(0) for x in SHARDS], 0),
    ),
    "a loop": (in_a_loop, {}, X.sum(0) / 4),
    "a sum in the model": (centred_over_shards, {}, (-2 * (X - X.mean(0)) * X).sum(0) / 4),
}


@pytest.mark.parametrize("case", CASES)
def test_the_step_is_that_of_four_shards(case, tmp_path):
    loss_of, options, gradient = CASES[case]
    w = step(tmp_path, loss_of, **options).get_variable_value("w")
    np.testing.assert_allclose(w, -gradient, rtol=1e-5, atol=1e-6)


def test_old_style_loops_and_variables_are_copied_too(tmp_path):
    def loss_of(x, w):
        return in_a_loop(x, tf.get_variable("v", [3], use_resource=False) + w)

    tf.disable_control_flow_v2()
    try:
        w = step(tmp_path, loss_of).get_variable_value("w")
    finally:
        tf.enable_control_flow_v2()
    np.testing.assert_allclose(w, -X.sum(0) / 4, rtol=1e-5)


def test_the_first_shards_statistics_are_kept_and_the_host_sees_every_example(tmp_path):
    def loss_of(x, w):
        mean = tf.get_variable("mean", [3], initializer=tf.zeros_initializer(), trainable=False)
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, tf.assign_add(mean, tf.reduce_mean(x, 0)))
        return summed(x, w)

    seen = []
    mean = step(tmp_path, loss_of, noted=lambda x: seen.append(x.copy())).get_variable_value("mean")
    np.testing.assert_allclose(mean, SHARDS[0].mean(0), rtol=1e-5)
    np.testing.assert_array_equal(seen, [X])


def test_each_shard_draws_its_own_numbers(tmp_path):
    def loss_of(x, w):
        noise = tf.random.normal([3])
        return summed(noise - tf.tpu.cross_replica_sum(noise) / 4, w) * noise[0]

    assert np.abs(step(tmp_path, loss_of).get_variable_value("w")[0]) > 1e-4


def test_a_batch_that_the_shards_cannot_share_is_refused(tmp_path):
    with pytest.raises(meshipu.UserError, match=r"4 shards cannot share.*such as 12"):
        step(tmp_path, summed, batch=10)
