"""Turns a whole program into the local program that every device of a layout runs."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from meshipu.plan.builder import close
from meshipu.plan.layout import Layout
from meshipu.plan.program import Block, Dim, Instruction, Value
from meshipu.plan.sharding import Placement, Sharding, place

Rule = Callable[["Partition", Instruction], Value | Sequence[Value]]


class Partition(Sharding):
    """The local form of a whole program.

    Each rule leaves its result however is cheapest: transposed, split otherwise than the layout
    says, or as a partial sum. `fetch` converts it for each consumer, once for each form.
    """

    def __init__(
        self, program: Sequence[Instruction], layout: Layout, rules: dict[str, Rule]
    ) -> None:
        super().__init__(layout)
        self._rules = rules
        self._local: dict[Value, Value] = {}
        self._sources: dict[Value, Instruction] = {}
        self._slices: dict[tuple[Value, tuple[Dim, ...]], Value] = {}
        self.uses = collections.Counter(_inputs(program))
        self.add(program)

    def add(self, program: Iterable[Instruction]) -> None:
        """Partitions more instructions of the whole program."""
        for instruction in program:
            self.origin = instruction.origin
            if instruction.kind in ("input", "iota"):
                self._sources[instruction.output] = instruction
                continue
            results = self._rules[instruction.kind](self, instruction)
            results = [results] if isinstance(results, Value) else results
            self._local.update(zip(instruction.outputs, results, strict=True))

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

    def unfinished(self, x: Value) -> Value | None:
        """`x` as a partial sum, if it has one consumer, which can leave the summing for later."""
        local = self._local.get(x)
        if local is None or not local.partial or self.uses[x] > 1:
            return None
        return local if set(local.dims) == set(self.place(x).values()) else None

    def loop_rule(self, instruction: Instruction) -> Sequence[Value]:
        """Carries complete values. Only accumulators, which nothing reads, may stay partial."""
        condition, body = instruction.attrs["condition"], instruction.attrs["body"]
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
                results += self.effect("map", [total, term], [result], op="AddV2")
        local_body = close(scope, [*parameters, *totals], results)

        parameters = self._parameters(condition, initial)
        with self.inside_loop(parameters) as scope:
            self.add(condition.instructions)
            results = [self.exact(x) for x in condition.results]
        zeros = [self.arrange(self.literal(0, x.dtype), x.dims) for x in totals]
        options = instruction.attrs["options"]
        return self.loop(
            [*initial, *zeros], close(scope, parameters, results), local_body, options=options
        )

    def _parameters(self, block: Block, initial: Sequence[Value]) -> list[Value]:
        parameters = [Value(x.dims, x.dtype) for x in initial]
        self._local.update(zip(block.parameters, parameters))
        return parameters

    def _cut(self, x: Value, placement: Placement) -> Value:
        """Makes an input or a range in the wanted layout, which needs no collective."""
        source, dims = self._sources[x], tuple(placement[dim] for dim in x.dims)
        if source.kind == "iota":
            return self.index(dims[0])
        if (x, dims) not in self._slices:
            self._slices[x, dims] = self.source("input", dims, x.dtype, **source.attrs)
        return self._slices[x, dims]


def _inputs(program: Iterable[Instruction]) -> Iterator[Value]:
    for instruction in program:
        yield from instruction.inputs
        if instruction.kind == "loop":
            for block in (instruction.attrs["condition"], instruction.attrs["body"]):
                yield from _inputs(block.instructions)
                yield from block.results
