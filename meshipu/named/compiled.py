"""Lets a program fetch any subset of a graph's tensors, over passes that take a fixed set.

The layout passes run once, with every result. A pipeline runs as a whole, so each set of totals
gets a *version* of the program: a pipeline of just the work for those, and what follows from them.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from meshipu.backends import Backend
from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Program, descendants, needed, needs_of
from meshipu.ir.types import DType, Value
from meshipu.named.translation import Translated
from meshipu.passes import LAYOUT_PASSES, form_pipelines, run
from meshipu.passes.options import Context
from meshipu.passes.pipeline.totals import is_total

Totals = frozenset[Instruction]


class Request(NamedTuple):
    """What one step computes.

    Attributes:
        program: Its results are the inputs of `writes`, then the tokens of any other assignments,
            then the fetched tensors.
        writes: Those that nothing waits for, which are to be carried out together.
        fetched: The values of the tensors.
    """

    program: Program
    writes: Sequence[Instruction]
    fetched: Sequence[Value]


class _Version(NamedTuple):
    program: Program
    values: dict[Value, Value]  # Its result, for each of the local program's that it can give.
    writes: dict[Value, Instruction]  # By their tokens.


class Compiled:
    """A whole program under one layout. It knows no devices, and adds nothing to a `tf.Graph`.

    Attributes:
        local: What each device runs, before pipelines are formed.
        reads: The instruction that reads each variable's slice.
    """

    def __init__(self, whole: Translated, context: Context, backend: Backend) -> None:
        self.whole, self._context = whole, context
        prepared = backend.prepare(whole.program, context)
        self.local = backend.optimize(run(LAYOUT_PASSES, prepared, context), context)
        instructions = self.local.instructions
        reads = {x.op.variables[0]: x for x in instructions if isinstance(x.op, ops.Read)}
        self.reads = {variable: reads[symbol] for variable, symbol in whole.variables.items()}
        # A write that something waits for, through `mtf.depend`, is a step like any other.
        self._awaited = {x for y in instructions for x in y.inputs if x.dtype == DType.TOKEN}
        self._versions: dict[Totals, _Version] = {}
        self._late = descendants(instructions, is_total)
        self._needs = needs_of(instructions, _is_visible) if self._late else {}
        self._standing = self._likely_totals()

    def request(self, assignments: Iterable[Any], tensors: Iterable[Any], alone: bool) -> Request:
        """The work for some mtf assignments and tensors.

        Args:
            alone: Whether they are all that a run will fetch. If not, gradients and scalars that
                need no further input share their pipeline, since they are likely to be fetched too.
        """
        tokens = [self._token(x) for x in dict.fromkeys(assignments)]
        values = [self._value(x) for x in tensors]
        version = self._version(self._totals_of([*tokens, *values]), alone)
        writes = [version.writes[version.values[x]] for x in tokens if x not in self._awaited]
        others = [version.values[x] for x in tokens if x in self._awaited]
        fetched = [version.values[x] for x in values]
        results = [*(x for write in writes for x in write.inputs), *others, *fetched]
        return Request(version.program.with_results(results), writes, fetched)

    def training(self) -> Program:
        """The work of all assignments. Planned first, it keeps the forward pass's values."""
        return self.request(self.whole.assignments, [], alone=False).program

    def _token(self, assignment: Any) -> Value:
        if assignment not in self.whole.positions or hasattr(assignment, "operation"):
            raise UserError(
                f"{getattr(assignment, 'name', assignment)!r} is not an assignment of the lowered "
                "graph. Pass what mtf.assign or an optimizer returned, outside of loops and before "
                "the lowering was made."
            )
        return self.local.results[self.whole.positions[assignment]]

    def _value(self, tensor: Any) -> Value:
        if tensor not in self.whole.positions:
            raise UserError(
                f"Cannot export {tensor.name!r}: it lies inside a loop, or was made after the "
                "lowering. Return it from the loop, or lower the graph again."
            )
        return self.local.results[self.whole.positions[tensor]]

    def _version(self, totals: Totals, alone: bool) -> _Version:
        if totals and not alone and totals <= self._standing:
            needs = frozenset().union(*(self._needs[total.output] for total in totals))
            totals = frozenset(x for x in self._standing if self._needs[x.output] <= needs)
        if totals not in self._versions:
            local = self.local
            beyond = descendants(local.instructions, lambda x: is_total(x) and x not in totals)
            results = [x for x in local.results if x not in beyond]
            program = run([form_pipelines], local.with_results(results), self._context)
            writes = {x.output: x for x in program.instructions if isinstance(x.op, ops.Write)}
            self._versions[totals] = _Version(program, dict(zip(results, program.results)), writes)
        return self._versions[totals]

    def _totals_of(self, wanted: Iterable[Value]) -> Totals:
        late = [x for x in wanted if x in self._late]
        return frozenset(filter(is_total, needed(self.local.instructions, late) if late else ()))

    def _likely_totals(self) -> Totals:
        """What a program that builds its own step fetches: updates, and its sweep's scalars."""
        scalars = self._totals_of(x for x in self._late if not x.dims)
        return self._totals_of(self.local.written) | {
            x for x in scalars if len(x.inputs) == 1 and self._late.isdisjoint(x.inputs)
        }


def _is_visible(instruction: Instruction) -> bool:
    return isinstance(instruction.op, ops.Print | ops.Write)
