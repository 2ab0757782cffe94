"""Rules for element-wise ops, sums, products and lookups."""

import itertools
from collections.abc import Sequence

from meshipu.ir import ops
from meshipu.ir.elementwise import INTEGER_DIVISIONS, Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Dim, Dims, DType, Value, among, union, without
from meshipu.passes.partition.partitioner import Partitioner
from meshipu.passes.partition.sharding import Placement, place
from meshipu.passes.partition.sums import linear, summand


def elementwise(p: Partitioner, instruction: Instruction, op: ops.Map) -> Value:
    """Follows the memory order of the largest operand, and adds partial sums as they are."""
    if total := linear(p, instruction, op):
        return total
    result = instruction.output
    placement = p.place(result)
    inputs = [p.fetch(x, placement) for x in instruction.inputs]
    if op.fn in INTEGER_DIVISIONS and result.dtype.is_integer:
        inputs[1] = p.mask(inputs[1], inputs[1].dims, 1)
    declared = tuple(placement.values())
    orders = [x.dims for x in inputs if len(x.dims) == len(declared)]
    dims = max(orders, key=lambda o: (orders.count(o), o == declared), default=declared)
    return p.emit(op, inputs, dims, result.dtype)


def reduce(p: Partitioner, instruction: Instruction, op: ops.Reduce) -> Value:
    (whole,), how = instruction.inputs, op.how
    terms = summand(p, whole, place(p.given, whole.dims)) if how == ops.Reduction.SUM else None
    x = terms or p.fetch(whole)
    kept = tuple(dim for dim in x.dims if dim.whole in instruction.output.dims)
    reduced = without(x.dims, kept)
    x = p.mask(x, reduced, how.neutral(x.dtype))
    if how == ops.Reduction.SUM:
        return p.emit(op, [x], kept, partial=p.axes(reduced, x.partial))
    return p.all_reduce(p.emit(op, [x], kept), p.axes(reduced), how)


def contract(p: Partitioner, instruction: Instruction) -> Value:
    """Makes one batched matrix product, transposing as few entries as it can."""
    placement = p.place(instruction.output, *instruction.inputs)
    a, b = (p.fetch(x, placement) for x in instruction.inputs)
    declared = tuple(placement[dim] for dim in instruction.output.dims)
    shared = among(a.dims, b.dims)
    if without(declared, shared)[0] in b.dims:
        a, b = b, a
    batches, sums = among(shared, declared), without(shared, declared)
    a, b = p.mask(a, sums, 0), p.mask(b, sums, 0)

    def as_matrices(x: Value, batch: Dims, summed: Dims) -> Dims:
        free = without(x.dims, shared)
        if x.dims[-1] in summed:
            return (*batch, *free, *summed)
        return (*batch, *summed, *free)

    def moved(orders: tuple[Dims, Dims]) -> int:
        return sum(x.size for x in (a, b) if as_matrices(x, *orders) != x.dims)

    options = [[among(x.dims, group) for x in (a, b)] for group in (batches, sums)]
    batch, summed = min(itertools.product(options[0], options[1]), key=moved)
    a, b = (p.arrange(x, as_matrices(x, batch, summed)) for x in (a, b))
    dims = (*batch, *without(a.dims, shared), *without(b.dims, shared))
    return p.emit(ops.Contract(), [a, b], dims, instruction.output.dtype, p.axes(summed))


def attend(p: Partitioner, instruction: Instruction, op: ops.Attending) -> Sequence[Value]:
    """Rows are independent, but the gradients of the keys and the values sum over queries."""
    d = op.dims(instruction)
    whole = (d.memory, d.key, d.value, *[d.length] * op.causal)
    placement = p.place(*instruction.values, whole=whole)
    queries = [placement[dim] for dim in (*d.groups, d.length)]
    inputs = [p.fetch(x, placement) for x in instruction.inputs]
    if isinstance(op, ops.AttentionGradient):
        inputs = [x if x.dtype == DType.BOOL else p.mask(x, queries, 0) for x in inputs]
    outputs = [
        Value(
            tuple(placement[dim] for dim in x.dims),
            x.dtype,
            p.axes(queries) if d.memory in x.dims else (),
        )
        for x in instruction.outputs
    ]
    return p.effect(instruction.op, inputs, outputs)


def lookup(p: Partitioner, instruction: Instruction, op: ops.Lookup) -> Value:
    """Each device looks up the indices that fall in its part and gives zero for the others."""
    placement = p.place(instruction.output, *instruction.inputs)
    table, indices = (p.fetch(x, placement) for x in instruction.inputs)
    dim = placement[op.dim]
    found = p.within(indices, dim.size)
    if dim.axes:
        indices = p.map(Fn.SUB, indices, p.offset(dim))
        found = p.map(Fn.LOGICAL_AND, found, p.within(indices, dim.local))
    picked = _take(p, table, p.select(found, indices, 0), dim)
    inputs = [found, picked, p.literal(0, table.dtype)]
    return p.emit(ops.Map(Fn.SELECT), inputs, picked.dims, table.dtype, p.axes([dim]))


def _take(p: Partitioner, table: Value, indices: Value, dim: Dim) -> Value:
    batch = among(table.dims, indices.dims)
    table, indices = (p.arrange(x, union(batch, x.dims)) for x in (table, indices))
    position = table.dims.index(dim)
    dims = (*table.dims[:position], *indices.dims[len(batch) :], *table.dims[position + 1 :])
    return p.emit(ops.Gather(position, len(batch)), [table, indices], dims)


def segment_sum(p: Partitioner, instruction: Instruction, op: ops.SegmentSum) -> Value:
    """Each device adds up the rows whose indices fall in its part."""
    values = (instruction.output, *instruction.inputs)
    placement: Placement = place(p.given, union(*(x.dims for x in values)))
    if op.gathers or not (rows := summand(p, instruction.inputs[0], placement)):
        placement = p.place(*values, whole=instruction.inputs[1].dims if op.gathers else ())
        rows = p.fetch(instruction.inputs[0], placement)
    indices = p.fetch(instruction.inputs[1], placement)
    dim = placement[op.dim]
    batch = among(indices.dims, [placement[d] for d in instruction.output.dims])
    summed, rest = without(indices.dims, batch), without(rows.dims, indices.dims)
    if dim.axes:
        indices = p.map(Fn.SUB, indices, p.offset(dim))
    indices = p.mask(p.select(p.within(indices, dim.local), indices, -1), summed, -1)
    inputs = [p.arrange(rows, (*batch, *summed, *rest)), p.arrange(indices, (*batch, *summed))]
    partial = p.axes(summed, rows.partial)
    return p.emit(ops.Scatter(len(batch)), inputs, (*batch, dim, *rest), partial=partial)


def cumsum(p: Partitioner, instruction: Instruction, op: ops.Cumsum) -> Value:
    """Sums within each part, then adds the totals of the parts before it."""
    placement = p.place(instruction.output)
    dim = placement[instruction.output.dims[op.position]]
    x = p.mask(p.fetch(instruction.inputs[0], placement), [dim], 0)
    running = p.emit(ops.Cumsum(x.dims.index(dim), op.exclusive, op.reverse), [x], x.dims)
    if not dim.axes:
        return running
    others, part = without(x.dims, [dim]), Dim("_part", dim.parts, dim.axes, dim.parts)
    totals = p.reshape(p.emit(ops.Reduce(ops.Reduction.SUM), [x], others), (part, *others))
    totals = p.all_gather(totals, part)
    earlier = p.emit(ops.Cumsum(0, True, op.reverse), [totals], totals.dims)
    return p.map(Fn.ADD, running, p.reshape(p.split(earlier, part), others))


def top_k(p: Partitioner, instruction: Instruction, op: ops.TopK) -> Value:
    """Each device offers its best k, and only those are gathered."""
    (whole,), placement = instruction.inputs, p.place(*instruction.inputs)
    keys, dim = p.fetch(whole, placement), placement[whole.dims[op.position]]
    others, k = without(keys.dims, [dim]), instruction.output.dims[-1]
    keys = p.arrange(p.mask(keys, [dim], ops.Reduction.MAX.neutral(keys.dtype)), (*others, dim))
    best = ops.TopK(len(others))
    if not dim.axes:
        return p.emit(best, [keys], (*others, k), DType.INT32)
    offered = Dim("_offered", min(k.size, dim.local) * dim.parts, dim.axes, dim.parts)
    indices = p.emit(best, [keys], (*others, offered), DType.INT32)
    keys = p.all_gather(_take(p, keys, indices, dim), offered)
    indices = p.all_gather(p.map(Fn.ADD, indices, p.offset(dim)), offered)
    return _take(p, indices, p.emit(best, [keys], (*others, k), DType.INT32), offered.whole)
