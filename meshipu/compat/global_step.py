"""Chooses the kind of variable that an Estimator's global step is."""

from typing import Any

import tensorflow.compat.v1 as tf


class ResourceStep:
    """Put this before an Estimator among a class's bases. TensorFlow 1's default is a reference."""

    def _create_global_step(self, graph: tf.Graph) -> Any:
        with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
            return tf.train.create_global_step(graph)
