"""Ops that only move entries, on one device."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshipu.ir.instruction import (
    Division,
    Form,
    Instruction,
    Op,
    divisions_besides,
    divisions_by_name,
    expect,
)


class Copy(NamedTuple):
    """`length` entries that go from `source` in an operand to `target` in the result."""

    operand: int
    source: int
    length: int
    target: int

    def check(self, instruction: Instruction, position: int) -> None:
        x, result = instruction.inputs[self.operand].shape, instruction.output.shape
        expect(0 <= self.source <= x[position] - self.length, "A copy lies within its operand.")
        expect(0 <= self.target <= result[position] - self.length, "A copy lies within the result.")
        others = ((*shape[:position], *shape[position + 1 :]) for shape in (x, result))
        expect(len(set(others)) == 1, "An operand is like the result but for that position.")


@dataclass(frozen=True)
class Arrange(Op):
    """Transposes and broadcasts, by name."""

    arity = 1

    def check(self, instruction: Instruction) -> None:
        (x,), result = instruction.inputs, instruction.output
        expect(set(x.dims) <= set(result.dims), "The result keeps every dimension.")
        expect(x.dtype == result.dtype, "The result has the operand's type.")

    def divisions(self, instruction: Instruction) -> Iterable[Division]:
        return divisions_by_name(instruction)


@dataclass(frozen=True)
class Reshape(Op):
    """Gives the same entries, in the same order, other dimensions."""

    arity = 1

    def check(self, instruction: Instruction) -> None:
        (x,), result = instruction.inputs, instruction.output
        expect((x.size, x.dtype) == (result.size, result.dtype), "The entries stay the same.")

    def cost(self, instruction: Instruction) -> float:
        return 0.0

    def divisions(self, instruction: Instruction) -> Iterator[Division]:
        def runs(shape: Sequence[int]) -> dict[tuple[int, int], int]:
            return {(math.prod(shape[:i]), size): i for i, size in enumerate(shape)}

        before, after = runs(instruction.inputs[0].shape), runs(instruction.output.shape)
        for run, position in before.items():
            if run in after:
                yield Division(run[1], (position,), after[run])


@dataclass(frozen=True)
class Rename(Op):
    """Gives each dimension another name."""

    forms, arity = Form.WHOLE, 1

    def check(self, instruction: Instruction) -> None:
        (x,), result = instruction.inputs, instruction.output
        expect((x.shape, x.dtype) == (result.shape, result.dtype), "Only the names change.")


@dataclass(frozen=True)
class Window(Op):
    """Slices, pads, joins or shifts along the dimension at `position`.

    Attributes:
        copies: In the result's order. What none of them covers is zero.
    """

    position: int
    copies: tuple[Copy, ...]

    def check(self, instruction: Instruction) -> None:
        for copy in self.copies:
            copy.check(instruction, self.position)

    def divisions(self, instruction: Instruction) -> Iterable[Division]:
        return divisions_besides(instruction, self.position)


@dataclass(frozen=True)
class Split(Op):
    """Keeps this device's part of what it holds of a dimension, which gains one or more axes.

    It also takes the device's coordinate along those.
    """

    forms, arity = Form.LOCAL, 2

    def check(self, instruction: Instruction) -> None:
        x, _, result = instruction.values
        changes = [(old, new) for old, new in zip(x.dims, result.dims, strict=True) if old != new]
        expect(
            len(changes) == 1 and changes[0][1].divides(changes[0][0]), "One dimension is split."
        )
