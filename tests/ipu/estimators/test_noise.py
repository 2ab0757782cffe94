import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from meshipu import ipu
from tests.ipu.estimators.support import config, input_of

DRAWS = {
    "normal": lambda: tf.random.normal([2, 5]),
    "bounded": lambda: tf.raw_ops.ParameterizedTruncatedNormal(
        shape=[2, 5], means=[0.0, 9.0], stdevs=1.0, minvals=[-1.0, 8.0], maxvals=[1.0, 10.0], seed=1
    ),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_each_call_of_train_draws_new_noise(tmp_path, kind):
    def model_fn(features, mode):
        noise = tf.get_variable("noise", [2, 5])
        return tf.estimator.EstimatorSpec(
            mode, loss=tf.reduce_sum(features), train_op=noise.assign(DRAWS[kind]()).op
        )

    estimator = ipu.ipu_estimator.IPUEstimator(model_fn, config=config(tmp_path, tf_random_seed=0))
    input_fn = input_of(np.ones((1, 1), np.float32), repeat=True)
    first, second = (
        estimator.train(input_fn, max_steps=step).get_variable_value("noise") for step in (1, 2)
    )
    assert (first != second).all()
    if kind == "bounded":
        assert (np.abs(first - [[0], [9]]) <= 1).all()
