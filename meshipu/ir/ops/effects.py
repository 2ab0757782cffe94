"""Ops that touch state, or whose insides the compiler cannot see."""

import enum
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from meshipu.ir.instruction import Form, Instruction, Op, expect
from meshipu.ir.types import DType, Symbol

T = TypeVar("T")


class Mode(enum.StrEnum):
    SET = "set"
    ADD = "add"
    SUB = "sub"


class Target(NamedTuple):
    """A variable that is written.

    Attributes:
        mode: Or the user's function of a variable and a value.
        by_rows: It takes two inputs in place of the value: some rows, and their indices. A row
            whose index is negative is dropped.
    """

    variable: Symbol
    mode: Mode | Symbol
    by_rows: bool = False


@dataclass(frozen=True)
class Write(Op):
    """Writes an input to each target. All of a step's writes come after all of its reads.

    Attributes:
        assignment: The user's. One assignment is carried out once a run, whoever waits for it.
    """

    has_effect = True
    assignment: Symbol
    targets: tuple[Target, ...]

    def paired(self, inputs: Iterable[T]) -> list[tuple[Target, tuple[T, ...]]]:
        """Each target, with its own of the instruction's inputs."""
        rest = iter(inputs)
        return [(x, tuple(itertools.islice(rest, 1 + x.by_rows))) for x in self.targets]

    def check(self, instruction: Instruction) -> None:
        count = sum(1 + target.by_rows for target in self.targets)
        expect(len(instruction.inputs) == count, "Each target has its input.")
        expect(not any(x.partial for x in instruction.inputs), "What is written is complete.")
        expect(instruction.output.dtype == DType.TOKEN, "It gives a token.")


@dataclass(frozen=True)
class After(Op):
    """Passes on as many inputs as it has outputs, once the other inputs exist."""

    has_effect = True

    def check(self, instruction: Instruction) -> None:
        expect(len(instruction.outputs) <= len(instruction.inputs), "Each output has its input.")
        for x, result in zip(instruction.inputs, instruction.outputs):
            expect((x.dims, x.dtype) == (result.dims, result.dtype), "An output is like its input.")


@dataclass(frozen=True)
class Print(Op):
    """Passes on its first input, and prints the others once, whole.

    Attributes:
        options: The host framework's keyword arguments, if the user gave any.
    """

    has_effect = True
    message: str
    options: Symbol | None = None

    def check(self, instruction: Instruction) -> None:
        (x, *shown), result = instruction.inputs, instruction.output
        expect((x.dims, x.dtype) == (result.dims, result.dtype), "The output is like its input.")
        expect(not any(dim.axes for y in shown for dim in y.dims), "What is printed is whole.")

    def headings(self, instruction: Instruction) -> list[str]:
        """The line above each array."""
        label = self.message or instruction.origin.line or instruction.origin.name
        return [f"{label.rstrip(': ')}: {x.described}" for x in instruction.inputs[1:]] or [label]

    @staticmethod
    def edge(size: int, summarize: int | None) -> int:
        """How many entries to show at each end of each dimension of an array, or -1 for all."""
        return summarize if summarize is not None else -1 if size <= 1000 else 3


@dataclass(frozen=True)
class Call(Op):
    """Calls a user's function on each device's slices.

    Attributes:
        splittable: The dimensions along which it may be given a part. It gets the others whole.
        is_gradient: It is such a function's gradient, so it sums over what its results lack.
    """

    has_effect = True
    function: Symbol
    splittable: frozenset[str]
    is_gradient: bool

    def check(self, instruction: Instruction) -> None:
        dims = (dim for x in instruction.values for dim in x.dims if dim.axes)
        expect(all(x.name in self.splittable and not x.padded for x in dims), "It sees no padding.")


@dataclass(frozen=True)
class Foreign(Op):
    """Calls a function with all devices' slices: an operation that lowers itself, or a feed."""

    has_effect = True
    function: Symbol

    def check(self, instruction: Instruction) -> None:
        expect(not any(x.partial for x in instruction.inputs), "It is given complete values.")


@dataclass(frozen=True)
class Native(Op):
    """One of TensorFlow's own ops, of an IPU program. It waits for the tokens among its inputs.

    Attributes:
        op: That op, or a function that makes ops. None only waits.
        stateful: It uses a resource.
        keep: Its results are stored for the backward pass, even where others are recomputed.
    """

    forms = Form.LOCAL
    op: Symbol | None
    stateful: bool = False
    keep: bool = False

    @property
    def is_pure(self) -> bool:
        return not self.stateful

    def check(self, instruction: Instruction) -> None:
        expect(instruction.outputs[-1].dtype == DType.TOKEN, "Its last output is a token.")
