"""Rules for element-wise ops, sums, products and lookups."""

import itertools
import math
from typing import Any

from meshipu.plan.partition import Partition
from meshipu.plan.program import (
    INTEGER_DIVISIONS,
    Dim,
    Dims,
    Instruction,
    Value,
    among,
    union,
    without,
)


def elementwise(p: Partition, instruction: Instruction) -> Value:
    """Follows the memory order of the largest operand, and adds partial sums as they are."""
    op, result = instruction.attrs["op"], instruction.output
    placement = p.place(result)
    inputs = _linear_operands(p, instruction) or [p.fetch(x, placement) for x in instruction.inputs]
    if op in INTEGER_DIVISIONS and "int" in result.dtype:
        inputs[1] = p.mask(inputs[1], inputs[1].dims, 1)
    declared = tuple(placement.values())
    orders = [x.dims for x in inputs if len(x.dims) == len(declared)]
    dims = max(orders, key=lambda o: (orders.count(o), o == declared), default=declared)
    partial = next((x.partial for x in inputs if x.partial), ())
    return p.emit("map", inputs, dims, result.dtype, partial, **instruction.attrs)


def _linear_operands(p: Partition, instruction: Instruction) -> list[Value] | None:
    """The operands as partial sums, if the op commutes with finishing them."""
    op, rank = instruction.attrs["op"], len(instruction.output.dims)
    scales = [x for x in instruction.inputs if op == "Mul" and x.literal is not None]
    terms = [x for x in instruction.inputs if x not in scales]
    if op not in ("AddV2", "Sub", "Neg") and not (scales and _is_finite(scales[0].literal)):
        return None
    sums = [local for x in terms if len(x.dims) == rank and (local := p.unfinished(x))]
    if len(sums) < len(terms) or len({x.partial for x in sums}) != 1:
        return None
    return [*sums, *scales]


def _is_finite(number: Any) -> bool:
    return math.isfinite(abs(number))


def reduce(p: Partition, instruction: Instruction) -> Value:
    (whole,), how = instruction.inputs, instruction.attrs["how"]
    x = p.fetch(whole)
    kept = tuple(dim for dim in x.dims if dim.whole in instruction.output.dims)
    reduced = without(x.dims, kept)
    x = p.mask(x, reduced, neutral(how, x.dtype))
    if how == "sum":
        return p.emit("reduce", [x], kept, partial=p.axes(reduced), how=how)
    return p.all_reduce(p.emit("reduce", [x], kept, how=how), p.axes(reduced), how)


def accumulate(p: Partition, instruction: Instruction) -> Value:
    """A sum over micro-batches stays partial, so that it crosses the mesh only once."""
    (x, *others), result = instruction.inputs, instruction.output
    x = (instruction.attrs["how"] == "sum" and p.unfinished(x)) or p.fetch(x)
    dims = (*result.dims[: len(others)], *x.dims)
    inputs = [x, *map(p.fetch, others)]
    return p.effect("accumulate", inputs, [Value(dims, x.dtype, x.partial)], **instruction.attrs)[0]


def neutral(how: str, dtype: str) -> Any:
    """The value that leaves a reduction unchanged."""
    if how == "sum":
        return 0
    if "int" not in dtype:
        return -math.inf if how == "max" else math.inf
    bits = int(dtype.rpartition("int")[2])
    lowest = 0 if dtype.startswith("u") else -(2 ** (bits - 1))
    return lowest if how == "max" else lowest + 2**bits - 1


def contract(p: Partition, instruction: Instruction) -> Value:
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
    return p.emit("contract", [a, b], dims, instruction.output.dtype, p.axes(summed))


def gather(p: Partition, instruction: Instruction) -> Value:
    """Each device looks up the indices that fall in its part and gives zero for the others."""
    placement = p.place(instruction.output, *instruction.inputs)
    table, indices = (p.fetch(x, placement) for x in instruction.inputs)
    dim = placement[instruction.attrs["dim"]]
    found = p.within(indices, dim.size)
    if dim.axis:
        indices = p.map("Sub", indices, p.offset(dim))
        found = p.map("LogicalAnd", found, p.within(indices, dim.local))
    picked = _take(p, table, p.select(found, indices, 0), dim)
    inputs = [found, picked, p.literal(0, table.dtype)]
    return p.emit("map", inputs, picked.dims, table.dtype, p.axes([dim]), op="SelectV2")


def _take(p: Partition, table: Value, indices: Value, dim: Dim) -> Value:
    batch = among(table.dims, indices.dims)
    table, indices = (p.arrange(x, union(batch, x.dims)) for x in (table, indices))
    position = table.dims.index(dim)
    dims = (*table.dims[:position], *indices.dims[len(batch) :], *table.dims[position + 1 :])
    return p.emit("gather", [table, indices], dims, position=position, batch=len(batch))


def scatter(p: Partition, instruction: Instruction) -> Value:
    """Each device adds up the rows whose indices fall in its part."""
    placement = p.place(instruction.output, *instruction.inputs)
    rows, indices = (p.fetch(x, placement) for x in instruction.inputs)
    dim = placement[instruction.attrs["dim"]]
    batch = among(indices.dims, [placement[d] for d in instruction.output.dims])
    summed, rest = without(indices.dims, batch), without(rows.dims, indices.dims)
    if dim.axis:
        indices = p.map("Sub", indices, p.offset(dim))
    indices = p.mask(p.select(p.within(indices, dim.local), indices, -1), summed, -1)
    inputs = [p.arrange(rows, (*batch, *summed, *rest)), p.arrange(indices, (*batch, *summed))]
    return p.emit("scatter", inputs, (*batch, dim, *rest), partial=p.axes(summed), batch=len(batch))


def cumsum(p: Partition, instruction: Instruction) -> Value:
    """Sums within each part, then adds the totals of the parts before it."""
    placement = p.place(instruction.output)
    x, dim = p.fetch(instruction.inputs[0], placement), placement[instruction.attrs["dim"]]
    x = p.mask(x, [dim], 0)
    options = {name: instruction.attrs[name] for name in ("exclusive", "reverse")}
    running = p.emit("cumsum", [x], x.dims, position=x.dims.index(dim), **options)
    if not dim.axis:
        return running
    others, part = without(x.dims, [dim]), Dim("_part", dim.parts, dim.axis, dim.parts)
    totals = p.reshape(p.emit("reduce", [x], others, how="sum"), (part, *others))
    totals = p.all_gather(totals, part)
    earlier = p.emit("cumsum", [totals], totals.dims, position=0, **{**options, "exclusive": True})
    return p.map("AddV2", running, p.reshape(p.split(earlier, part), others))


def top_k(p: Partition, instruction: Instruction) -> Value:
    """Each device offers its best k, and only those are gathered."""
    placement = p.place(*instruction.inputs)
    keys, dim = p.fetch(instruction.inputs[0], placement), placement[instruction.attrs["dim"]]
    others, k = without(keys.dims, [dim]), instruction.output.dims[-1]
    keys = p.arrange(p.mask(keys, [dim], neutral("max", keys.dtype)), (*others, dim))
    if not dim.axis:
        return p.emit("top_k", [keys], (*others, k), "int32")
    offered = Dim("_offered", min(k.size, dim.local) * dim.parts, dim.axis, dim.parts)
    indices = p.emit("top_k", [keys], (*others, offered), "int32")
    keys = p.all_gather(_take(p, keys, indices, dim), offered)
    indices = p.all_gather(p.map("AddV2", indices, p.offset(dim)), offered)
    return _take(p, indices, p.emit("top_k", [keys], (*others, k), "int32"), offered.whole)
