"""What a program does outside its functions. Each of these emits one `Foreign` instruction."""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.compat.internals.control_flow import keep_whole
from meshipu.compat.internals.variables import read_missing
from meshipu.ipu._core import markers
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType
from meshipu.runtime import control_flow, gpus
from meshipu.runtime.devices import host_of
from meshipu.runtime.functions import Slices, Tensor

# Marks the ops of an `outside_compilation_scope`.
ATTRIBUTE = "_xla_outside_compilation"
# Ops that can fail on purpose, and change nothing.
CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})
_PYTHON = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
OP_TYPES = CHECKS | _PYTHON


def run_op(
    op: Any, devices: Sequence[str], instruction: Instruction, inputs: list[Slices]
) -> list[Slices]:
    """Copies an op for each replica. TensorFlow finds it a device, unless the replica's is a GPU.

    Then it runs on that GPU's host, or with its resource.
    """
    results, meaning = [], markers.meaning_of(op)
    is_free = op.type not in _PYTHON and all(x.dtype != tf.resource for x in op.inputs)
    # Replicas that never meet in a loop each run their own, and all use the first one's host.
    for device, *own in zip(devices, *inputs):
        place = host_of(device) if is_free and gpus.is_gpu(device) else ""
        operands, waits = own[: len(op.inputs)], own[len(op.inputs) :]
        with tf.control_dependencies(waits):
            if isinstance(meaning, markers.Requirement):
                results.append([require(tf.identity(operands[0]), meaning.message)])
                continue
            copy = graphs.copy_op(op, operands, place)
        keep_whole(copy)
        results.append([*copy.outputs, control_flow.token([copy])])
    return list(zip(*results))


def transfer(feed: markers.Feed, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
    """Runs a feed once every replica is ready for it."""
    count = sum(x.dtype != DType.TOKEN for x in instruction.inputs)
    replicas = len(inputs[-1])
    with tf.control_dependencies([token for tokens in inputs[count:] for token in tokens]):
        outputs, last = feed.emit(inputs[:count], replicas)
    return [*outputs, [control_flow.token([last])] * replicas]


def require_agreement(origin: str, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
    (slices,) = inputs
    stacked = tf.stack(slices)
    message = (
        f"The replicas meet inside {origin!r}, at a feed or a cross-replica op, so they must all "
        "take the same way through it. Their conditions differ: "
    )
    with tf.control_dependencies(
        [tf.Assert(tf.reduce_all(tf.equal(stacked, slices[0])), [message, stacked])]
    ):
        return [[tf.identity(slices[0])] * len(slices)]


def require(condition: Tensor, message: str) -> Tensor:
    """A token. Computing it raises FailedPreconditionError unless `condition` holds."""

    def fail() -> Sequence[Tensor]:
        return [read_missing(message)]

    return control_flow.cond(tf.reshape(condition, []), lambda: [control_flow.token([])], fail)[0]
