"""The program form: values with named dimensions, and instructions in dependency order.

One form serves every phase. A *whole* program knows no layout. Partitioning turns it into the
*local* program that each device runs, with collectives spelled out. Scheduling nests those
instructions into fused blocks and stages. `docs/architecture.md` lists the kinds of instruction.
"""

import functools
import graphlib
import heapq
import itertools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

_ITEM_SIZES = {"bool": 1, "token": 0, "complex64": 8, "complex128": 16}

COLLECTIVES = frozenset({"all_reduce", "all_gather", "all_to_all", "exchange", "reduce_scatter"})
SOURCES = frozenset({"coordinate", "input", "key", "read"})
EFFECTS = frozenset({"after", "call", "cond", "foreign", "loop", "pipeline", "print", "write"})
# Element-wise ops that, on integers, fail for some right-hand sides.
INTEGER_DIVISIONS = frozenset({"FloorDiv", "FloorMod", "Pow"})


class Dim(NamedTuple):
    """A dimension of `size` entries, split into `parts` over mesh axis `axis`."""

    name: str
    size: int
    axis: str | None = None
    parts: int = 1

    @property
    def local(self) -> int:
        """Entries on each device. An uneven split is padded at the end, with arbitrary values."""
        return -(-self.size // self.parts)

    @property
    def padded(self) -> bool:
        return self.size % self.parts != 0

    @property
    def whole(self) -> "Dim":
        return Dim(self.name, self.size)

    def span(self, coordinate: int) -> tuple[int, int]:
        """The start and length of the real entries of one part."""
        start = min(coordinate * self.local, self.size)
        return start, min(self.local, self.size - start)


Dims = tuple[Dim, ...]


@dataclass(eq=False, slots=True)
class Value:
    """A tensor.

    Attributes:
        dims: Its dimensions, in the order in which they lie in memory.
        dtype: A TensorFlow type name, or "token" for the completion of a side effect.
        partial: Mesh axes over which the devices' tensors have yet to be summed.
        literal: The number or array, for a constant. No instruction produces such a value.
        static: Whether `dims` tell the whole shape. Plain TensorFlow ops may leave it open.
    """

    dims: Dims
    dtype: str
    partial: tuple[str, ...] = ()
    literal: Any = None
    static: bool = True

    def twin(self) -> "Value":
        """Another value of the same type."""
        return Value(self.dims, self.dtype, self.partial, None, self.static)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape on one device."""
        return tuple(dim.local for dim in self.dims)

    @property
    def size(self) -> int:
        return entries(self.dims)

    @property
    def bytes(self) -> int:
        return entries(self.dims) * _bits(self.dtype) // 8


@functools.lru_cache(maxsize=4096)
def entries(dims: Dims) -> int:
    """The number of entries on one device. A program has few shapes, and asks for them often."""
    return math.prod(dim.local for dim in dims)


@functools.cache
def _bits(dtype: str) -> int:
    if dtype in _ITEM_SIZES:
        return 8 * _ITEM_SIZES[dtype]
    return int("".join(filter(str.isdigit, dtype)) or "64")


@dataclass(eq=False, slots=True)
class Instruction:
    """One operation.

    Attributes:
        origin: The name of the user's operation that it came from.
        place: Which copy of the mesh runs it: a pipeline stage's, or a shard's.
        lane: Which of a device's lanes it belongs to, counted from 1. Others have 0.
    """

    kind: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    origin: str = ""
    place: int = 0
    lane: int = 0

    @property
    def is_pure(self) -> bool:
        """Whether running it again gives the same results and changes nothing."""
        return not (self.kind in EFFECTS or self.kind in SOURCES or self.attrs.get("stateful"))

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


class Block(NamedTuple):
    """A part of a loop, a branch or a pipeline's task. It may also use values from outside."""

    parameters: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    results: tuple[Value, ...]

    def captures(self) -> list[Value]:
        return free_values(self.instructions, self.results, given=set(self.parameters))


class Piece(NamedTuple):
    """A run of entries that a `window` copies from an operand to its result."""

    operand: int
    source: int
    length: int
    target: int


def needed(
    instructions: Sequence[Instruction], wanted: Iterable[Value], known: Container[Value] = ()
) -> list[Instruction]:
    """The instructions that computing `wanted` takes, if the `known` values are at hand."""
    missing, kept = set(wanted), []
    for instruction in reversed(instructions):
        for value in instruction.outputs:
            if value in missing and value not in known:
                kept.append(instruction)
                missing.update(instruction.inputs)
                break
    return kept[::-1]


def in_dependency_order(units: Sequence[Instruction]) -> list[Instruction]:
    """Keeps the given order, except that an instruction follows all that it depends on."""
    makers = {x: unit for unit in units for x in unit.outputs}
    rank = {unit: position for position, unit in enumerate(units)}
    sorter = graphlib.TopologicalSorter(
        {u: [makers[x] for x in u.inputs if x in makers] for u in units}
    )
    sorter.prepare()
    ordered: list[Instruction] = []
    ready: list[int] = []
    while sorter.is_active():
        for unit in sorter.get_ready():
            heapq.heappush(ready, rank[unit])
        ordered.append(units[heapq.heappop(ready)])
        sorter.done(ordered[-1])
    return ordered


T = TypeVar("T")


class Partners(Generic[T]):
    """Sets of things that grow by joining. Each is known by its leader."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def join(self, new: T, *others: T) -> None:
        """Has `new`, which is in no set yet, lead the sets of the `others`."""
        self._parents[new] = new
        for other in others:
            self._parents[self.leader(other)] = new

    def leader(self, x: T) -> T:
        while (parent := self._parents[x]) is not x:
            self._parents[x] = self._parents[parent]
            x = parent
        return x


def descendants(
    instructions: Sequence[Instruction], starts: Callable[[Instruction], bool]
) -> set[Value]:
    """The outputs of the instructions for which `starts` holds, and all that depends on them."""
    found: set[Value] = set()
    for instruction in instructions:
        if starts(instruction) or not found.isdisjoint(instruction.inputs):
            found.update(instruction.outputs)
    return found


def free_values(
    instructions: Sequence[Instruction], results: Iterable[Value] = (), given: Container[Value] = ()
) -> list[Value]:
    """The values that `instructions` and `results` take from elsewhere, in order of first use."""
    made = {value for instruction in instructions for value in instruction.outputs}
    used = [*(value for instruction in instructions for value in instruction.inputs), *results]
    return [
        v for v in dict.fromkeys(used) if v.literal is None and v not in made and v not in given
    ]


def union(*groups: Iterable[Dim]) -> Dims:
    """Every dimension once, in order of first appearance."""
    return tuple(dict.fromkeys(itertools.chain(*groups)))


def without(dims: Iterable[Dim], dropped: Container[Dim]) -> Dims:
    return tuple(dim for dim in dims if dim not in dropped)


def among(dims: Iterable[Dim], kept: Container[Dim]) -> Dims:
    return tuple(dim for dim in dims if dim in kept)


def volume(dims: Iterable[Dim]) -> int:
    """The number of entries over all devices."""
    return math.prod(dim.size for dim in dims)
