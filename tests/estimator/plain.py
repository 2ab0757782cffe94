"""A model function of plain TensorFlow that tells what it was fed, under any kind of Estimator."""

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import checkpoint, mtf

assert mtf, "This brings `tf.estimator` back."


def fed(folder, input_fn, *, kind=None, config=None, extra=None, wire=None, **until):
    """Trains, and returns the first entry of each batch, or else of `extra(features)`."""
    seen = []

    def model_fn(features, mode):
        total = tf.get_variable("total", [], initializer=tf.zeros_initializer())
        value = tf.cast(tf.reshape(extra(features) if extra else features, [-1])[0], tf.float32)
        noted = tf.py_func(lambda x: seen.append(x.item()) or x, [value], tf.float32)
        with tf.control_dependencies([tf.assign_add(total, tf.reshape(noted, []))]):
            step = tf.assign_add(tf.train.get_global_step(), 1)
        return tf.estimator.EstimatorSpec(mode, loss=value, train_op=step, **(wire or dict)())

    config = tf.estimator.RunConfig(**config or {})
    (kind or tf.estimator.Estimator)(model_fn, str(folder), config).train(input_fn, **until)
    return seen


def fed_to_a_mesh(folder, input_fn, *, extra=None, seed=None, **until):
    """The same through `meshipu.Estimator`, which takes several steps in a host call."""
    seen = []

    def model(mesh, features):
        value = tf.cast(tf.reshape(extra(features) if extra else features, [-1])[0], tf.float32)
        noted = tf.py_func(lambda x: seen.append(x.item()) or x, [value], tf.float32)
        x = mtf.import_tf_tensor(mesh, tf.reshape(noted, []), [])
        return x * mtf.get_variable(mesh, "w", [], initializer=tf.zeros_initializer())

    estimator = meshipu.Estimator(model, model_dir=folder, steps_per_run=4, seed=seed)
    estimator.train(input_fn, **until)
    return seen


def numbers(*bounds):
    return tf.data.Dataset.from_tensor_slices(np.arange(*bounds)[:, None])


def steps_saved(folder):
    return [verdict.step for verdict in checkpoint.verify(folder)]
