import pytest
import tensorflow.compat.v1 as tf

from meshipu import checkpoint, ipu
from tests.ipu.estimators.support import batches, config, input_of


def test_random_weights_are_not_evaluated_or_used_to_predict(tmp_path):
    def model_fn(features, mode):
        y = tf.linalg.matvec(features, tf.get_variable("w", [3]))
        metrics = {"mean": tf.metrics.mean(y)}
        return tf.estimator.EstimatorSpec(mode, y, tf.reduce_sum(y), eval_metric_ops=metrics)

    estimator = ipu.ipu_estimator.IPUEstimator(model_fn, config=config(tmp_path))
    input_fn = input_of(batches(2)[0])
    with pytest.raises(checkpoint.CheckpointError, match="untrained"):
        estimator.evaluate(input_fn)
    with pytest.raises(checkpoint.CheckpointError, match="untrained"):
        next(estimator.predict(input_fn))
