"""An instruction applies an op to some values, and says where and for whom."""

import enum
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from meshipu.ir.types import Value, union

if TYPE_CHECKING:
    from meshipu.ir.ops import AnyOp

# Going through one entry in memory takes about as long as this many operations of a product.
OPERATIONS_PER_ENTRY = 16


class Phase(enum.StrEnum):
    """What part of a step an instruction belongs to."""

    FORWARD = "forward"
    BACKWARD = "backward"
    # All that follows from gradients, such as an optimizer's work.
    UPDATE = "update"
    # It only hands out a result, which may never be fetched. So no pass lets it sway a decision.
    OUTPUT = "output"


class Origin(NamedTuple):
    """The user's operation that an instruction came from.

    Attributes:
        name: For messages and traces.
        rank: The operation's position in the forward pass, which its gradient shares.
        line: Where the model made it, as in "net.py, line 3". It is never stored.
    """

    name: str = ""
    phase: Phase = Phase.FORWARD
    rank: int | None = None
    line: str = ""

    @property
    def described(self) -> str:
        """As a message names it."""
        return f"{self.name!r} ({self.line})" if self.line else repr(self.name)


class Form(enum.Flag):
    """The programs in which an op may stand."""

    WHOLE = enum.auto()  # It knows no layout.
    LOCAL = enum.auto()  # It is what each device runs on its slices.


class Division(NamedTuple):
    """A dimension along which the parts of an instruction are independent.

    It is given by its position in each operand and in the result. Every part needs the whole of an
    operand that has no position. If the result has none, it is the sum of the parts' results.
    """

    size: int
    operands: tuple[int | None, ...]
    result: int | None


class InvalidProgram(Exception):
    """A program breaks a rule of the representation. That is a fault of whatever made it."""


def expect(condition: object, rule: str) -> None:
    if not condition:
        raise InvalidProgram(rule)


@dataclass(frozen=True)
class Op:
    """A kind of instruction, with its attributes. Equal ops compute the same.

    Attributes:
        name: The class's name, as programs are printed.
        arity: The number of inputs, if it is fixed.
        is_source: It brings a value into the program.
        has_effect: It does more than compute its results, or may. It is never repeated or merged.
    """

    name: ClassVar[str]
    forms: ClassVar[Form] = Form.WHOLE | Form.LOCAL
    arity: ClassVar[int | None] = None
    is_source: ClassVar[bool] = False
    has_effect: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def is_pure(self) -> bool:
        """Whether running it again gives the same results and changes nothing."""
        return not (self.is_source or self.has_effect)

    @property
    def blocks(self) -> tuple["Block", ...]:
        """Those that it runs, which may use any of its instruction's inputs."""
        return ()

    def with_blocks(self, blocks: Sequence["Block"]) -> Self:
        return self

    def check(self, instruction: "Instruction") -> None:
        """The shape rule. Raises InvalidProgram unless the outputs fit the inputs."""
        raise NotImplementedError

    def flops(self, instruction: "Instruction") -> float:
        """The operations of a matrix product or a convolution. By convention, no others count."""
        return 0.0

    def cost(self, instruction: "Instruction") -> float:
        """Estimates one device's time, in operations of a matrix product."""
        touched = max(x.size for x in instruction.outputs)
        return self.flops(instruction) or OPERATIONS_PER_ENTRY * touched

    def divisions(self, instruction: "Instruction") -> Iterable[Division]:
        """The dimensions along which one device may compute a local instruction in parts."""
        return ()


@dataclass(frozen=True, eq=False, slots=True)
class Instruction:
    """One application of an op. Two instructions are the same only if they are one object.

    Attributes:
        place: Which copy of the mesh runs it: a pipeline stage's, or an IPU shard's.
        turn: When it runs in a pipeline of n stages: stage s has turn s going forward, and turn
            2 * n - 1 - s going backward.
        lane: Which of a device's cores its part of the work is meant for, counted from 1. Work
            that is not shared out has 0.
    """

    op: "AnyOp"
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin = Origin()  # noqa: RUF009
    place: int = 0
    turn: int = 0
    lane: int = 0

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    @property
    def values(self) -> tuple[Value, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def flops(self) -> float:
        return self.op.flops(self)

    @property
    def cost(self) -> float:
        return self.op.cost(self)

    @property
    def divisions(self) -> list[Division]:
        is_static = all(x.static for x in self.inputs)
        return [x for x in self.op.divisions(self) if x.size > 1] if is_static else []

    def beside(
        self, op: "AnyOp", inputs: Iterable[Value], outputs: Iterable[Value]
    ) -> "Instruction":
        """Another instruction with this one's origin, place, turn and lane."""
        where = self.origin, self.place, self.turn, self.lane
        return Instruction(op, tuple(inputs), tuple(outputs), *where)

    def moved(self, place: int, turn: int) -> "Instruction":
        """A copy that runs elsewhere, with all that is inside it."""
        if (place, turn) == (self.place, self.turn):
            return self
        op = self.op
        if blocks := op.blocks:
            inner = ((x, tuple(y.moved(place, turn) for y in x.instructions)) for x in blocks)
            op = op.with_blocks([replace(block, instructions=own) for block, own in inner])
        return Instruction(op, self.inputs, self.outputs, self.origin, place, turn, self.lane)

    def renamed(self, names: Mapping[Value, Value]) -> "Instruction":
        """A copy that reads other values in place of some, also inside its blocks."""
        op = self.op
        if blocks := op.blocks:
            op = op.with_blocks([block.renamed(names) for block in blocks])
        return self.beside(op, [names.get(x, x) for x in self.inputs], self.outputs)

    def copied(self, names: MutableMapping[Value, Value]) -> "Instruction":
        """A `renamed` copy with outputs of its own, which it adds to `names`."""
        copy, outputs = self.renamed(names), [x.twin() for x in self.outputs]
        names.update(zip(self.outputs, outputs))
        return self.beside(copy.op, copy.inputs, outputs)


@dataclass(frozen=True, eq=False)
class Block:
    """A part of a loop, a branch or a pipeline's task. It may also use values from outside."""

    parameters: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[Value, ...]

    def captures(self) -> list[Value]:
        return free_values(self.instructions, self.results, given=self.parameters)

    def renamed(self, names: Mapping[Value, Value]) -> "Block":
        instructions = tuple(x.renamed(names) for x in self.instructions)
        return Block(self.parameters, instructions, tuple(names.get(x, x) for x in self.results))


def free_values(
    instructions: Sequence[Instruction], results: Iterable[Value] = (), given: Iterable[Value] = ()
) -> list[Value]:
    """The values that `instructions` and `results` take from elsewhere, in order of first use."""
    at_hand = {value for instruction in instructions for value in instruction.outputs}
    at_hand.update(given)
    used = [*(value for instruction in instructions for value in instruction.inputs), *results]
    return [x for x in dict.fromkeys(used) if x.literal is None and x not in at_hand]


def divisions_by_name(instruction: Instruction, sums: bool = True) -> Iterator[Division]:
    """For an op that pairs dimensions up by name. If it `sums`, those that it drops count too."""
    values = instruction.values
    for dim in union(*(x.dims for x in values)):
        *operands, result = (x.dims.index(dim) if dim in x.dims else None for x in values)
        if result is not None or sums:
            yield Division(dim.local, tuple(operands), result)


def divisions_besides(instruction: Instruction, position: int) -> Iterator[Division]:
    """For an op that works along one position, and leaves the others where they are."""
    for other, size in enumerate(instruction.output.shape):
        if other != position:
            yield Division(size, (other,) * len(instruction.inputs), other)
