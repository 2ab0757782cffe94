"""A program, and the questions that passes ask about its dependencies."""

import graphlib
import heapq
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.layout import Mesh
from meshipu.ir.types import Value

# What must be fed, or must happen, for a value to be computed.
Needs = frozenset[Hashable]


@dataclass(frozen=True, eq=False)
class Program:
    """Instructions in dependency order. A pass returns a new one, whose results are in step.

    Attributes:
        results: What it hands out. The token of a `Write` stands for that write.
        parameters: Values that whoever runs it must supply. Most programs have none, and use
            `Input` and `Read` instead.
        mesh: The devices that each run a local program, with the `stage` axis if there is one.
            None for a whole program.
        micro_batches: How many values its `MicroBatch` takes.
        boundaries: The ranks after which the user allows a pipeline stage to end.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[Value, ...]
    parameters: tuple[Value, ...] = ()
    mesh: Mesh | None = None
    micro_batches: int = 1
    boundaries: tuple[int, ...] = ()

    def with_instructions(self, instructions: Iterable[Instruction]) -> Self:
        return replace(self, instructions=tuple(instructions))

    def with_results(self, results: Iterable[Value]) -> Self:
        return replace(self, results=tuple(results))

    @property
    def step(self) -> list[Instruction]:
        """Its instructions, but for those that only hand out results."""
        return [x for x in self.instructions if x.origin.phase != Phase.OUTPUT]

    @property
    def written(self) -> list[Value]:
        """The new values of its variables."""
        return [x for y in self.instructions if isinstance(y.op, ops.Write) for x in y.inputs]

    @property
    def has_gradients(self) -> bool:
        return any(x.origin.phase == Phase.BACKWARD for x in self.instructions)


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


def every_instruction(instructions: Iterable[Instruction]) -> Iterator[Instruction]:
    """These, each followed by those in its loops, branches and tasks."""
    for instruction in instructions:
        yield instruction
        op = instruction.op
        for block in (
            [x.block for x in op.work.values()] if isinstance(op, ops.Pipeline) else op.blocks
        ):
            yield from every_instruction(block.instructions)


def descendants(
    instructions: Sequence[Instruction], starts: Callable[[Instruction], bool]
) -> set[Value]:
    """The outputs of the instructions for which `starts` holds, and all that depends on them."""
    found: set[Value] = set()
    for instruction in instructions:
        if not found.isdisjoint(instruction.inputs) or starts(instruction):
            found.update(instruction.outputs)
    return found


def makers_of(instructions: Iterable[Instruction]) -> dict[Value, Instruction]:
    return {x: instruction for instruction in instructions for x in instruction.outputs}


def needs_of(
    instructions: Iterable[Instruction],
    counts: Callable[[Instruction], bool],
    given: Mapping[Value, Needs] | None = None,
) -> dict[Value, Needs]:
    """What each value needs: the feeds behind its inputs, and the instructions that `counts`.

    A run may fetch any subset of a program's results. So no pass may make a value need more than
    it did, or fetching logits would ask for labels. `given` has the needs of values from outside.
    """
    needs: dict[Value, Needs] = dict(given or {})
    nothing: Needs = frozenset()
    for instruction in instructions:
        op = instruction.op
        total: Needs = op.needs if isinstance(op, ops.Input) else nothing
        for x in instruction.inputs:
            own = needs.get(x, nothing)
            total = total if own <= total else own if total <= own else total | own
        if isinstance(op, ops.Accumulate):
            total = frozenset(x for x in total if not _is_micro_batch(x))
        if counts(instruction):
            total |= {instruction}
        for x in instruction.outputs:
            needs[x] = total
    return needs


def _is_micro_batch(need: Hashable) -> bool:
    return isinstance(need, Instruction) and isinstance(need.op, ops.MicroBatch)


def in_dependency_order(units: Sequence[Instruction]) -> list[Instruction]:
    """Keeps the given order, except that an instruction follows all that it depends on."""
    makers = makers_of(units)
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
