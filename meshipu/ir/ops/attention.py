"""Softmax attention and its gradient, as ops that never hold the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from meshipu.ir.instruction import Instruction, Op, expect
from meshipu.ir.types import Dim, Dims, DType, Value, among, entries, without


class AttentionDims(NamedTuple):
    """What each dimension of an attention is for.

    Attributes:
        shared: Those of the queries, the keys and the values, such as the batch and the heads.
        groups: Those besides `length` that only the queries have.
    """

    shared: Dims
    groups: Dims
    length: Dim
    memory: Dim
    key: Dim
    value: Dim

    @property
    def rows(self) -> Dims:
        """Each position along these has a softmax of its own."""
        return (*self.shared, *self.groups, self.length)

    @property
    def scores(self) -> Dims:
        return (*self.rows, self.memory)


@dataclass(frozen=True)
class Attending(Op):
    """Dimensions pair up by name, and may lie in any order.

    The first operands are the queries, the keys and the values. The last are the *masks*, which
    are broadcast to the scores and may each be absent: `bias`, in the accumulator's type, and
    `visible`, of booleans. The logits are `select(visible, scale * scores, 0) + bias`.

    Attributes:
        length: The name of the dimension that counts queries.
        causal: Query `i` sees only the keys up to `i`. A bias may hide more; `visible` is absent.
    """

    operands: ClassVar[int]  # How many come before the masks.
    length: str
    scale: float
    causal: bool

    def results(self, instruction: Instruction) -> Sequence[Value]:
        """The two results of the `Attention`."""
        raise NotImplementedError

    def masks(self, instruction: Instruction) -> tuple[Value, ...]:
        return instruction.inputs[self.operands :]

    def dims(self, instruction: Instruction) -> AttentionDims:
        q, k = (x.dims for x in instruction.inputs[:2])
        mixed, rows = (x.dims for x in self.results(instruction))
        length = [dim for dim in without(rows, k) if dim.name == self.length]
        singles = length, without(k, q), without(q, rows), without(mixed, rows)
        expect(
            all(len(x) == 1 for x in singles),
            "There is one dimension each for the queries, the memory, a key and a value.",
        )
        return AttentionDims(among(k, rows), without(rows, (*k, *length)), *(x[0] for x in singles))

    def check(self, instruction: Instruction) -> None:
        expect(len(instruction.inputs) >= self.operands, f"It takes {self.operands} operands.")
        (q, k, v), (mixed, totals) = instruction.inputs[:3], self.results(instruction)
        d, masks, wide = self.dims(instruction), self.masks(instruction), v.dtype.accumulator
        shapes = {
            q: (*d.rows, d.key),
            k: (*d.shared, d.memory, d.key),
            mixed: (*d.rows, d.value),
        }
        expect(
            all(set(x.dims) == set(dims) for x, dims in shapes.items())
            and set(v.dims) == {*d.shared, d.memory, d.value},
            "Queries, keys and values fit together.",
        )
        expect(
            (q.dtype, q.dtype.accumulator, mixed.dtype, totals.dtype)
            == (k.dtype, wide, v.dtype, wide),
            "Keys have the queries' type, the result has the values', and sums have one type.",
        )
        expect(
            [x.dtype for x in masks] in ([], [wide], [DType.BOOL], [wide, DType.BOOL])
            and all(set(x.dims) <= set(d.scores) for x in masks),
            "The masks fit the scores.",
        )
        expect(d.memory.parts == d.key.parts == d.value.parts == 1, "A device has whole sums.")
        expect(
            not self.causal or (d.length.size, d.length.parts) == (d.memory.size, 1),
            "In a causal attention, a device has a query for each key.",
        )

    def flops(self, instruction: Instruction) -> float:
        """Those of the products that it replaces, whatever a kernel skips or repeats."""
        d = self.dims(instruction)
        return 2.0 * entries(d.scores) * (d.key.local + d.value.local)


@dataclass(frozen=True)
class Attention(Attending):
    """Gives the mixed values, and each row's *log total*, from which its weights follow again.

    That is the logarithm of the sum of `exp(logits - peak)`, where `peak` is the row's largest
    bias: next to -1e9, float32 has no room for a logarithm. A row whose logits are all minus
    infinity gives zeros.
    """

    operands = 3

    def results(self, instruction: Instruction) -> Sequence[Value]:
        return instruction.outputs


@dataclass(frozen=True)
class AttentionGradient(Attending):
    """Gives the gradients of the queries, the keys and the values, in the accumulator's type.

    After those three it takes the results of their `Attention`, and the gradient of the first.
    """

    operands = 6

    def results(self, instruction: Instruction) -> Sequence[Value]:
        return instruction.inputs[3:5]

    def check(self, instruction: Instruction) -> None:
        super().check(instruction)
        mixed, totals, slope = instruction.inputs[3:6]
        expect(
            (set(slope.dims), slope.dtype) == (set(mixed.dims), mixed.dtype),
            "The gradient is like the mixed values.",
        )
        expect(
            [(set(x.dims), x.dtype) for x in instruction.outputs]
            == [(set(x.dims), totals.dtype) for x in instruction.inputs[:3]],
            "It gives a gradient for the queries, the keys and the values.",
        )

    def flops(self, instruction: Instruction) -> float:
        return 2 * super().flops(instruction)
