"""Which kernels there are, and how to get those that TensorFlow would not pick by itself."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.framework import kernels
from tensorflow.python.util import _pywrap_util_port

from meshipu.compat.internals.graphs import create_op
from meshipu.compat.process import configure_gpus

_BATCHED_PRODUCT = "_MklBatchMatMulV2"


@functools.cache
def has_onednn() -> bool:
    """Whether this build has the kernel, and the user has not switched oneDNN off."""
    refused = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    return not refused and bool(kernels.get_registered_kernels_for_op(_BATCHED_PRODUCT).kernel)


def pool_memory() -> None:
    """Has freed tensors' memory used again, as with oneDNN on, if no device exists yet.

    Plain `malloc` returns large blocks to the system, and each step then faults them in anew.
    """
    if not _pywrap_util_port.IsMklEnabled():
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "true")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(2**30))  # Or it stops at 64 GB.


def compute_exactly() -> None:
    """Has this process's GPUs keep all of float32's bits, and round alike in every run."""
    configure_gpus()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    # XLA would time several kernels, which round differently, and take the winner.
    if "xla_gpu_autotune_level" not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_autotune_level=0".lstrip()


def has_gpu_kernel(node: Any) -> bool:
    """Whether this build could run a `NodeDef` on a GPU. It needs no GPU to tell."""

    def types(name: str) -> set[int]:
        attr = node.attr.get(name, tf.AttrValue())
        return {attr.type, *attr.list.type} - {0}

    return any(
        all(types(name) <= allowed for name, allowed in kernel.items())
        for kernel in _gpu_kernels(node.op)
    )


@functools.cache
def _gpu_kernels(op_type: str) -> list[dict[str, set[int]]]:
    """For each kernel, the types that it allows for some attributes."""
    return [
        {x.name: set(x.allowed_values.list.type) for x in kernel.constraint}
        for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
        if kernel.device_type in ("GPU", "DEFAULT") and not kernel.label
    ]


def onednn_batched_product(a: Any, b: Any, transpose_a: bool, transpose_b: bool) -> Any:
    """`tf.matmul` of two float32 stacks of matrices, on a CPU."""
    flips = {"adj_x": tf.AttrValue(b=transpose_a), "adj_y": tf.AttrValue(b=transpose_b)}
    return _onednn(_BATCHED_PRODUCT, [a, b], flips, "BatchMatMul")


def onednn_convolution(
    op_type: str, inputs: Sequence[Any], strides: list[int], padding: str
) -> Any:
    """One of TensorFlow's float32 convolutions or their gradients, on a CPU."""
    attrs = {
        "strides": tf.AttrValue(list={"i": strides}),
        "padding": tf.AttrValue(s=padding.encode()),
    }
    return _onednn(f"_MklNative{op_type}", list(map(tf.convert_to_tensor, inputs)), attrs, op_type)


def _onednn(op_type: str, inputs: Sequence[Any], attrs: dict[str, Any], name: str) -> Any:
    common = {
        "T": tf.AttrValue(type=tf.float32.as_datatype_enum),
        "_kernel": tf.AttrValue(s=b"MklNameChangeOp"),
    }
    return create_op(op_type, inputs, attrs | common, name, "").outputs[0]
