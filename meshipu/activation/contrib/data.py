"""`tf.contrib.data`, whose names went to `tf.data.experimental`."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.tf1 import lacking_in_contrib


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(tf.data.experimental, name):
        lacking_in_contrib("tf.contrib.data")(name)
    return getattr(tf.data.experimental, name)
