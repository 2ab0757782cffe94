"""oneDNN's batched matrix product, which TensorFlow only picks if oneDNN is on for the process."""

import functools
import os
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels

from meshipu.compat.internals.graphs import create_op

_BATCHED_PRODUCT = "_MklBatchMatMulV2"


@functools.cache
def has_onednn() -> bool:
    """Whether this build has the kernel, and the user has not switched oneDNN off."""
    refused = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    return not refused and bool(kernels.get_registered_kernels_for_op(_BATCHED_PRODUCT).kernel)


def onednn_batched_product(a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> Any:
    """`tf.matmul` of two float32 stacks of matrices, on a CPU."""
    attrs = {
        "T": tf.AttrValue(type=tf.float32.as_datatype_enum),
        "adj_x": tf.AttrValue(b=transpose_a),
        "adj_y": tf.AttrValue(b=transpose_b),
        "_kernel": tf.AttrValue(s=b"MklNameChangeOp"),
    }
    return create_op(_BATCHED_PRODUCT, [a, b], attrs, "BatchMatMul", "").outputs[0]
