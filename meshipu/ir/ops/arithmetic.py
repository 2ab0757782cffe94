"""Ops that compute: element-wise functions, sums, products and convolutions."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from meshipu.ir.elementwise import Fn, Result
from meshipu.ir.instruction import (
    OPERATIONS_PER_ENTRY,
    Division,
    Instruction,
    Op,
    divisions_besides,
    divisions_by_name,
    expect,
)
from meshipu.ir.types import DType, among, entries, union

T = TypeVar("T")


class Reduction(enum.StrEnum):
    SUM = "sum"
    MAX = "max"
    MIN = "min"

    @property
    def fn(self) -> Fn:
        """Combines two operands."""
        return {"sum": Fn.ADD, "max": Fn.MAXIMUM, "min": Fn.MINIMUM}[self]

    def neutral(self, dtype: DType) -> float:
        """The value that leaves it unchanged."""
        return 0 if self == Reduction.SUM else dtype.limits[self == Reduction.MIN]


@dataclass(frozen=True)
class Map(Op):
    """An element-wise function, whose operands are broadcast by name.

    Attributes:
        parameters: A leaky ReLU's slope, or the sizes of the whole tensor that is drawn at random.
    """

    fn: Fn
    parameters: tuple[float, ...] = ()

    def check(self, instruction: Instruction) -> None:
        inputs, result = instruction.inputs, instruction.output
        expect(self.fn.arity in (None, len(inputs)), f"It takes {self.fn.arity} operands.")
        dims = union(*(x.dims for x in inputs))
        expect(set(dims) == set(result.dims), "The result has the dimensions of all its operands.")
        if self.fn.result == Result.GIVEN:
            return
        operands = inputs[1:] if self.fn == Fn.SELECT else inputs
        expect(len({x.dtype for x in operands}) == 1, "The operands have one type.")
        dtype = DType.BOOL if self.fn.result == Result.BOOL else operands[0].dtype
        expect(result.dtype == dtype or "complex" in dtype, f"The result is of {dtype}.")

    def divisions(self, instruction: Instruction) -> Iterable[Division]:
        return divisions_by_name(instruction)


@dataclass(frozen=True)
class Reduce(Op):
    """Reduces the dimensions that the result lacks. A device reduces its own entries."""

    arity = 1
    how: Reduction

    def check(self, instruction: Instruction) -> None:
        (x,), result = instruction.inputs, instruction.output
        expect(among(x.dims, result.dims) == result.dims, "The result keeps the operand's order.")
        expect(x.dtype == result.dtype, "The result has the operand's type.")

    def cost(self, instruction: Instruction) -> float:
        return OPERATIONS_PER_ENTRY * max(x.size for x in instruction.values)

    def divisions(self, instruction: Instruction) -> Iterable[Division]:
        return divisions_by_name(instruction, sums=self.how == Reduction.SUM)


@dataclass(frozen=True)
class Contract(Op):
    """Multiplies two tensors in the result's type, and sums the dimensions that the result lacks.

    In a local program each operand is `[batch..., free..., summed...]` or
    `[batch..., summed..., free...]`, and the result is `[batch..., left free..., right free...]`.
    """

    arity = 2

    def check(self, instruction: Instruction) -> None:
        a, b, result = (set(x.dims) for x in instruction.values)
        expect(a ^ b <= result <= a | b, "It sums only dimensions that both operands have.")

    def flops(self, instruction: Instruction) -> float:
        return 2.0 * entries(union(*(x.dims for x in instruction.values)))

    def divisions(self, instruction: Instruction) -> Iterable[Division]:
        return divisions_by_name(instruction)


@dataclass(frozen=True)
class Cumsum(Op):
    """Running sums along the dimension at `position`."""

    arity = 1
    position: int
    exclusive: bool
    reverse: bool

    def check(self, instruction: Instruction) -> None:
        (x,), result = instruction.inputs, instruction.output
        expect((x.dims, x.dtype) == (result.dims, result.dtype), "The result is like the operand.")
        expect(self.position < len(x.dims), "The operand has a dimension at that position.")

    def divisions(self, instruction: Instruction) -> Iterable[Division]:
        return divisions_besides(instruction, self.position)


@dataclass(frozen=True)
class Accumulate(Op):
    """Combines a value over all micro-batches.

    Attributes:
        how: None stacks them along the result's first dimension. A second operand then tells
            which entry of that dimension is this micro-batch's.
    """

    how: Reduction | None
    reason: str  # The user's operation that needs the result.

    def check(self, instruction: Instruction) -> None:
        (x, *others), result = instruction.inputs, instruction.output
        expect(len(others) == (self.how is None), "Only a stack takes a second operand.")
        dims = union(*(y.dims for y in others), x.dims)
        expect((dims, x.dtype) == (result.dims, result.dtype), "The result is like the operand.")


class Role(enum.StrEnum):
    """Which of a convolution's three tensors an instruction computes."""

    IMAGE = "image"
    FILTER = "filter"
    RESPONSE = "response"

    def sorted(self, things: Sequence[T]) -> tuple[T, T, T]:
        """Reorders its two inputs and its output as image, filter and response, or back."""
        a, b, c = things
        return {"response": (a, b, c), "image": (c, b, a), "filter": (a, c, b)}[self]


@dataclass(frozen=True)
class Convolve(Op):
    """A convolution, or one of its two gradients.

    All three relate an image `[batch..., space..., in]`, a filter `[taps..., in, out]` and a
    response `[batch..., space..., out]`. Along each spatial dimension, response `i` sees the image
    from `i * stride - lead`, and the image is zero beyond its ends.

    Attributes:
        computes: The response, from the image and the filter; the image's gradient, from the
            response's and the filter; or the filter's, from the image and the response's.
    """

    arity = 2
    computes: Role
    strides: tuple[int, ...]
    leads: tuple[int, ...]

    def check(self, instruction: Instruction) -> None:
        image, kernel, response = (x.shape for x in self.computes.sorted(instruction.values))
        rank = len(self.strides)
        expect(
            len(kernel) == rank + 2 == len(self.leads) + 2, "The filter has a tap for each stride."
        )
        expect(
            (image[-1], response[-1]) == kernel[-2:], "The filter joins the two sets of channels."
        )
        expect(image[: -rank - 1] == response[: -rank - 1], "Image and response share a batch.")

    def flops(self, instruction: Instruction) -> float:
        _, kernel, response = self.computes.sorted(instruction.values)
        return 2.0 * response.size * entries(kernel.dims[:-1])

    def divisions(self, instruction: Instruction) -> Iterator[Division]:
        image, kernel, response = (
            len(x.dims) - 1 for x in self.computes.sorted(instruction.values)
        )
        batch = ((i, None, i) for i in range(image - len(self.strides)))
        channels = [(image, kernel - 1, None), (None, kernel, response)]
        for roles in itertools.chain(batch, channels):
            a, b, result = positions = self.computes.sorted(roles)
            sizes = (x.shape[p] for x, p in zip(instruction.values, positions) if p is not None)
            yield Division(next(sizes), (a, b), result)
