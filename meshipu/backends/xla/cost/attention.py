"""What a fused attention, or its gradient, computes and holds."""

from typing import NamedTuple

from meshipu.backends.xla.attention.sizes import block_rows, heads_at_once, suits_cudnn
from meshipu.cost.hardware import Hardware
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import entries

# The share of a plain product's rate that cuDNN's kernel reaches, with the softmax inside it.
_FUSED_EFFICIENCY = 0.75


class Effort(NamedTuple):
    """Besides reading the operands and writing the results.

    Attributes:
        products: Their operations, or as many as would take as long.
        operations: The element-wise ones.
        moved: The bytes of scores that go to or from memory.
        held: The bytes of scores and partial sums that exist at once.
    """

    products: float
    operations: float
    moved: float
    held: int
    kernels: int


def effort(instruction: Instruction, op: ops.Attending, hardware: Hardware) -> Effort:
    d, q = op.dims(instruction), instruction.inputs[0]
    is_gradient, on_cpu = isinstance(op, ops.AttentionGradient), bool(hardware.shared_cores)
    # The gradient takes two products for each of the forward pass's, and the scores again.
    depth = 3 * d.key.local + 2 * d.value.local if is_gradient else d.key.local + d.value.local
    scores, length = entries(d.scores), d.length.local
    is_gpu = not (on_cpu or hardware.torus_dimensions)
    if is_gpu and suits_cudnn(instruction, op):
        return Effort(2 * depth * scores / (1 + op.causal) / _FUSED_EFFICIENCY, 0, 0, 0, 1)
    rows, heads = block_rows(length, op.causal, on_cpu), entries(d.shared)
    blocks, each = -(-length // rows), entries(d.groups) * rows * d.memory.local
    seen = scores * ((blocks + 1) / (2 * blocks) if op.causal else 1)
    # Going forward there are the logits and their powers. Going backward there are the logits,
    # the weights, and the gradients of both. Each is written once, and read once or twice.
    arrays, size = 4 if is_gradient else 2, q.dtype.accumulator.bytes
    held = 2 * each
    if is_gradient:
        # The logits are gone before the gradients come. Each block has its own part of the
        # gradients of the keys and the values, and they are added up at the end.
        held = 3 * each + blocks * d.memory.local * (d.key.local + d.value.local)
    return Effort(
        products=2 * depth * seen,
        operations=(Fn.EXP.cost + 2 * arrays) * seen,
        moved=0 if on_cpu else 2.5 * arrays * size * seen,
        held=size * held * heads_at_once(heads, each, on_cpu),
        kernels=(arrays + 3) * blocks,
    )
