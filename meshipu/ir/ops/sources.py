"""Ops without inputs."""

from dataclasses import dataclass

from meshipu.ir.instruction import Form, Instruction, Op, expect
from meshipu.ir.types import DType, Symbol


@dataclass(frozen=True)
class _Source(Op):
    arity, is_source = 0, True

    def _check_scalar(self, instruction: Instruction, dtype: DType) -> None:
        (x,) = instruction.outputs
        expect(x.dtype == dtype and not x.dims, f"It gives a scalar of {dtype}.")


@dataclass(frozen=True)
class Input(_Source):
    """A tensor from outside, or a device's slice of it.

    Attributes:
        needs: Names what computing that tensor must be fed, may use up, or may fail to find.
    """

    tensor: Symbol
    needs: frozenset[str] = frozenset()

    def check(self, instruction: Instruction) -> None:
        expect(not instruction.output.partial, "An input is complete.")


@dataclass(frozen=True)
class Read(_Source):
    """The values that some variables have at the start of a step."""

    variables: tuple[Symbol, ...]

    def check(self, instruction: Instruction) -> None:
        expect(len(instruction.outputs) == len(self.variables), "It gives each variable's value.")


@dataclass(frozen=True)
class Key(_Source):
    """This run's random key, a function of the seed and the step.

    Attributes:
        trains: It is for the numbers that a write depends on, which change only once a step has
            been written. The other key changes with every run.
        step: The global step.
    """

    trains: bool
    step: Symbol

    def check(self, instruction: Instruction) -> None:
        self._check_scalar(instruction, DType.UINT64)


@dataclass(frozen=True)
class Coordinate(_Source):
    """This device's position along some mesh axes, of which the first is the major one."""

    forms = Form.LOCAL
    axes: tuple[str, ...]

    def check(self, instruction: Instruction) -> None:
        self._check_scalar(instruction, DType.INT32)


@dataclass(frozen=True)
class MicroBatch(_Source):
    """The number of the micro-batch. What depends on it is repeated, up to an `Accumulate`."""

    def check(self, instruction: Instruction) -> None:
        self._check_scalar(instruction, DType.INT32)


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2 and so on along its one dimension. Each device counts from 0."""

    arity = 0

    def check(self, instruction: Instruction) -> None:
        x = instruction.output
        expect(x.dtype == DType.INT32 and len(x.dims) == 1, "It gives a vector of int32.")
