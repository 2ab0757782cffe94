"""`tf.summary.scalar` where TensorBoard, which TensorFlow no longer installs, is absent."""

from typing import Any

import tensorflow as tf
from tensorflow.python.summary import tb_summary

from meshipu.compat.patching import Undo, replace, together


def scalar(name: str, data: Any, step: Any = None, description: str | None = None) -> Any:
    try:
        return tb_summary.scalar(name, data, step, description)
    except tb_summary.TBNotInstalledError:
        metadata = tf.compat.v1.SummaryMetadata(
            summary_description=description, plugin_data={"plugin_name": "scalars"}
        )
        with tf.summary.experimental.summary_scope(name, "scalar_summary") as (tag, _):
            value = tf.ensure_shape(tf.cast(data, tf.float32), [])
            return tf.summary.write(tag, value, step, metadata)


def write_scalars_without_tensorboard() -> Undo:
    return together(*(replace(api.summary, "scalar", scalar) for api in (tf, tf.compat.v2)))
