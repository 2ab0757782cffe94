"""A *total* is what an `Accumulate` instruction makes of a value of every micro-batch."""

import collections
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

from meshipu.errors import LayoutError
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Program, needed
from meshipu.ir.types import BATCH, Value
from meshipu.passes.options import Context

_LOG = logging.getLogger("meshipu")
# Each further sweep repeats the model up to some point. Batch norm would take four for each layer.
_MOST_SWEEPS = 2
_STATISTIC = (
    "combines the examples of a batch, and work on each example needs its result",
    "Use one micro-batch. Or replace batch norm by layer_norm, or by statistics over groups of "
    f"examples along a dimension other than {BATCH!r}.",
)
_WHOLE_BATCH = (
    "needs all examples at once",
    "Use one micro-batch. Or, if it reshapes the batch into groups, use a number of micro-batches "
    "that divides the groups.",
)


def is_total(instruction: Instruction) -> bool:
    return isinstance(instruction.op, ops.Accumulate)


def merge_totals(program: Program, context: Context) -> Program:
    """A weight that one stage uses many times gets one total, and not one for each use.

    Raises:
        LayoutError: A training step would go through its batch over and over.
    """
    if program.micro_batches == 1:
        return program
    sums: dict[Value, Instruction] = {}
    instructions = []
    for instruction in program.instructions:
        terms = [sums[x] for x in instruction.inputs if x in sums]
        adds_totals = len(terms) == 2 and instruction.op == ops.Map(Fn.ADD)
        if adds_totals and len({(x.turn, x.output.dims) for x in (*terms, instruction)}) == 1:
            inputs, outputs = tuple(x.inputs[0] for x in terms), instruction.outputs
            instructions.append(replace(instruction, inputs=inputs, outputs=(outputs[0].twin(),)))
            instruction = replace(terms[0], inputs=instructions[-1].outputs, outputs=outputs)
        if isinstance(instruction.op, ops.Accumulate) and instruction.op.how == ops.Reduction.SUM:
            sums[instruction.output] = instruction
        instructions.append(instruction)
    _check_sweeps(sweeps(instructions, program.written))
    return program.with_instructions(instructions)


def sweeps(instructions: Sequence[Instruction], wanted: Iterable[Value]) -> list[list[Instruction]]:
    """The totals that `wanted` needs, grouped by the *sweep* through the batch that makes them.

    Where work on single examples needs a total, there are several sweeps. None is early.
    """
    later: dict[Value, int] = collections.defaultdict(int)
    groups = collections.defaultdict(list)
    for instruction in reversed(needed(instructions, wanted)):
        count = max(later[x] for x in instruction.outputs)
        if is_total(instruction):
            groups[count].append(instruction)
            count += 1
        later.update({x: max(later[x], count) for x in instruction.inputs})
    return [groups[count][::-1] for count in sorted(groups, reverse=True)]


def _check_sweeps(groups: Sequence[Sequence[Instruction]]) -> None:
    if len(groups) < 2:
        return
    op = groups[0][0].op
    assert isinstance(op, ops.Accumulate)
    cause, advice = _STATISTIC if op.how else _WHOLE_BATCH
    if len(groups) > _MOST_SWEEPS:
        raise LayoutError(
            f"Cannot train this model in micro-batches: operation {op.reason!r} {cause}. In "
            f"all, a step would take {len(groups)} passes over the batch. {advice}"
        ).at(groups[0][0].origin.line)
    _LOG.warning(
        "Each step goes through its micro-batches twice: operation %r %s.", op.reason, cause
    )
