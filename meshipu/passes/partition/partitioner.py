"""What the rules of partitioning share: the local form of each whole value so far."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from meshipu.ir import ops
from meshipu.ir.builder import close
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.layout import Layout
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, Value
from meshipu.passes.partition.sharding import Placement, Sharding, place
from meshipu.passes.partition.state import StateShards

Rule = Callable[["Partitioner", Instruction], Value | Sequence[Value]]


class Partitioner(Sharding):
    """The local form of a whole program.

    Each rule leaves its result however is cheapest: transposed, split otherwise than the layout
    says, or as a partial sum. `fetch` converts it for each consumer, once for each form.
    """

    def __init__(self, program: Program, layout: Layout, shards: StateShards, rule: Rule) -> None:
        super().__init__(layout, shards.axes)
        self.shards, self._rule = shards, rule
        self._local: dict[Value, Value] = {}
        self._sources: dict[Value, Instruction] = {}
        self._slices: dict[tuple[Value, tuple[Dim, ...]], Value] = {}
        self._uses = collections.Counter(_inputs(program.step))

    def add(self, instructions: Iterable[Instruction]) -> None:
        outer = self.layout
        for instruction in instructions:
            self.origin = instruction.origin
            self.layout = self.shards.layouts.get(instruction, self.given)
            results = self._rule(self, instruction)
            results = [results] if isinstance(results, Value) else results
            self._local.update(zip(instruction.outputs, results, strict=bool(results)))
        self.layout = outer

    def postpone(self, source: Instruction) -> Sequence[Value]:
        """Leaves an input or a range to be made for each consumer, in the layout that it wants."""
        self._sources[source.output] = source
        return ()

    def place(self, *values: Value, whole: Container[Dim] = ()) -> dict[Dim, Dim]:
        return place(self.layout, (dim for value in values for dim in value.dims), whole)

    def peek(self, x: Value) -> Value:
        """`x` as its rule left it."""
        if x.literal is not None:
            return x
        return self._local[x] if x in self._local else self._cut(x, self.place(x, whole=x.dims))

    def fetch(self, x: Value, placement: Placement | None = None) -> Value:
        """`x`, complete and split as `placement` or else the layout says, in any order."""
        placement = self.place(x) if placement is None else placement
        return self._cut(x, placement) if x in self._sources else self.move(self.peek(x), placement)

    def exact(self, x: Value, placement: Placement | None = None) -> Value:
        """Like `fetch`, with the dimensions in the order that `x` declares."""
        placement = self.place(x) if placement is None else placement
        return self.arrange(self.fetch(x, placement), tuple(placement[dim] for dim in x.dims))

    def unfinished(self, x: Value, layout: Layout | None = None) -> Value | None:
        """`x` as a partial sum, if it has one consumer, which can leave the summing for later.

        It has to be split as `layout` says. By default that is the user's, so that the gradients
        of a sharded weight's several uses are added up before they are scattered.
        """
        local = self._local.get(x)
        if local is None or not local.partial or self._uses[x] > 1:
            return None
        return (
            local if set(local.dims) == set(place(layout or self.given, x.dims).values()) else None
        )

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


def _inputs(program: Iterable[Instruction]) -> Iterator[Value]:
    for instruction in program:
        yield from instruction.inputs
        for block in instruction.op.blocks:
            yield from _inputs(block.instructions)
            yield from block.results
