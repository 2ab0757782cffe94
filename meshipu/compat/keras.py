"""Chooses Keras 2, the last that works in graph mode and that has `tf.layers` and `rnn_cell`."""

import os
from typing import Any


def prefer_keras_2() -> None:
    """Takes effect until `tf.keras` or `tf.layers` is first used. The user's own choice stands."""
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


def is_keras_2_chosen() -> bool:
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("true", "True", "1")


def is_keras_input(op: Any) -> bool:
    """Whether `op` is the placeholder on which a Keras model is laid out."""
    return op.type == "Placeholder" and hasattr(op.outputs[0], "_keras_history")
