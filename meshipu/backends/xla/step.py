"""A closed local program, compiled: one function, or one for each part of each stage's work."""

import collections
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from meshipu.backends.xla import arrays
from meshipu.backends.xla.arrays import Held
from meshipu.backends.xla.functions import Body, Function, Update
from meshipu.backends.xla.memory import Memory
from meshipu.backends.xla.pipeline import Pipeline
from meshipu.backends.xla.sites import Site
from meshipu.backends.xla.tracing import NO_FAULT
from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Part
from meshipu.ir.program import Program, every_instruction, makers_of, needed
from meshipu.ir.types import Dim, DType, Symbol, Value

# What a run is given for each `Input`'s symbol, and for each `Key`.
Feeds = Mapping[Symbol | ops.Key, np.ndarray]


class StrayIndex(UserError):
    """An index is out of range, so the step has written nothing."""


class Home(NamedTuple):
    """Where a variable lies, and its value at the start of a step."""

    place: int
    value: Value


def homes_of(program: Program) -> dict[Symbol, Home]:
    """A variable that is never read lies where it is written."""
    homes: dict[Symbol, Home] = {}
    for instruction in program.instructions:
        if isinstance(op := instruction.op, ops.Read):
            homes |= {
                v: Home(instruction.place, x) for v, x in zip(op.variables, instruction.outputs)
            }
        elif isinstance(op, ops.Write):
            for target, (x, *_) in op.paired(instruction.inputs):
                homes.setdefault(target.variable, Home(instruction.place, x.twin()))
    return homes


class Step:
    """Computes the results of a program. A token among them stands for its write.

    Work is cut into *levels*, which count back from the last. A value that changes place, or goes
    into or out of a pipeline, ends a level. All work is as late as it can be, so that an
    optimizer's is compiled together with the writes, which the last level makes in place.

    Args:
        sites: That of each place.
        symbols: As for `Tracer`.

    Attributes:
        variables: Those that it reads or writes.
        written: The new value of each that it writes.
    """

    def __init__(
        self, program: Program, sites: Sequence[Site], symbols: Mapping[Symbol, Any]
    ) -> None:
        self._program, self.sites, self._symbols = program, sites, symbols
        instructions, homes = needed(program.instructions, program.results), homes_of(program)
        everything = [x.op for x in every_instruction(instructions)]
        checks = dict.fromkeys(op for op in everything if isinstance(op, ops.CheckRange))
        self._fed = {x.output: x.op for x in instructions if isinstance(x.op, ops.Input | ops.Key)}
        self._input_checks = [(op, op.input) for op in checks if op.input]
        self._checks = [op for op in checks if not op.input]
        self._prints = any(isinstance(op, ops.Print) for op in everything)
        self._faults = [
            Value((Dim("fault", len(NO_FAULT)),), DType.INT32) for _ in sites if self._checks
        ]
        updates = list(_updates(instructions, homes))
        self.written = {x.target.variable: x.new for x in updates}
        read = {v for op in everything if isinstance(op, ops.Read) for v in op.variables}
        self.variables = {v: home for v, home in homes.items() if v in read or v in self.written}
        makers = makers_of(instructions)
        self._places = [makers[x].place if x in makers else 0 for x in program.results]
        self._levels = self._cut(instructions, updates)

    @property
    def functions(self) -> list[Function]:
        """In the order in which they first run."""
        parts = (part for level in self._levels for part in level.parts)
        return [
            y for x in parts for y in (x.functions.values() if isinstance(x, Pipeline) else [x])
        ]

    def run(self, state: MutableMapping[Symbol, Held], feeds: Feeds) -> list[Held]:
        """Starts the step, and replaces the variables in `state`. Their old arrays are spent.

        It waits for the devices only if they have to check indices, or to print.
        """
        for check, symbol in self._input_checks:
            _check_on_host(check, feeds[symbol])
        fed = {
            x: feeds[op.tensor if isinstance(op, ops.Input) else op] for x, op in self._fed.items()
        }
        memory = Memory(self.sites, fed)
        for place, x in enumerate(self._faults):
            memory.store([x], [arrays.place(self.sites[place], x, NO_FAULT)], place)
        for variable, (place, x) in self.variables.items():
            memory.store([x], [state[variable]], place)
        for parts, spent in self._levels:
            functions = [x for x in parts if isinstance(x, Function)]
            arguments = [memory.fetch(x.inputs, x.place) for x in functions]
            for function in functions:
                memory.store(function.outputs, function(arguments.pop(0)), function.place)
            for pipeline in (x for x in parts if isinstance(x, Pipeline)):
                pipeline.run(memory)
            memory.drop(spent)
        for variable, x in self.written.items():
            (state[variable],) = memory.fetch([x], self.variables[variable].place)
        if self._prints:
            jax.effects_barrier()
        self._raise_any_fault(memory)
        results = zip(self._program.results, self._places)
        return [None if x.dtype == DType.TOKEN else memory.fetch([x], at)[0] for x, at in results]

    def read(self, position: int, result: Held) -> dict[Part, np.ndarray]:
        """The parts of one of `run`'s results that this host answers for."""
        site, x = self.sites[self._places[position]], self._program.results[position]
        return arrays.read(site, x, result, arrays.first_copies(site, x))

    def _raise_any_fault(self, memory: Memory) -> None:
        for place, (site, x) in enumerate(zip(self.sites, self._faults)):
            (fault,) = memory.fetch([x], place)
            for found in arrays.read(site, x, fault, [(0,)]).values():
                if found[0]:
                    (index,) = np.array(found[1:]).view(np.int64)
                    raise StrayIndex(self._checks[found[0] - 1].complaint(index))

    def _cut(
        self, instructions: Sequence[Instruction], updates: Sequence[Update]
    ) -> list["_Level"]:
        last: dict[int, list[Update]] = {place: [] for place, _ in enumerate(self._faults)}
        users: dict[Value, set[tuple[int, int | None]]] = collections.defaultdict(set)
        for update in updates:
            last.setdefault(place := self.variables[update.target.variable].place, []).append(
                update
            )
            for x in update.given:
                users[x].add((0, place))
        work: dict[tuple[int, int], list[Instruction]] = {
            (0, x): [] for x in (*last, *self._places)
        }
        levels: dict[int, list[Function | Pipeline]] = collections.defaultdict(list)
        ends: dict[Value, int] = {}
        for instruction in reversed(instructions):
            if isinstance(op := instruction.op, ops.Input | ops.Key | ops.Read | ops.Write):
                continue
            is_staged = isinstance(op, ops.Pipeline) and len(self.sites) > 1
            at = None if is_staged else instruction.place
            later = (n + (at is None or p != at) for x in instruction.outputs for n, p in users[x])
            level = max([int(self._comes_early(instruction)), *later])
            for x in instruction.inputs:
                users[x].add((level, at))
                ends[x] = min(level, ends.get(x, level))
            if isinstance(op, ops.Pipeline) and is_staged:
                levels[level].append(Pipeline(instruction, op, self._define))
            else:
                work.setdefault((level, instruction.place), []).append(instruction)
        results = dict(zip(self._program.results, self._places))
        for (level, place), own in sorted(work.items()):
            made = (x for instruction in own for x in instruction.outputs)
            sent = [x for x in made if users[x] - {(level, place)} or (level and x in results)]
            wanted = [x for x, at in results.items() if at == place and not level]
            body = Body(own[::-1], [*sent, *wanted], {}, [] if level else last.get(place, []))
            levels[level].append(self._define(body, place, is_last=not level))
        kept = {*results, *(x for update in updates for x in (*update.given, update.old))}
        return [
            _Level(levels[n], [x for x in ends if ends[x] == n and x not in kept])
            for n in sorted(levels, reverse=True)
        ]

    def _comes_early(self, instruction: Instruction) -> bool:
        """Every place has to know of a fault before any of them writes."""
        inside = (x.op for x in every_instruction([instruction]))
        return len(self.sites) > 1 and any(
            isinstance(op, ops.Pipeline) or op in self._checks for op in inside
        )

    def _define(self, body: Body, place: int, is_last: bool = False) -> Function:
        if self._faults:
            own = self._faults[place]
            body = body._replace(faults=self._faults if is_last else [own], fault=own)
        return Function(body, place, self.sites[place], self._symbols, self._checks)


class _Level(NamedTuple):
    parts: Sequence[Function | Pipeline]
    spent: Sequence[Value]  # No later level needs these.


def _updates(instructions: Sequence[Instruction], homes: Mapping[Symbol, Home]) -> Iterator[Update]:
    writes = {x.op.assignment: (x, x.op) for x in instructions if isinstance(x.op, ops.Write)}
    news = {variable: home.value.twin() for variable, home in homes.items()}
    for instruction, op in writes.values():
        for target, given in op.paired(instruction.inputs):
            yield Update(target, given, homes[target.variable].value, news[target.variable])


def _check_on_host(check: ops.CheckRange, indices: np.ndarray) -> None:
    if indices.size:
        worst = indices.min() if indices.min() < check.lowest else indices.max()
        if not check.lowest <= worst < check.size:
            raise StrayIndex(check.complaint(worst))
