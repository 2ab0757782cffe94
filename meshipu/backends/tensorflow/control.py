"""Emits one loop or branch for all devices. One on each would hang at a collective."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ir import ops
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.types import Value
from meshipu.runtime import control_flow
from meshipu.runtime.functions import Slices, Tensor

# Emits a block, given the slices of its parameters and captures, and returns those of its results.
Evaluate = Callable[[Block, Mapping[Value, Slices]], list[Slices]]


def emit_loop(
    op: ops.Loop,
    options: Mapping[str, Any],
    instruction: Instruction,
    inputs: list[Slices],
    evaluate: Evaluate,
) -> list[Slices]:
    condition, body = op.condition, op.body
    count, size = len(body.parameters), len(inputs[0])
    captures = dict(zip(instruction.inputs[count:], inputs[count:]))

    def results(block: Block, flat: Sequence[Tensor]) -> list[Slices]:
        return evaluate(block, {**captures, **dict(zip(block.parameters, regroup(flat, size)))})

    final = control_flow.while_loop(
        lambda *flat: _scalar(results(condition, flat)[0][0]),
        lambda *flat: flatten(results(body, flat)),
        flatten(inputs[:count]),
        **{**options, "parallel_iterations": 1},
    )
    return regroup(final, size)


def emit_cond(
    op: ops.Cond, instruction: Instruction, inputs: list[Slices], evaluate: Evaluate
) -> list[Slices]:
    captures = dict(zip(instruction.inputs, inputs))
    results = control_flow.cond(
        _scalar(inputs[0][0]),
        lambda: flatten(evaluate(op.if_true, captures)),
        lambda: flatten(evaluate(op.if_false, captures)),
    )
    return regroup(results, len(inputs[0]))


def flatten(values: Sequence[Slices]) -> list[Tensor]:
    return [tensor for slices in values for tensor in slices]


def regroup(flat: Sequence[Tensor], size: int) -> list[Slices]:
    return [flat[start : start + size] for start in range(0, len(flat), size)]


def _scalar(x: Tensor) -> Tensor:
    if x.shape.rank == 0:
        return x
    with tf.device(x.device):
        return tf.reshape(x, [])
