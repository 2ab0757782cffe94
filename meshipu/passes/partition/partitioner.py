"""What the rules of partitioning share: the local form of each whole value so far."""

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

from meshipu.ir import ops
from meshipu.ir.builder import close
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction, Phase
from meshipu.ir.layout import Layout
from meshipu.ir.program import Program, every_instruction, needed
from meshipu.ir.types import Dim, DType, Value, union
from meshipu.passes.partition.sharding import Placement, Sharding, place
from meshipu.passes.partition.sharing import kept_coarse
from meshipu.passes.partition.state import StateShards

Rule = Callable[["Partitioner", Instruction], Value | Sequence[Value]]

_SUMMING = ops.Accumulate | ops.Contract | ops.Convolve | ops.Reduce | ops.SegmentSum
_MOVING = ops.Arrange | ops.Rename | ops.Reshape
_LINEAR = tuple(map(ops.Map, (Fn.ADD, Fn.CAST, Fn.MUL, Fn.NEG, Fn.SELECT, Fn.SUB)))


class Partitioner(Sharding):
    """The local form of a whole program.

    Each rule leaves its result however is cheapest: transposed, split otherwise than the layout
    says, as a partial sum, or not yet rounded to 16 bits. `fetch` converts it for each consumer,
    once for each form.

    Attributes:
        addends: For some whole values, the others that have yet to be added to their partial sums.
    """

    def __init__(self, program: Program, layout: Layout, shards: StateShards, rule: Rule) -> None:
        super().__init__(layout, shards.axes)
        self.shards, self._program, self._rule = shards, program, rule
        self.addends: dict[Value, Sequence[Value]] = {}
        self._layouts = {**kept_coarse(layout, program.instructions), **shards.layouts}
        self._placements: dict[Hashable, Placement] = {}
        self._local: dict[Value, Value] = {}
        self._sources: dict[Value, Instruction] = {}
        self._slices: dict[tuple[Value, tuple[Dim, ...]], Value] = {}
        self._users: dict[Value, list[Instruction]] = collections.defaultdict(list)
        for x, user in _uses(_likely(program)):
            self._users[x].append(user)

    def add(self, instructions: Iterable[Instruction]) -> None:
        outer = self.layout
        for instruction in instructions:
            self.origin = instruction.origin
            self.layout = self._layouts.get(instruction, self.given)
            results = self._rule(self, instruction)
            results = [results] if isinstance(results, Value) else results
            self._local.update(zip(instruction.outputs, results, strict=bool(results)))
        self.layout = outer

    def postpone(self, source: Instruction) -> Sequence[Value]:
        """Leaves an input or a range to be made for each consumer, in the layout that it wants."""
        self._sources[source.output] = source
        return ()

    def place(self, *values: Value, whole: Collection[Dim] = ()) -> Placement:
        """A program has few shapes, and asks for them often."""
        key = self.layout.rules, tuple(value.dims for value in values), tuple(whole)
        if (found := self._placements.get(key)) is None:
            found = self._placements[key] = place(self.layout, union(*key[1]), whole)
        return found

    def peek(self, x: Value) -> Value:
        """`x` as its rule left it."""
        if x.literal is not None:
            return x
        if x in self.addends:
            return self.fetch(x)
        return self._local[x] if x in self._local else self._cut(x, self.place(x, whole=x.dims))

    def fetch(self, x: Value, placement: Placement | None = None) -> Value:
        """`x`, complete and split as `placement` or else the layout says, in any order."""
        placement = self.place(x) if placement is None else placement
        if x in self._sources:
            return self._cut(x, placement)
        return self.finish(self._local.get(x, x), self.addends.get(x, ()), placement, x.dtype)

    def finish(
        self, local: Value, addends: Iterable[Value], placement: Placement, dtype: DType
    ) -> Value:
        """Moves a local value, and then adds some whole values to it."""
        total = self.move(local, placement, dtype)
        for addend in addends:
            total = self.emit(ops.Map(Fn.ADD), [total, self.fetch(addend, placement)], total.dims)
        return total

    def exact(self, x: Value, placement: Placement | None = None) -> Value:
        """Like `fetch`, with the dimensions in the order that `x` declares."""
        placement = self.place(x) if placement is None else placement
        return self.arrange(self.fetch(x, placement), tuple(placement[dim] for dim in x.dims))

    def unfinished(self, x: Value, with_addends: bool = False) -> Value | None:
        """`x` as a partial sum, if it has one consumer, which can leave the summing for later.

        Args:
            with_addends: Whether the consumer will see to any `addends`, which this lacks.
        """
        local = self._local.get(x)
        if local is None or not local.partial or len(self._users[x]) > 1:
            return None
        return local if with_addends or x not in self.addends else None

    @functools.cached_property
    def rounded(self) -> set[Value]:
        """The whole values that are only sums and products of 16-bit numbers.

        Their terms have been rounded already, so rounding a device's share of them adds little.
        """
        found: set[Value] = set()
        for x in every_instruction(self._program.instructions):
            operands = [y for y in x.inputs if y.dtype.is_float and y.literal is None]
            is_linear = isinstance(x.op, (_SUMMING, _MOVING)) or x.op in _LINEAR
            if is_linear and operands and all(y in found or y.dtype.bytes == 2 for y in operands):
                found.update(x.outputs)
        return found

    def only_user(self, x: Value) -> Instruction | None:
        return self._users[x][0] if len(self._users[x]) == 1 else None

    def loop_rule(self, instruction: Instruction, op: ops.Loop) -> Sequence[Value]:
        """Carries complete values. Only accumulators, which nothing reads, may stay partial."""
        condition, body = op.condition, op.body
        count = len(body.parameters)
        initial = [self.exact(x) for x in instruction.inputs[:count]]

        parameters = self._parameters(body, initial)
        with self.inside_loop(parameters) as scope:
            self.add(body.instructions)
            results = [self.exact(x) for x in body.results[:count]]
            terms = [self.unfinished(x) or self.fetch(x) for x in body.results[count:]]
            totals = [Value(x.dims, x.dtype, x.partial) for x in terms]
            for total, term in zip(totals, terms):
                result = Value(term.dims, term.dtype, term.partial)
                results += self.effect(ops.Map(Fn.ADD), [total, term], [result])
        local_body = close(scope, [*parameters, *totals], results)

        parameters = self._parameters(condition, initial)
        with self.inside_loop(parameters) as scope:
            self.add(condition.instructions)
            results = [self.exact(x) for x in condition.results]
        zeros = [self.arrange(self.literal(0, x.dtype), x.dims) for x in totals]
        return self.loop(
            [*initial, *zeros], close(scope, parameters, results), local_body, op.options
        )

    def _parameters(self, block: Block, initial: Sequence[Value]) -> list[Value]:
        parameters = [Value(x.dims, x.dtype) for x in initial]
        self._local.update(zip(block.parameters, parameters))
        return parameters

    def _cut(self, x: Value, placement: Placement) -> Value:
        """Makes an input or a range in the wanted layout, which needs no collective."""
        source, dims = self._sources[x], tuple(placement[dim] for dim in x.dims)
        if isinstance(source.op, ops.Iota):
            return self.index(dims[0])
        if (x, dims) not in self._slices:
            self._slices[x, dims] = self.source(source.op, dims, x.dtype)
        return self._slices[x, dims]


def _likely(program: Program) -> list[Instruction]:
    """The step, without the gradients that no update needs, such as those of masks."""
    if not program.written:
        return program.step
    live = set(needed(program.instructions, program.written))
    return [x for x in program.step if x in live or x.origin.phase != Phase.BACKWARD]


def _uses(program: Iterable[Instruction]) -> Iterator[tuple[Value, Instruction]]:
    for instruction in program:
        yield from ((x, instruction) for x in instruction.inputs)
        for block in instruction.op.blocks:
            yield from _uses(block.instructions)
            yield from ((x, instruction) for x in block.results)
