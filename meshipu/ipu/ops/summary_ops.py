"""The summary that would hold the hardware compiler's report."""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu.gen_ipu_ops import ipu_event_trace

__all__ = ["ipu_compile_summary"]


def ipu_compile_summary(
    name: str, op_list: Any, collections: Sequence[str] | None = None
) -> tf.Tensor:
    """A summary of the event trace, which is empty. Fetching it runs `op_list`."""
    with tf.device("cpu"), tf.control_dependencies(tf.nest.flatten(op_list)):
        return tf.summary.tensor_summary(name, ipu_event_trace(), collections=collections)
