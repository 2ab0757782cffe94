"""Turns a whole program into the local program that every device of a layout runs."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from meshipu.errors import LayoutWarning
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, InvalidProgram, Origin, Phase
from meshipu.ir.program import Program, makers_of
from meshipu.ir.types import DType, Value
from meshipu.passes.options import Context
from meshipu.passes.partition import arithmetic, convolution, effects, movement, sums
from meshipu.passes.partition.partitioner import Partitioner
from meshipu.passes.partition.sharing import ranked
from meshipu.passes.partition.state import StateShards, shard_axes, shard_state


def partition(program: Program, context: Context) -> Program:
    """Splits every value as the rules say, and spells out the masks and collectives that takes."""
    layout = replace(context.layout, mesh=context.layout.mesh.of_one_stage)
    axes, level = shard_axes(layout, context.options), context.options.shard_level
    layout, shards = ranked(layout, program.instructions), StateShards()
    if axes:
        shards = shard_state(program.step, layout, axes, weights=level == "weights")
    elif level and program.instructions:
        message = (
            "shard_state has no effect: there are no replicas to share the state among. They are "
            "the devices along the axes that split 'batch', as with the rule 'batch:replica'."
        )
        warnings.warn(message, LayoutWarning, stacklevel=2)
    p, makers = Partitioner(program, layout, shards, _rule), makers_of(program.instructions)
    p.add(program.instructions)

    def result(x: Value) -> Value:
        p.origin = (makers[x].origin if x in makers else Origin())._replace(phase=Phase.OUTPUT)
        return p.peek(x) if x.dtype == DType.TOKEN else p.exact(x)

    results = tuple(map(result, program.results))
    mesh = context.layout.mesh
    return replace(program, instructions=tuple(p.instructions), results=results, mesh=mesh)


def _rule(p: Partitioner, instruction: Instruction) -> Value | Sequence[Value]:
    match op := instruction.op:
        case ops.Input() | ops.Iota():
            return p.postpone(instruction)
        case ops.Read() | ops.Key() | ops.MicroBatch():
            return effects.source(p, instruction)
        case ops.Map():
            return arithmetic.elementwise(p, instruction, op)
        case ops.Reduce():
            return arithmetic.reduce(p, instruction, op)
        case ops.Accumulate():
            return sums.accumulate(p, instruction, op)
        case ops.Contract():
            return arithmetic.contract(p, instruction)
        case ops.Attention() | ops.AttentionGradient():
            return arithmetic.attend(p, instruction, op)
        case ops.Cumsum():
            return arithmetic.cumsum(p, instruction, op)
        case ops.Lookup():
            return arithmetic.lookup(p, instruction, op)
        case ops.SegmentSum():
            return arithmetic.segment_sum(p, instruction, op)
        case ops.TopK():
            return arithmetic.top_k(p, instruction, op)
        case ops.Convolve():
            return convolution.convolve(p, instruction, op)
        case ops.Arrange():
            return movement.arrange(p, instruction)
        case ops.Rename():
            return movement.rename(p, instruction)
        case ops.Reshape():
            return movement.reshape(p, instruction)
        case ops.Window():
            return movement.window(p, instruction, op)
        case ops.CheckRange():
            return effects.check_range(p, instruction)
        case ops.Write():
            return effects.write(p, instruction, op)
        case ops.After():
            return effects.after(p, instruction)
        case ops.Print():
            return effects.print_values(p, instruction)
        case ops.Call():
            return effects.call(p, instruction, op)
        case ops.Foreign():
            return effects.foreign(p, instruction)
        case ops.Loop():
            return p.loop_rule(instruction, op)
        case (
            ops.Collective()
            | ops.Cond()
            | ops.Coordinate()
            | ops.Gather()
            | ops.Group()
            | ops.Native()
            | ops.Overwrite()
            | ops.Pipeline()
            | ops.Scatter()
            | ops.Split()
            | ops.Tiled()
        ):
            raise InvalidProgram(f"A whole program has no {op.name}.")
        case _:
            assert_never(op)
