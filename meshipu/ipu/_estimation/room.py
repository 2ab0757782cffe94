"""Refuses an IPU program that cannot fit in the memory of its devices."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.cost import room
from meshipu.ipu._core import system
from meshipu.ipu._tracing import binding
from meshipu.runtime import servers

# Many other ops may hand on the memory of an operand.
_ALLOCATING = frozenset(
    "BatchMatMulV2 BiasAdd Conv2D Conv3D GatherV2 LeakyRelu MatMul Mul OneHot Relu SelectV2 "
    "Sigmoid Softmax Tanh".split()
)
_ADVICE = "Lower the batch size or the model's sizes, or use more micro-batches."


def require_room() -> None:
    """Raises TooLargeError if one replica of the default graph's programs cannot run."""
    if tf.config.get_visible_devices("GPU") or any(
        ":GPU:" in worker.devices[0] for worker in servers.workers()
    ):
        return  # A GPU's allocator refuses at once.
    programs = [list(map(_kernel, x.ops)) for x in binding.unplaced()]
    variables = sum(map(bytes_of, tf.global_variables()))
    room.require_for_step(servers.room(), variables, 0, programs, _ADVICE)


def bytes_of(x: Any) -> int:
    return (x.shape.num_elements() or 0) * x.dtype.base_dtype.size


def _kernel(op: Any) -> room.Kernel:
    # What a pipeline recomputes, it does not keep for its users.
    inputs = [] if system.current().allow_recompute else [x.name for x in op.inputs]
    allocates = {y.name: bytes_of(y) for y in op.outputs} if op.type in _ALLOCATING else {}
    return room.Kernel(inputs, [y.name for y in op.outputs], allocates)
