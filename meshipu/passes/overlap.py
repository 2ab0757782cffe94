"""Starts each sum across devices as soon as its terms exist, so that it travels behind other work.

Partitioning completes a sum where it is first needed. For a gradient that is in the optimizer,
after the whole backward pass, with nothing left to compute meanwhile.
"""

import collections

from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.program import Program
from meshipu.ir.types import Value
from meshipu.passes.memory.deferral import is_repeatable
from meshipu.passes.options import Context


def reduce_early(program: Program, context: Context) -> Program:
    """Moves what completes a partial sum, with any cast or scaling before that, up to its maker."""
    followers: dict[Value, list[Instruction]] = collections.defaultdict(list)
    others = []
    for instruction in program.instructions:
        if _follows_a_sum(instruction):
            followers[instruction.inputs[0]].append(instruction)
        else:
            others.append(instruction)
    ordered, pending = [], others[::-1]
    while pending:
        ordered.append(instruction := pending.pop())
        pending += reversed([x for made in instruction.outputs for x in followers.get(made, ())])
    is_same = all(x is y for x, y in zip(ordered, program.instructions, strict=True))
    return program if is_same else program.with_instructions(ordered)


def _follows_a_sum(instruction: Instruction) -> bool:
    if not instruction.inputs or instruction.origin.phase == Phase.OUTPUT:
        return False
    first, *others = instruction.inputs
    is_unary = all(x.literal is not None for x in others)
    return bool(first.partial) and is_unary and is_repeatable(instruction)
