"""Updates only the rows of a table that a step has looked up, where the others stay as they are."""

from collections.abc import Mapping
from dataclasses import replace

from meshipu.cores import rewrites_enabled
from meshipu.ir import ops
from meshipu.ir.builder import Builder
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Program, makers_of
from meshipu.ir.types import Dim, DType, Value
from meshipu.passes.options import Context

# Going through a smaller table takes less time than compiling the write would.
LARGE_TABLE = 2**18


def gather_rows(whole: Program, context: Context) -> Program:
    """Has replicas and micro-batches exchange only the rows that `write_rows` is to write."""
    if not _applies(context):
        return whole
    makers, marked = makers_of(whole.instructions), {}
    addends = (
        x
        for write in whole.instructions
        if isinstance(write.op, ops.Write)
        for target, x in zip(write.op.targets, write.inputs)
        if _adds(target)
    )
    for x in addends:
        while scaled := _scaled(makers.get(x)):
            x = scaled[1]
        if (maker := makers.get(x)) and isinstance(op := maker.op, ops.SegmentSum):
            rows, indices = maker.inputs
            is_table = x.dims[0] == op.dim and set(x.dims).isdisjoint(indices.dims)
            if is_table and _is_large(x) and rows.size < x.size:
                marked[maker] = replace(maker, op=replace(op, gathers=True))
    instructions = (marked.get(x, x) for x in whole.instructions)
    return whole.with_instructions(instructions) if marked else whole


def _applies(context: Context) -> bool:
    return rewrites_enabled() and not context.options.shard_state


def _adds(target: ops.Target) -> bool:
    return target.mode in (ops.Mode.ADD, ops.Mode.SUB)


def _is_large(table: Value) -> bool:
    return table.size >= LARGE_TABLE and table.dtype in (DType.FLOAT32, DType.FLOAT64)


def _scaled(maker: Instruction | None) -> tuple[Value, Value] | None:
    """The factor and the table, if `maker` multiplies one by a scalar."""
    if not maker or maker.op != ops.Map(Fn.MUL):
        return None
    factor, table = sorted(maker.inputs, key=lambda operand: operand.size)
    return (factor, table) if not factor.dims and table.dims == maker.output.dims else None


def write_rows(program: Program, context: Context) -> Program:
    """Writes by rows each target to which a multiple of a scatter is added.

    That is what gradient descent does to an embedding. The gradient's norm does without the whole
    table too.
    """
    if not _applies(context):
        return program
    makers = makers_of(program.instructions)
    instructions: list[Instruction] = []
    has_work = False
    for instruction in program.instructions:
        if isinstance(op := instruction.op, ops.Write):
            targets, inputs = [], list[Value]()
            for target, x in zip(op.targets, instruction.inputs, strict=True):
                found = _scattered(x, makers, instructions) if _adds(target) else None
                targets.append(target._replace(by_rows=bool(found)))
                inputs += found or [x]
                has_work |= bool(found)
            op = replace(op, targets=tuple(targets))
            instruction = instruction.beside(op, inputs, instruction.outputs)
        elif op == ops.Reduce(ops.Reduction.SUM) and not instruction.output.dims:
            squares = _squares_of_rows(instruction.inputs[0], makers, instructions)
            if squares:
                instruction, has_work = instruction.beside(op, [squares], instruction.outputs), True
        instructions.append(instruction)
    return program.with_instructions(instructions) if has_work else program


def _squares_of_rows(
    x: Value, makers: Mapping[Value, Instruction], added: list[Instruction]
) -> Value | None:
    """If `x` is the square of a scatter, a table with the same sum that lacks its empty rows."""
    maker, is_real = makers.get(x), None
    if maker and maker.op == ops.Map(Fn.SELECT):
        is_real, squares, padding = maker.inputs
        masks_rows = is_real.dims == x.dims[:1] and padding.literal == 0
        maker = makers.get(squares) if masks_rows else None
    if not (maker and maker.op == ops.Map(Fn.SQUARE) and maker.output.dims == x.dims):
        return None
    found = _scattered(maker.inputs[0], makers, added)
    if not found or found[1].size == 1:
        return None
    (rows, indices), (dim, *rest), b = found, x.dims, Builder()
    b.origin = maker.origin
    kept = b.map(Fn.GREATER_EQUAL, indices, 0)
    if is_real:
        real = b.emit(ops.Gather(0, 0), [is_real, b.select(kept, indices, 0)], indices.dims)
        kept = b.map(Fn.LOGICAL_AND, kept, real)
    dims = (dim._replace(size=indices.size * dim.parts), *rest)
    table = b.emit(ops.Scatter(0), [rows, b.select(kept, _ranks(b, indices), -1)], dims)
    squares = b.map(Fn.SQUARE, table)
    added += (y.moved(maker.place, maker.turn) for y in b.instructions)
    return squares


def _ranks(b: Builder, indices: Value) -> Value:
    """For each index, how many distinct ones are larger."""
    count = indices.size
    flat = b.reshape(indices, dims := (Dim("_index", count),))
    order = b.emit(ops.TopK(0), [flat], dims, DType.INT32)
    falling = b.emit(ops.Gather(0, 0), [flat, order], dims)
    following = b.emit(ops.Window(0, (ops.Copy(0, 1, count - 1, 0),)), [falling], dims)
    drops = b.cast(b.map(Fn.GREATER, falling, following), DType.INT32)
    ranks = b.emit(ops.Cumsum(0, exclusive=True, reverse=False), [drops], dims)
    return b.reshape(b.emit(ops.Scatter(0), [ranks, order], dims), indices.dims)


def _scattered(
    x: Value, makers: Mapping[Value, Instruction], added: list[Instruction]
) -> tuple[Value, Value] | None:
    """The rows and the indices whose scatter is `x`. What scales the rows goes into `added`."""
    maker = makers.get(x)
    if maker is None or not _is_large(x):
        return None
    if maker.op == ops.Scatter(batch=0):
        rows, indices = maker.inputs
        return (rows, indices) if rows.size < x.size else None
    if (scaled := _scaled(maker)) and (found := _scattered(scaled[1], makers, added)):
        added.append(maker.beside(maker.op, [found[0], scaled[0]], [found[0].twin()]))
        return added[-1].output, found[1]
    return None
