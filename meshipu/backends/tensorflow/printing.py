"""Prints whole arrays, with ops that a worker or an exported model can run too."""

from collections.abc import Sequence

import tensorflow.compat.v1 as tf

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.runtime.functions import Tensor


def emit_print(
    op: ops.Print,
    instruction: Instruction,
    shown: Sequence[Tensor],
    summarize: int | None = None,
    first_n: int = -1,
) -> Tensor:
    """Returns a tensor that waits for the printing."""
    lines: list[str | Tensor] = list(op.headings(instruction))
    for position, (x, array) in enumerate(zip(instruction.inputs[1:], shown)):
        array = tf.cast(array, x.dtype.accumulator) if array.dtype.is_floating else array
        text = tf.strings.format("{}", array, summarize=op.edge(x.size, summarize))
        lines.insert(2 * position + 1, text)
    text = tf.strings.join([*lines, ""], "\n")
    if first_n >= 0:
        with tf.control_dependencies([text]):
            text = tf.where_v2(_count_run() < first_n, text, "")
    with tf.control_dependencies([tf.raw_ops.PrintV2(input=text, end="")]):
        return tf.identity(0)


def _count_run() -> Tensor:
    """How often it has run before. A lookup table needs no initializer."""
    with tf.init_scope():
        table = tf.lookup.experimental.MutableHashTable(
            tf.int64, tf.int64, 0, name="prints", checkpoint=False
        )
    slot = tf.constant(0, tf.int64)
    count = table.lookup(slot)
    with tf.control_dependencies([table.insert(slot, count + 1)]):
        return tf.identity(count)
