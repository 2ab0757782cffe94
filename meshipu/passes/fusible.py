"""What XLA may compute in one kernel with its neighbours, without changing the answer."""

from collections.abc import Iterable

from meshipu.ir import ops
from meshipu.ir.elementwise import INTEGER_DIVISIONS, Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType, Value

# Compiling takes tens of milliseconds, so it pays only for tensors of at least this many entries.
LARGE = 2**16
# A maximum over at most this many entries, as in pooling, is compiled as a chain of selects.
_UNROLLED = 16

_FUSIBLE = ops.Arrange, ops.Iota, ops.Map, ops.Reduce
_REDUCING = ops.Accumulate, ops.AllReduce, ops.Reduce
_RESULT_TYPES = frozenset(map(DType, "bool float32 float64 int32 int64 uint32 uint64".split()))
_OPERAND_TYPES = _RESULT_TYPES | {DType.BFLOAT16, DType.FLOAT16}


def is_fusible(instruction: Instruction) -> bool:
    """What is fused depends on the size of a slice, so it must not show in the result.

    That rules out what XLA computes otherwise than TensorFlow's kernels: it skips rounding to 16
    bits, loses NaN in a long maximum, and has its own answers for integer division by zero and for
    floats that no integer can hold.
    """
    op, inputs = instruction.op, instruction.inputs
    if not isinstance(op, _FUSIBLE):
        return False
    result = instruction.output
    if _is_extremum(op) and inputs[0].size > _UNROLLED * result.size:
        return False
    is_exotic = isinstance(op, ops.Map) and (
        op.fn in INTEGER_DIVISIONS or (op.fn == Fn.CAST and inputs[0].dtype.is_float)
    )
    if is_exotic and result.dtype.is_integer:
        return False
    return result.dtype in _RESULT_TYPES and all(x.dtype in _OPERAND_TYPES for x in inputs)


def reads_from_memory(instruction: Instruction) -> bool:
    """A maximum and the comparison in its gradient must see the very same numbers. Computed again
    in another kernel, they might round otherwise.
    """
    is_exact = _is_extremum(instruction.op) or _is_equality(instruction.op)
    return is_exact and all(x.dtype.is_float and x.literal is None for x in instruction.inputs)


def compared(instructions: Iterable[Instruction]) -> set[Value]:
    """The floats that are tested for equality. No rewrite may compute one of them twice."""
    tests = (y for y in instructions if _is_equality(y.op) and reads_from_memory(y))
    return {x for test in tests for x in test.inputs}


def _is_equality(op: ops.AnyOp) -> bool:
    return isinstance(op, ops.Map) and op.fn is Fn.EQUAL


def _is_extremum(op: ops.AnyOp) -> bool:
    return isinstance(op, _REDUCING) and op.how in (ops.Reduction.MAX, ops.Reduction.MIN)
