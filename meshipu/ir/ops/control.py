"""Ops that have instructions inside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from meshipu.errors import UserError
from meshipu.ir.instruction import Block, Form, Instruction, InvalidProgram, Op, expect
from meshipu.ir.timetable import Task, Timetable, validate
from meshipu.ir.types import DType, Symbol, Value


def _are_alike(first: Sequence[Value], second: Sequence[Value]) -> bool:
    return len(first) == len(second) and all(
        x.dtype == y.dtype and (x.shape == y.shape or not (x.static and y.static))
        for x, y in zip(first, second)
    )


@dataclass(frozen=True)
class Loop(Op):
    """Repeats `body` while `condition` holds. Its inputs are the initial values, then its captures.

    In a whole program the body may have more results than parameters. The loop then also gives the
    sum of each of those over its iterations.

    Attributes:
        options: The host framework's keyword arguments, if the user gave any.
        apart: The devices never meet inside, so each may take its own number of iterations.
    """

    has_effect = True
    condition: Block
    body: Block
    options: Symbol | None = None
    apart: bool = False

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.condition, self.body

    def with_blocks(self, blocks: Sequence[Block]) -> Self:
        return replace(self, condition=blocks[0], body=blocks[1])

    def check(self, instruction: Instruction) -> None:
        carried, count = self.body.parameters, len(self.body.parameters)
        for values in (instruction.inputs[:count], self.body.results[:count]):
            expect(_are_alike(carried, values), "A carried value keeps its type.")
        expect(_are_alike(self.body.results, instruction.outputs), "It gives the body's results.")
        expect([x.dtype for x in self.condition.results] == [DType.BOOL], "The test gives a bool.")

    def flops(self, instruction: Instruction) -> float:
        """Those of one iteration."""
        return sum(x.flops for x in self.body.instructions)

    def cost(self, instruction: Instruction) -> float:
        return sum(x.cost for x in self.body.instructions)


@dataclass(frozen=True)
class Cond(Op):
    """Runs one of two blocks. Its inputs are the condition, then their captures.

    Attributes:
        apart: The devices never meet inside, so each may take its own branch.
    """

    forms, has_effect = Form.LOCAL, True
    if_true: Block
    if_false: Block
    apart: bool = False

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.if_true, self.if_false

    def with_blocks(self, blocks: Sequence[Block]) -> Self:
        return replace(self, if_true=blocks[0], if_false=blocks[1])

    def check(self, instruction: Instruction) -> None:
        for block in self.blocks:
            expect(_are_alike(block.results, instruction.outputs), "Each branch gives its results.")


class Work(NamedTuple):
    """What one task of a pipeline does for one micro-batch.

    Attributes:
        block: It takes the micro-batch's number and the `carried` values. Its results are their
            next values, then those of `sends`.
        carried: Positions among the pipeline's carried values.
        sends: The values that each later task needs from this one.
    """

    block: Block
    carried: tuple[int, ...]
    sends: Mapping[Task, tuple[Value, ...]]


@dataclass(frozen=True, eq=False)
class Pipeline(Op):
    """Takes every micro-batch through some tasks, in the order of a timetable.

    Its inputs are the number of micro-batches, the initial carried values and the captures. Its
    outputs are the final carried values.
    """

    forms, has_effect = Form.LOCAL, True
    timetable: Timetable
    work: Mapping[Task, Work]

    __eq__, __hash__ = object.__eq__, object.__hash__

    def received_by(self, task: Task) -> list[Value]:
        return [x for work in self.work.values() for x in work.sends.get(task, ())]

    def check(self, instruction: Instruction) -> None:
        try:
            validate(self.timetable)
        except UserError as error:
            raise InvalidProgram(str(error)) from None
        expect(self.work.keys() == set(self.timetable.tasks), "Each task has its work.")
        carried = sorted(i for work in self.work.values() for i in work.carried)
        expect(carried == list(range(len(instruction.outputs))), "One task carries each value.")
        initial = instruction.inputs[1 : 1 + len(carried)]
        expect(_are_alike(initial, instruction.outputs), "A carried value keeps its type.")


@dataclass(frozen=True)
class Group(Op):
    """Runs `body`, which reads the instruction's inputs and makes its outputs, among others."""

    forms = Form.LOCAL
    body: tuple[Instruction, ...]

    def check(self, instruction: Instruction) -> None:
        # What leads to its outputs may be another place's work, which it repeats.
        makers = (x for x in self.body if not set(x.outputs).isdisjoint(instruction.outputs))
        expect(all(x.place == instruction.place for x in makers), "It runs at its outputs' place.")


@dataclass(frozen=True)
class Fused(Group):
    """A group that is compiled as one kernel."""


@dataclass(frozen=True)
class Function(Group):
    """A group that each device runs with one call."""


@dataclass(frozen=True)
class Tiled(Op):
    """Runs `tile`, a `Function`, on `count` equal parts of its operands, one after another.

    Attributes:
        cuts: The position at which each operand is cut. None gives every tile the whole.
        joins: The position at which each result is joined. None sums the tiles' results.
    """

    forms = Form.LOCAL
    tile: Instruction
    count: int
    cuts: tuple[int | None, ...]
    joins: tuple[int | None, ...]

    @property
    def body(self) -> tuple[Instruction, ...]:
        """The work on one tile."""
        assert isinstance(self.tile.op, Function)
        return self.tile.op.body

    def check(self, instruction: Instruction) -> None:
        positions = (*self.cuts, *self.joins)
        expect(len(instruction.values) == len(self.tile.values) == len(positions), "The tile fits.")
        for x, part, position in zip(instruction.values, self.tile.values, positions):
            shape = [n * (self.count if i == position else 1) for i, n in enumerate(part.shape)]
            expect(list(x.shape) == shape, "The tiles make up each operand and result.")
