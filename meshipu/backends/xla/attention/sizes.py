"""Which attentions cuDNN takes, and how the others are cut up. No JAX, so they can be priced."""

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType

# Each block is compiled by itself.
_MOST_BLOCKS = 16
# A CPU goes through the heads a few at a time, so that a block's scores stay in its cache.
_CACHED_SCORES = 2**17


def suits_cudnn(instruction: Instruction, op: ops.Attending) -> bool:
    """It has no kernel for float32, and none that selects."""
    queries, _, values = (x.dtype for x in instruction.inputs[:3])
    selects = any(x.dtype == DType.BOOL for x in op.masks(instruction))
    return queries == values and queries.bytes == 2 and not selects


def block_rows(length: int, causal: bool, on_cpu: bool) -> int:
    """How many queries a block has."""
    size = (64 if causal and length <= 256 else 128) if on_cpu else 256
    return min(length, size * -(-length // (size * _MOST_BLOCKS)))


def heads_at_once(heads: int, scores: int, on_cpu: bool) -> int:
    """Given the `scores` of one head in one block."""
    if not on_cpu or heads * scores <= 8 * _CACHED_SCORES:
        return heads
    return max(n for n in range(1, max(1, _CACHED_SCORES // scores) + 1) if heads % n == 0)
