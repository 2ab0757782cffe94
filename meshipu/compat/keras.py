"""Chooses Keras 2, the last that works in graph mode and that has `tf.layers` and `rnn_cell`."""

import os


def prefer_keras_2() -> None:
    """Takes effect until `tf.keras` or `tf.layers` is first used. The user's own choice stands."""
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
