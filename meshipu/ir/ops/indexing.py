"""Ops that take or give positions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from meshipu.ir.instruction import (
    OPERATIONS_PER_ENTRY,
    Division,
    Form,
    Instruction,
    Op,
    divisions_besides,
    expect,
)
from meshipu.ir.types import Dim, DType, Symbol, without


@dataclass(frozen=True)
class Lookup(Op):
    """Picks from a table along `dim`, pairing up the dimensions that the indices share with it.

    An index out of range gives zero.
    """

    forms, arity = Form.WHOLE, 2
    dim: Dim

    def check(self, instruction: Instruction) -> None:
        table, indices, result = instruction.values
        expect(self.dim in table.dims, "The table has that dimension.")
        dims = {*indices.dims, *without(table.dims, [self.dim])}
        expect(set(result.dims) == dims, "The indices' dimensions replace that one.")


@dataclass(frozen=True)
class SegmentSum(Op):
    """Adds each row into the entry of `dim` that its index names. It is a lookup's gradient.

    It sums the dimensions of the indices that the result lacks, and drops a row whose index is out
    of range.

    Attributes:
        gathers: Replicas and micro-batches bring their rows together, instead of adding up results.
    """

    forms, arity = Form.WHOLE, 2
    dim: Dim
    gathers: bool = False

    def check(self, instruction: Instruction) -> None:
        rows, indices, result = (set(x.dims) for x in instruction.values)
        expect(self.dim in result - rows - indices, "Only the result has that dimension.")
        expect(
            rows - indices <= result <= rows | indices | {self.dim}, "It sums only the indices'."
        )


@dataclass(frozen=True)
class Gather(Op):
    """Picks from a table along the dimension at `position`. Every index is in range.

    The table and the indices begin with the same `batch` dimensions.
    """

    forms, arity = Form.LOCAL, 2
    position: int
    batch: int

    def check(self, instruction: Instruction) -> None:
        table, indices, result = (x.shape for x in instruction.values)
        expect(table[: self.batch] == indices[: self.batch], "Table and indices share a batch.")
        shape = (*table[: self.position], *indices[self.batch :], *table[self.position + 1 :])
        expect(result == shape, "The indices' other dimensions replace the one at that position.")

    def divisions(self, instruction: Instruction) -> Iterator[Division]:
        for i, size in enumerate(instruction.inputs[1].shape):
            if i < self.batch:
                yield Division(size, (i, i), i)
            else:
                yield Division(size, (None, i), i + self.position - self.batch)


@dataclass(frozen=True)
class Scatter(Op):
    """Adds rows `[batch..., summed..., rest...]` into `[batch..., one dimension, rest...]`.

    The indices are `[batch..., summed...]`. A row whose index is negative is dropped.
    """

    forms, arity = Form.LOCAL, 2
    batch: int

    def check(self, instruction: Instruction) -> None:
        rows, indices, result = (x.shape for x in instruction.values)
        expect(rows[: len(indices)] == indices, "There is an index for each row.")
        kept = result[: self.batch], result[self.batch + 1 :]
        expect(kept == (indices[: self.batch], rows[len(indices) :]), "Batch and rest are kept.")


@dataclass(frozen=True)
class Overwrite(Op):
    """Replaces one row of each table in `[batch..., one dimension, rest...]`, in place if it can.

    The rows are `[batch..., rest...]` and their indices `[batch...]`. A row whose index is out of
    range is dropped. An old entry that is not finite may leave NaN, as multiplying it by 0 would.
    """

    forms, arity = Form.LOCAL, 3

    def check(self, instruction: Instruction) -> None:
        table, rows, indices, result = (x.shape for x in instruction.values)
        expect(table[: len(indices)] == indices, "There is an index for each table.")
        expect(rows == (*indices, *table[len(indices) + 1 :]), "There is a row for each index.")
        expect(result == table, "The result is like the tables.")

    def cost(self, instruction: Instruction) -> float:
        return OPERATIONS_PER_ENTRY * instruction.inputs[1].size


@dataclass(frozen=True)
class TopK(Op):
    """The indices of the largest keys along the dimension at `position`, ties to the lower index.

    They lie along the result's last dimension. In a local program the keys do too.
    """

    arity = 1
    position: int

    def check(self, instruction: Instruction) -> None:
        (keys,), result = instruction.inputs, instruction.output
        others = (*keys.shape[: self.position], *keys.shape[self.position + 1 :])
        expect(result.shape[:-1] == others, "The result keeps the other dimensions.")
        expect(keys.dtype.is_integer and result.dtype == DType.INT32, "Keys are integers.")

    def divisions(self, instruction: Instruction) -> Iterable[Division]:
        return divisions_besides(instruction, self.position)


@dataclass(frozen=True)
class CheckRange(Op):
    """Passes on indices, or stops the run if one is below `lowest` or not below `size`.

    Attributes:
        subject: The operation and what it is given, as the start of a sentence.
        dimension: The name of the dimension that they index.
        input: Given if the indices are just the entries of this `Input`, which a host can check.
    """

    arity = 1
    subject: str
    dimension: str
    size: int
    lowest: int
    input: Symbol | None = None

    @property
    def objection(self) -> str:
        """The rest of the message, after the index."""
        padding = {0: "", -1: ", or -1 for padding"}.get(self.lowest, ", or less for padding")
        allowed = f"Give 0 to {self.size - 1}{padding}."
        return f", but dimension {self.dimension} has size {self.size}. {allowed}"

    def complaint(self, index: object) -> str:
        return f"{self.subject} {index}{self.objection}"

    def check(self, instruction: Instruction) -> None:
        (x,), result = instruction.inputs, instruction.output
        expect((x.dims, x.dtype) == (result.dims, result.dtype), "The result is like the operand.")
