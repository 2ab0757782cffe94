"""The profiling op that programs build even when profiling is off."""

import tensorflow.compat.v1 as tf

__all__ = ["ipu_event_trace"]


def ipu_event_trace(name: str | None = None) -> tf.Tensor:
    """An empty vector of strings: only the hardware's compiler makes events."""
    with tf.device("cpu"):
        return tf.constant([], tf.string, name=name or "IpuEventTrace")
