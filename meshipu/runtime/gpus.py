"""What a GPU needs in order to give a CPU's answers: full precision, a fixed order, and its host.

TensorFlow's own switch for determinism is left alone. It holds for the whole process, refuses
random ops that have no seed, and slows input pipelines.
"""

import functools
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs, sessions
from meshipu.compat.internals.kernels import compute_exactly, has_gpu_kernel
from meshipu.runtime.devices import host_of

# On a GPU these add in whatever order their threads arrive, and no setting of their own stops that.
_UNREPEATABLE = frozenset(
    """
    AdjustContrastv2 BiasAddGrad Bincount CropAndResizeGradBoxes CropAndResizeGradImage
    DenseBincount DepthwiseConv2dNativeBackpropFilter Dilation2DBackpropFilter
    Dilation2DBackpropInput FakeQuantWithMinMaxVarsGradient
    FakeQuantWithMinMaxVarsPerChannelGradient MaxPoolGradWithArgmax ResizeBilinearGrad
    ResizeNearestNeighborGrad ResourceScatterAdd ResourceScatterNdAdd ResourceScatterNdSub
    ResourceScatterSub ScatterNd SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
    SparseTensorDenseMatMul TensorScatterAdd TensorScatterSub
    """.split()
)
# A collection whose key is no string is left out of exported graphs.
_KEY = ("meshipu_gpus",)


def is_gpu(device: str) -> bool:
    return ":GPU:" in device


def prepare(devices: Iterable[str]) -> None:
    """Readies the process and the current graph for those of the devices that are GPUs, if any."""
    if not (gpus := set(filter(is_gpu, devices))):
        return
    compute_exactly()
    with tf.init_scope():
        if tf.executing_eagerly():  # It finds another device for an op by itself.
            return
        found = tf.get_collection_ref(_KEY)
        if not found:
            found.append(set())
            sessions.before_runs(tf.get_default_graph(), lambda ops: move_to_hosts(ops, found[0]))
        found[0] |= gpus


def move_to_hosts(ops: Iterable[Any], devices: Collection[str]) -> None:
    """Takes the ops that do not suit a GPU off those among `devices`.

    A session does that only with soft placement, which a plain one lacks, and only for want of a
    kernel. No session may have seen the ops.
    """
    if not (gpus := set(filter(is_gpu, devices))):
        return
    for op in ops:
        wanted = (x.device for x in (op, *graphs.colocated_with(op)))
        if (gpu := next((x for x in wanted if x in gpus), None)) and not suits(op):
            graphs.stop_colocating(op)
            graphs.set_device(op, host_of(gpu))


def suits(op: Any) -> bool:
    """Whether a GPU can run an op, with any that it holds, and gets the same result each time."""
    return all(
        has_gpu_kernel(node) and (_is_repeatable(node) or _has_channels_first(node))
        for node in graphs.nodes_within(op)
    )


def _is_repeatable(node: Any) -> bool:
    if node.op.startswith("FusedBatchNormGrad"):
        return "is_training" not in node.attr or bool(node.attr["is_training"].b)
    return node.op not in _UNREPEATABLE


def _has_channels_first(node: Any) -> bool:
    """The CPU's kernel would refuse it."""
    is_depthwise = node.op.startswith("Depthwise") and "data_format" in node.attr
    return bool(is_depthwise and node.attr["data_format"].s == b"NCHW")


@functools.lru_cache(maxsize=256)
def holders(devices: tuple[str, ...], dtype: Any) -> tuple[str, ...]:
    """Where the devices' variables of a type really are."""
    return tuple(host_of(x) if is_gpu(x) and not holds(dtype) else x for x in devices)


def holds(dtype: Any) -> bool:
    """Whether a GPU can hold variables of a type. It holds no int32, for one."""
    attrs = {"dtype": tf.AttrValue(type=dtype.as_datatype_enum)}
    return has_gpu_kernel(tf.NodeDef(op="VarHandleOp", attr=attrs))
