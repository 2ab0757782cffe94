"""`tf.contrib.rnn`: the cells and the unrolled loops that TensorFlow has kept."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.tf1 import lacking_in_contrib

static_bidirectional_rnn = tf.nn.static_bidirectional_rnn
static_rnn = tf.nn.static_rnn
static_state_saving_rnn = tf.nn.static_state_saving_rnn


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(tf.nn.rnn_cell, name):
        lacking_in_contrib("tf.contrib.rnn")(name)
    return getattr(tf.nn.rnn_cell, name)
