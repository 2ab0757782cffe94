"""Gathers a local program's work on one micro-batch into `Pipeline` instructions."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from meshipu.ir import ops, timetable
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, Origin, free_values
from meshipu.ir.program import Program, makers_of, needed
from meshipu.ir.types import DType, Value
from meshipu.passes.options import Context
from meshipu.passes.pipeline.assembly import Carried, pipeline
from meshipu.passes.pipeline.tasks import share_out
from meshipu.passes.pipeline.totals import is_total, sweeps

_ORIGIN = Origin("pipeline")


def form_pipelines(program: Program, context: Context) -> Program:
    """Makes a pipeline for each sweep that the results take, of just the work that they need.

    What comes before the pipelines stays as it is, and what follows from them is copied. So
    programs that were formed for different results can run together, and share the former.
    """
    if program.micro_batches == 1:
        return program
    forming = _Forming(program, context)
    for totals in sweeps(program.instructions, program.results):
        forming.add_pipeline(totals)
    results = forming.follow(program.results)
    return replace(program, instructions=tuple(forming.instructions), results=results)


class _Forming:
    def __init__(self, program: Program, context: Context) -> None:
        self._stages, self._schedule = context.layout.mesh.stages, context.options.schedule
        self._count = Value((), DType.INT32, literal=program.micro_batches)
        self._makers = makers_of(program.instructions)
        self.instructions: list[Instruction] = []
        # The work on each micro-batch, and the work that follows from totals.
        self._each: list[Instruction] = []
        self._later: list[Instruction] = []
        # For each value that follows from a total, the one that stands for it.
        self._names: dict[Value, Value] = {}
        varying: set[Value] = set()
        late: set[Value] = set()
        for instruction in program.instructions:
            if isinstance(instruction.op, ops.MicroBatch):
                self._index = instruction.output
                varying.update(instruction.outputs)
            elif is_total(instruction):
                late.update(instruction.outputs)
            elif not varying.isdisjoint(instruction.inputs):
                self._each.append(instruction)
                varying.update(instruction.outputs)
            elif not late.isdisjoint(instruction.inputs):
                self._later.append(instruction)
                late.update(instruction.outputs)
            else:
                self.instructions.append(instruction)

    def follow(self, wanted: Sequence[Value]) -> tuple[Value, ...]:
        """Copies what leads from the pipelines' results to `wanted`."""
        for instruction in needed(self._later, wanted, known=self._names):
            self.instructions.append(instruction.copied(self._names))
        return tuple(self._names.get(x, x) for x in wanted)

    def add_pipeline(self, totals: Sequence[Instruction]) -> None:
        body = [*needed(self._each, [x for total in totals for x in total.inputs]), *totals]
        outside = dict.fromkeys(free_values(body, given=[self._index]))
        self.follow(list(outside))
        tasks, carried = share_out(body, self._stages), {}
        copies: dict[int, dict[Value, Value]] = collections.defaultdict(dict)
        for (stage, _), own in tasks.items():
            names = copies[stage]
            for x in free_values(own, given=names):
                names[x] = self._nearby(x, stage) if x in outside else x
            for position, instruction in enumerate(own):
                moved = instruction.renamed(names).moved(stage, instruction.turn)
                if isinstance(moved.op, ops.Accumulate):
                    moved, carried[instruction.output] = self._carry(moved, moved.op.how)
                own[position] = moved
        trains = any(phase == "B" for _, phase in tasks)
        table = timetable.build(self._schedule, range(self._stages), trains)
        # `rematerialize` has put any copies of activations in place already.
        made = pipeline(
            table, self._count, self._index, tasks, [*carried.values()], recompute=False
        )
        self.instructions.append(made)
        self._names.update(zip(carried, made.outputs))

    def _nearby(self, x: Value, stage: int) -> Value:
        """`x` on a stage. A tied weight thus travels once, not for each micro-batch."""
        own = self._names.get(x, x)
        return own if self._makers[x].place == stage else self._add(ops.After(), own, x, stage)

    def _carry(self, total: Instruction, how: ops.Reduction | None) -> tuple[Instruction, Carried]:
        """The instruction that takes one more micro-batch into a total."""
        result = total.output
        start = Value((), result.dtype, literal=how.neutral(result.dtype) if how else 0)
        initial = self._add(ops.Arrange(), start, result, total.place)
        before, after = result.twin(), result.twin()
        op = ops.Map(how.fn if how else Fn.SELECT)
        return total.beside(op, (*total.inputs[::-1], before), [after]), Carried(
            initial, before, after
        )

    def _add(self, op: ops.AnyOp, x: Value, like: Value, stage: int) -> Value:
        self.instructions.append(Instruction(op, (x,), (like.twin(),), _ORIGIN, stage, stage))
        return self.instructions[-1].output
