"""Ops in which devices meet."""

from dataclasses import dataclass, field

from meshipu.ir.instruction import Form, Instruction, Op, expect
from meshipu.ir.ops.arithmetic import Reduction
from meshipu.ir.ops.movement import Copy
from meshipu.ir.types import Value


@dataclass(frozen=True)
class Collective(Op):
    """It has a result for each operand. Several operands travel together, as a *bucket*.

    Attributes:
        axes: The devices that differ only along these meet, in the order of `Mesh.groups`. A
            dimension that gains or loses them has them as its last axes, in this order.
        group_size: If set, only each run of so many of them meets.
        joins_bucket: It may be merged with others of its kind.
    """

    forms = Form.LOCAL
    axes: tuple[str, ...]
    group_size: int | None = field(default=None, kw_only=True)
    joins_bucket: bool = field(default=False, kw_only=True)

    def check(self, instruction: Instruction) -> None:
        expect(len(instruction.inputs) == len(instruction.outputs), "Each operand has a result.")
        for x, result in zip(instruction.inputs, instruction.outputs):
            expect(x.dtype == result.dtype, "A result has its operand's type.")
            if x.static and result.static:
                sizes = ([dim.size for dim in y.dims] for y in (x, result))
                expect(next(sizes) == next(sizes), "A result has its operand's dimensions.")
                self._check_splits(x, result)

    def _check_splits(self, x: Value, result: Value) -> None:
        raise NotImplementedError

    def _gains(self, before: Value, after: Value) -> bool:
        """Whether `after` has a dimension of `before`, divided further by the axes."""
        return any(
            new.axes == (*old.axes, *self.axes) and new.divides(old._replace(name=new.name))
            for old, new in zip(before.dims, after.dims)
        )


@dataclass(frozen=True)
class AllReduce(Collective):
    """Every device gets the sum, or the extreme, of all their tensors."""

    how: Reduction
    joins_bucket: bool = field(default=True, kw_only=True)

    def _check_splits(self, x: Value, result: Value) -> None:
        expect(x.shape == result.shape and not result.partial, "The result is complete.")


@dataclass(frozen=True)
class ReduceScatter(Collective):
    """Every device gets its own part of the sum of all their tensors."""

    def _check_splits(self, x: Value, result: Value) -> None:
        expect(set(self.axes) <= set(x.partial) - set(result.partial), "It finishes a sum.")
        expect(self._gains(x, result), "The result is split over the axes.")


@dataclass(frozen=True)
class AllGather(Collective):
    """Every device gets all their parts of the dimension that the axes split."""

    def _check_splits(self, x: Value, result: Value) -> None:
        expect(self._gains(result, x), "It joins the parts of a dimension.")


@dataclass(frozen=True)
class AllToAll(Collective):
    """Moves the axes from the dimension that they split to another."""

    def _check_splits(self, x: Value, result: Value) -> None:
        moves = self._gains(x, result) and self._gains(result, x)
        expect(moves, "The axes move to another dimension.")


@dataclass(frozen=True)
class Exchange(Collective):
    """A `Window` along a split dimension, which has one result.

    Attributes:
        routes: For each device along the axes, the sender and the copy of each run that it gets.
    """

    position: int
    routes: tuple[tuple[tuple[int, Copy], ...], ...]

    def check(self, instruction: Instruction) -> None:
        parts = instruction.output.dims[self.position].parts
        expect(len(self.routes) == parts, "Each device along the axes has a route.")
        for sender, copy in (step for route in self.routes for step in route):
            expect(0 <= sender < parts, "A sender lies along the axes.")
            copy.check(instruction, self.position)
