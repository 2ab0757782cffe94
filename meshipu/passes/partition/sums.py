"""Rules that leave partial sums unfinished, so that several cross the mesh as one."""

import math
from collections.abc import Sequence

from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Value
from meshipu.passes.partition.partitioner import Partitioner
from meshipu.passes.partition.sharding import Placement

_ADD, _SUM = ops.Map(Fn.ADD), ops.Reduce(ops.Reduction.SUM)


def linear(p: Partitioner, instruction: Instruction, op: ops.Map) -> Value | None:
    """The result of an element-wise op that commutes with finishing its operands' sums."""
    inputs, result = instruction.inputs, instruction.output
    terms, rest = list[Value](), list[Value]()
    for x in inputs:
        if len(x.dims) == len(result.dims) and (term := p.unfinished(x, op.fn == Fn.ADD)):
            terms.append(term)
            rest += p.addends.get(x, ())
        else:
            rest.append(x)
    if len({(frozenset(x.dims), x.partial) for x in terms}) != 1:
        return None
    match op.fn:
        case Fn.CAST if _rounds(p, instruction):
            return terms[0]  # It is rounded when it is finished.
        case Fn.CAST if result.dtype == inputs[0].dtype.accumulator and _is_summed(p, result):
            return p.cast(terms[0], result.dtype)
        case Fn.ADD if rest:
            return _add(p, result, terms, rest)
        case Fn.ADD | Fn.SUB | Fn.NEG if not rest:
            return _apply(p, op, terms)
        case Fn.MUL if rest and _is_finite(rest[0]) and terms[0].dtype == result.dtype:
            return p.emit(op, [*terms, *rest], terms[0].dims, partial=terms[0].partial)
    return None


def summand(p: Partitioner, x: Value, placement: Placement) -> Value | None:
    """`x` as a partial sum, if an op that adds up its entries can take it as `placement` says."""
    local = p.unfinished(x)
    if local is None or set(local.partial) & set(p.axes(placement.values())):
        return None
    fits = local.dtype == x.dtype and all(dim == placement[dim.whole] for dim in local.dims)
    return local if fits else None


def _rounds(p: Partitioner, instruction: Instruction) -> bool:
    """Whether it takes a sum of 16-bit terms back to 16 bits."""
    if instruction.op != ops.Map(Fn.CAST):
        return False
    x, result = instruction.values
    return x.dtype == result.dtype.accumulator and x in p.rounded


def _is_summed(p: Partitioner, x: Value) -> bool:
    user = p.only_user(x)
    return user is not None and (user.op == _SUM or isinstance(user.op, ops.SegmentSum))


def _add(p: Partitioner, result: Value, terms: Sequence[Value], rest: Sequence[Value]) -> Value:
    """Complete terms wait until a chain of additions ends, since more partial ones may follow.

    So the gradient of a residual stream and those of a query, a key and a value meet once.
    """
    total = _apply(p, _ADD, terms) if len(terms) > 1 else terms[0]
    if (user := p.only_user(result)) and user.op == _ADD:
        p.addends[result] = rest
        return total
    return p.finish(total, rest, p.place(result), result.dtype)


def _apply(p: Partitioner, op: ops.Map, terms: Sequence[Value]) -> Value:
    widest = max((x.dtype for x in terms), key=lambda dtype: dtype.bytes)
    inputs = [p.cast(x, widest) for x in terms]
    return p.emit(op, inputs, terms[0].dims, partial=terms[0].partial)


def _is_finite(x: Value) -> bool:
    return x.literal is not None and not x.dims and math.isfinite(abs(x.literal))


def accumulate(p: Partitioner, instruction: Instruction, op: ops.Accumulate) -> Value:
    """A sum over micro-batches stays partial, so that it crosses the mesh only once."""
    (whole, *others), result = instruction.inputs, instruction.output
    x = (p.unfinished(whole) if op.how == ops.Reduction.SUM else None) or p.fetch(whole)
    if p.shards.has_weights and x.partial:
        # But a sharded weight's would then be as large as the whole weight.
        user = p.only_user(result)
        dtype = user.output.dtype if user and _rounds(p, user) else result.dtype
        if (shard := p.scatter(p.narrowed(x, dtype), p.place(whole))).dims != x.dims:
            x = p.cast(shard, x.dtype)
    dims = (*result.dims[: len(others)], *x.dims)
    inputs = [x, *map(p.fetch, others)]
    return p.effect(op, inputs, [Value(dims, x.dtype, x.partial)])[0]
