"""Stops a run at a label, or an index into a variable's table, that is out of range.

`tf.one_hot` makes zeros of such a label, and a GPU's kernels carry on too. A CPU's kernels fail,
but from inside a function their message may be lost.
"""

from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.variables import shape_held
from meshipu.ir.instruction import Instruction
from meshipu.runtime.functions import Slices, Tensor

_SAME_VALUES = frozenset("Cast ExpandDims Identity ReadVariableOp Reshape StopGradient".split())
# Label smoothing scales and shifts.
_STILL_LABELS = _SAME_VALUES | {"Add", "AddV2", "Mul", "Neg", "Squeeze"}


class Bounds(NamedTuple):
    """The entries of an op's input at `position` must lie in `range(least, size)`."""

    position: int
    least: int
    size: int
    what: str


def bounds_of(op: Any) -> Bounds | None:
    """None if the op takes no such index, or if only the run will tell the size."""
    if op.type == "OneHot" and _is_labels(op.outputs[0]):
        size = tf.get_static_value(op.inputs[1])
        return size and Bounds(0, -1, int(size), "classes; -1 is padding")
    if op.type == "SparseSoftmaxCrossEntropyWithLogits":
        size = op.inputs[0].shape.with_rank(2).as_list()[1]
        return size and Bounds(1, 0, size, "classes")
    if op.type in ("GatherV2", "ResourceGather"):
        table = _source(op.inputs[0])
        axis = tf.get_static_value(op.inputs[2]) if op.type == "GatherV2" else 0
        is_variable = table.outputs[0].dtype == tf.resource  # A function has a placeholder for it.
        if is_variable and axis == op.get_attr("batch_dims") == 0:
            shape = op.inputs[0].shape if op.type == "GatherV2" else shape_held(table.outputs[0])
            size = tf.dimension_value(shape[0])
            name = repr(table.name) if table.type == "VarHandleOp" else "its table"
            return size and Bounds(1, 0, size, f"rows of {name}")
    return None


def check(
    origin: str, bounds: Bounds, instruction: Instruction, inputs: list[Slices]
) -> list[Slices]:
    """A `foreign` instruction that hands on its first input, if that is within the bounds."""
    message = f"{origin!r} got an index that is out of range for the {bounds.size} {bounds.what}:"
    checked = []
    for indices, *waits in zip(*inputs):
        with tf.control_dependencies(waits):
            flat = tf.cast(tf.reshape(indices, [-1]), tf.int64)
        wrong = (flat < bounds.least) | (flat >= bounds.size)
        data = [message, tf.gather(flat, tf.where_v2(wrong)[:, 0])]
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=~tf.reduce_any(wrong), data=data)]
        ):
            checked.append(tf.identity(indices))
    return [checked]


def _source(x: Tensor) -> Any:
    while x.op.type in _SAME_VALUES:
        x = x.op.inputs[0]
    return x.op


def _is_labels(x: Tensor) -> bool:
    """Whether `x` goes into a cross-entropy: TensorFlow's own, or a product with a logarithm."""
    pending, seen = [x], set[Any]()
    while pending:
        x = pending.pop()
        for op in set(x.consumers()) - seen:
            seen.add(op)
            if op.type == "SoftmaxCrossEntropyWithLogits" and op.inputs[1] is x:
                return True
            if op.type == "Mul" and any(y.op.type in ("Log", "LogSoftmax") for y in op.inputs):
                return True
            pending += op.outputs if op.type in _STILL_LABELS else ()
    return False
