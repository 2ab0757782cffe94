"""Forms of some instructions that XLA runs faster on a CPU. Each gives the same result."""

import math

from jax import Array, lax

from meshipu.backends.xla.kernels import EXACT
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType, among, entries, without

# Below this many entries, no form is slow.
_LARGE = 2**14


def contract(instruction: Instruction, a: Array, b: Array) -> Array | None:
    """A product that sums over the rows of its left matrix, as a weight's gradient does.

    XLA's quick kernel takes none such. So one side is transposed first, whichever moves less.
    """
    left, right, result = (x.dims for x in instruction.values)
    summed = without(left, result)
    is_plain = all(x.dtype == DType.FLOAT32 for x in instruction.values) and not among(
        among(left, right), result
    )
    if not (is_plain and summed and left[: len(summed)] == summed == right[: len(summed)]):
        return None
    if min(a.size, b.size) < _LARGE:
        return None
    a, b = (x.reshape(entries(summed), -1) for x in (a, b))
    if a.size <= b.size + math.prod(instruction.output.shape):
        product = lax.dot(_transposed(a), b, precision=EXACT)
    else:
        product = _transposed(lax.dot(_transposed(b), a, precision=EXACT))
    return product.reshape(instruction.output.shape)


def _transposed(x: Array) -> Array:
    """Alone, since whatever XLA fused with it would go through memory in strides too."""
    return lax.optimization_barrier(lax.optimization_barrier(x).T)
