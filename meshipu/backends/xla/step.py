"""A closed local program, compiled: one function, or one for each part of each stage's work."""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np

from meshipu.backends.xla import arrays
from meshipu.backends.xla.arrays import Held
from meshipu.backends.xla.functions import Body, Function
from meshipu.backends.xla.levels import Level, Work, cut, homes_of, updates_of
from meshipu.backends.xla.memory import Memory
from meshipu.backends.xla.pipeline import Pipeline
from meshipu.backends.xla.sites import Feeds, Site, source_of
from meshipu.backends.xla.tracing import NO_FAULT
from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.layout import Part
from meshipu.ir.program import Program, every_instruction, makers_of, needed
from meshipu.ir.types import Dim, DType, Symbol, Value

_FAULT = (Dim("fault", len(NO_FAULT)),)


class StrayIndex(UserError):
    """An index is out of range, so the step has written nothing."""


class Step:
    """Computes the results of a program. A token among them stands for its write.

    Args:
        sites: That of each place.
        symbols: As for `Tracer`.

    Attributes:
        variables: Those that it reads or writes.
        written: The new value of each that it writes.
        functions: All that it compiles, in the order in which they first run.
    """

    def __init__(
        self, program: Program, sites: Sequence[Site], symbols: Mapping[Symbol, Any]
    ) -> None:
        self._program, self.sites, self._symbols = program, sites, symbols
        instructions, homes = needed(program.instructions, program.results), homes_of(program)
        everything = [x.op for x in every_instruction(instructions)]
        checks = dict.fromkeys(op for op in everything if isinstance(op, ops.CheckRange))
        self._input_checks = [(op, op.input) for op in checks if op.input]
        self._checks = [op for op in checks if not op.input]
        self._faults = [Value(_FAULT, DType.INT32) for _ in sites if self._checks]
        self._prints = any(isinstance(op, ops.Print) for op in everything)
        self._fed = {x.output: source for x in instructions if (source := source_of(x))}
        updates = list(updates_of(instructions, homes))
        self.written = {x.target.variable: x.new for x in updates}
        read = {v for op in everything if isinstance(op, ops.Read) for v in op.variables}
        self.variables = {v: home for v, home in homes.items() if v in read or v in self.written}
        makers = makers_of(instructions)
        self._places = {x: makers[x].place if x in makers else 0 for x in program.results}
        levels = cut(instructions, self._places, updates, len(sites) > 1)
        for place in range(len(self._faults)):  # Each place learns of a fault at any other.
            levels[-1].work.setdefault(place, Work())
        self.functions: list[Function] = []
        self._levels = [self._compile(level, level is levels[-1]) for level in levels]

    def run(self, state: MutableMapping[Symbol, Held], feeds: Feeds) -> list[Held]:
        """Starts the step, and replaces the variables in `state`. Their old arrays are spent.

        It waits for the devices only if they have to check indices, or to print.
        """
        for check, symbol in self._input_checks:
            _check_on_host(check, feeds[symbol])
        memory = Memory(self.sites, {x: feeds[source] for x, source in self._fed.items()})
        for place, x in enumerate(self._faults):
            memory.store([x], [arrays.place(self.sites[place], x, NO_FAULT)], place)
        for variable, (place, x) in self.variables.items():
            memory.store([x], [state[variable]], place)
        for functions, pipelines, spent in self._levels:
            arguments = [memory.fetch(x.inputs, x.place) for x in functions]
            for function in functions:
                memory.store(function.outputs, function(arguments.pop(0)), function.place)
            for pipeline in pipelines:
                pipeline.run(memory)
            memory.drop(spent)
        for variable, x in self.written.items():
            (state[variable],) = memory.fetch([x], self.variables[variable].place)
        if self._prints:
            jax.effects_barrier()
        self._raise_any_fault(memory)
        results = ((x, self._places[x]) for x in self._program.results)
        return [None if x.dtype == DType.TOKEN else memory.fetch([x], at)[0] for x, at in results]

    def read(self, position: int, result: Held) -> dict[Part, np.ndarray]:
        """The parts of one of `run`'s results that this host answers for."""
        site = self.sites[self._places[x := self._program.results[position]]]
        return arrays.read(site, x, result, arrays.first_copies(site, x))

    def _raise_any_fault(self, memory: Memory) -> None:
        for place, (site, x) in enumerate(zip(self.sites, self._faults)):
            (fault,) = memory.fetch([x], place)
            for found in arrays.read(site, x, fault, [(0,)]).values():
                if found[0]:
                    (index,) = np.array(found[1:]).view(np.int64)
                    raise StrayIndex(self._checks[found[0] - 1].complaint(index))

    def _compile(
        self, level: Level, is_last: bool
    ) -> tuple[list[Function], list[Pipeline], list[Value]]:
        def define(body: Body, place: int) -> Function:
            if self._faults:
                own = self._faults[place]
                body = body._replace(faults=self._faults if is_last else [own], fault=own)
            function = Function(body, place, self.sites[place], self._symbols, self._checks)
            self.functions.append(function)
            return function

        work = sorted(level.work.items())
        functions = [define(Body(x.instructions, x.results, {}, x.updates), at) for at, x in work]
        return functions, [Pipeline(x, define) for x in level.pipelines], level.spent


def _check_on_host(check: ops.CheckRange, indices: np.ndarray) -> None:
    if indices.size:
        worst = indices.min() if indices.min() < check.lowest else indices.max()
        if not check.lowest <= worst < check.size:
            raise StrayIndex(check.complaint(worst))
