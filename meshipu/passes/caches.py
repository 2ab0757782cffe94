"""Has a loop that decodes write one row of each cache, instead of the whole cache anew.

Mesh TensorFlow programs spell that write `cache * (1 - one_hot) + row * one_hot`.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations

from meshipu.cores import rewrites_enabled
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.program import Program, every_instruction, makers_of, needed
from meshipu.ir.types import Value, without
from meshipu.passes import fusible
from meshipu.passes.options import Context


def overwrite_caches(program: Program, context: Context) -> Program:
    if not (rewrites_enabled() and any(isinstance(x.op, ops.Loop) for x in program.instructions)):
        return program
    everything = every_instruction(program.instructions)
    ranges = {x.output for x in everything if isinstance(x.op, ops.Iota)}
    instructions = tuple(_rewritten(x, ranges) for x in program.instructions)
    is_same = instructions == program.instructions
    return program if is_same else program.with_instructions(instructions)


def _rewritten(loop: Instruction, ranges: Container[Value]) -> Instruction:
    if not isinstance(op := loop.op, ops.Loop):
        return loop
    # The loop is not handed the operands of what was computed before it, so those stay unknown.
    body, makers, work = op.body, makers_of(op.body.instructions), list[Instruction]()
    for member in body.instructions:
        write = next(_writes(member.outputs[0], body, makers, ranges), None)
        work += _overwrite(member, *write) if write else [member]
    if work == list(body.instructions):
        return loop
    body = replace(body, instructions=tuple(needed(work, body.results)))
    return replace(loop, op=replace(op, body=body))


def _writes(
    x: Value, body: Block, makers: Mapping[Value, Instruction], ranges: Container[Value]
) -> Iterator[tuple[Value, Value, Value, int]]:
    """If `x` is a cache with a new row: the cache, the row, its index and that one's dimension."""

    def operands(y: Value, fn: Fn) -> Sequence[Value]:
        return makers[y].inputs if y in makers and makers[y].op == ops.Map(fn) else ()

    is_large = x.dtype.is_float and x.size >= fusible.LARGE
    for kept, added in permutations(operands(x, Fn.ADD) if is_large else (), 2):
        is_new, row, zero = operands(added, Fn.SELECT) or (x, x, x)
        for cache, others in permutations(operands(kept, Fn.MUL), 2):
            one, one_hot = operands(others, Fn.SUB) or (x, x)
            chooses, on, off = operands(one_hot, Fn.SELECT) or (x, x, x)
            fits = [y.literal for y in (zero, one, on, off)] == [0, 1, 1, 0] and chooses is is_new
            if not (fits and cache in body.parameters and cache.dims == x.dims and not x.partial):
                continue
            for index, places in permutations(operands(is_new, Fn.EQUAL), 2):
                if places in ranges and places.dims[0] not in row.dims:
                    position = x.dims.index(places.dims[0])
                    if not without(index.dims, x.dims[:position]):
                        yield cache, row, index, position


def _overwrite(
    like: Instruction, cache: Value, row: Value, index: Value, position: int
) -> list[Instruction]:
    before, after = cache.dims[:position], cache.dims[position + 1 :]
    work, inputs = [], [cache]
    for x, dims in ((row, (*before, *after)), (index, before)):
        inputs.append(x if x.dims == dims else Value(dims, x.dtype))
        work += [like.beside(ops.Arrange(), [x], inputs[-1:])] if x.dims != dims else []
    return [*work, like.beside(ops.Overwrite(), inputs, like.outputs)]
