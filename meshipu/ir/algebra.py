"""Builds whole programs from tensor algebra, choosing the cheapest instructions for each sum.

A value here may lack dimensions that its tensor has: it is constant along them. Broadcasts
therefore cost nothing until an instruction needs every entry.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from meshipu.ir import ops
from meshipu.ir.builder import Builder
from meshipu.ir.elementwise import Fn
from meshipu.ir.ops import Copy
from meshipu.ir.types import Dim, Dims, DType, Value, among, union, volume, without

_MATRIX_TYPES = frozenset({DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64})


class Algebra(Builder):
    """A builder of whole programs."""

    def __init__(self) -> None:
        super().__init__()
        self._one_hots: dict[Value, tuple[Value, Dim]] = {}

    def map(
        self, fn: Fn, *operands: Any, dtype: DType | None = None, parameters: tuple[float, ...] = ()
    ) -> Value:
        if fn in (Fn.MUL, Fn.ADD):
            for x, y in (operands, operands[::-1]):
                if not isinstance(x, Value) or not isinstance(y, Value):
                    continue
                if fn == Fn.MUL and y.literal == 1:
                    return x
                maker = self.producer(y)
                if fn == Fn.ADD and maker and maker.op == ops.Map(Fn.NEG):
                    return super().map(Fn.SUB, x, maker.inputs[0])
        result = super().map(fn, *operands, dtype=dtype, parameters=parameters)
        if fn == Fn.CAST and operands[0] in self._one_hots and result.dtype != DType.BOOL:
            self._one_hots[result] = self._one_hots[operands[0]]
        return result

    def iota(self, dim: Dim) -> Value:
        return self.emit(ops.Iota(), [], (dim,), DType.INT32)

    def one_hot(self, indices: Value, dim: Dim, on: Value, off: Value) -> Value:
        """`on` where the position along `dim` is the index, else `off`. Any index is allowed."""
        if indices.dtype in (DType.INT64, DType.UINT32, DType.UINT64):
            wide = self.cast(indices, DType.INT64)
            indices = self.select(self.within(wide, dim.size), wide, -1)
        indices = self.cast(indices, DType.INT32)
        result = self.select(self._hits(indices, dim), on, off)
        if (on.literal, off.literal) == (1, 0):
            self._one_hots[result] = indices, dim
        return result

    def reduce(self, x: Value, dims: Dims, how: ops.Reduction) -> Value:
        """Reduces over `dims`, whether or not `x` varies along them."""
        if how == ops.Reduction.SUM:
            return self.einsum([x], dims, without(x.dims, dims))
        kept = without(x.dims, dims)
        return x if kept == x.dims else self.emit(ops.Reduce(how), [x], kept)

    def einsum(self, operands: Sequence[Value], summed: Dims, order: Dims) -> Value:
        """Multiplies `operands` and sums over `summed`. `order` is a hint for the result."""
        dtype, factors = operands[0].dtype, list(operands)
        repeats = volume(without(summed, union(*(x.dims for x in factors))))
        while len(factors) > 1:
            i, j = min(
                itertools.combinations(range(len(factors)), 2),
                key=lambda pair: volume(self._survivors(factors, pair, summed)),
            )
            kept = self._survivors(factors, (i, j), summed)
            product = self._product(factors[i], factors[j], union(among(order, kept), kept))
            factors = [x for k, x in enumerate(factors) if k not in (i, j)] + [product]
        result = self._sum(factors[0], without(factors[0].dims, summed))
        if repeats != 1:
            result = self.map(Fn.MUL, self.cast(result, dtype.accumulator), repeats)
        return self.cast(result, dtype)

    def gather(self, table: Value, indices: Value, dim: Dim) -> Value:
        """Picks along `dim`, pairing up shared dimensions. An index out of range gives zero."""
        table = self.arrange(table, union(table.dims, [dim]))
        dims = union(indices.dims, without(table.dims, [dim]))
        return self.emit(ops.Lookup(dim), [table, indices], dims)

    def window(
        self, operands: Sequence[Value], along: Dims, dims: Dims, copies: Sequence[Copy]
    ) -> Value:
        """Builds a result from runs of the operands' entries; what no copy covers is zero.

        Args:
            operands: The sources.
            along: The dimension that is cut in each operand, then the one in the result.
            dims: The result's dimensions.
            copies: The runs, in the result's order.
        """
        *sources, target = along
        varying = union(*(without(x.dims, [dim]) for x, dim in zip(operands, sources)))
        dims = among(dims, (*varying, target))
        position = dims.index(target)
        inputs = [
            self.arrange(x, (*dims[:position], dim, *dims[position + 1 :]))
            for x, dim in zip(operands, sources)
        ]
        runs = tuple(copy for copy in copies if copy.length > 0)
        return self.emit(ops.Window(position, runs), inputs, dims)

    def resize(self, x: Value, old: Dim, size: int, start: int = 0) -> Value:
        """Takes `size` entries along `old` from `start`, with zeros beyond either end."""
        if (size, start) == (old.size, 0):
            return x
        new, first = Dim(old.name, size), max(start, 0)
        dims = tuple(new if dim == old else dim for dim in union(x.dims, [old]))
        copy = Copy(0, first, min(start + size, old.size) - first, first - start)
        return self.window([x], (old, new), dims, [copy])

    def regroup(self, x: Value, old: Dims, new: Dims) -> Value:
        """Reshapes a tensor from `old` to `new`, reordering memory only if it must."""
        before, after = ([dim for dim in dims if dim.size > 1] for dims in (old, new))
        if [dim.size for dim in before] != [dim.size for dim in after]:
            return self.reshape(self.arrange(x, old), new) if x.dims else x
        names = {**dict(zip(before, after)), **{d: d for d in old if d.size == 1 and d in new}}
        x = self.reshape(x, among(x.dims, names))
        dims = tuple(names[dim] for dim in x.dims)
        return x if dims == x.dims else self.emit(ops.Rename(), [x], dims)

    def top_k(self, x: Value, dim: Dim, k: Dim) -> tuple[Value, Value]:
        """The largest entries and their indices. NaN ranks first; ties go to the lower index."""
        x = self.arrange(x, union(x.dims, [dim]))
        rank = Dim("_rank", k.size)
        wide = x.dtype in (DType.FLOAT64, DType.INT64, DType.UINT32, DType.UINT64)
        keys = self.map(Fn.SORT_KEY, x, dtype=DType.INT64 if wide else DType.INT32)
        ranked = (*without(x.dims, [dim]), rank)
        indices = self.emit(ops.TopK(keys.dims.index(dim)), [keys], ranked, DType.INT32)
        values = self.gather(x, indices, dim)
        named = (*indices.dims[:-1], k)
        return self.regroup(values, indices.dims, named), self.regroup(indices, indices.dims, named)

    def _hits(self, indices: Value, dim: Dim) -> Value:
        inputs = [indices, self.iota(dim)]
        return self.emit(ops.Map(Fn.EQUAL), inputs, (*indices.dims, dim), DType.BOOL)

    @staticmethod
    def _survivors(factors: Sequence[Value], pair: tuple[int, int], summed: Dims) -> Dims:
        """The dimensions that the product of two of the factors has to keep."""
        others = union(*(x.dims for k, x in enumerate(factors) if k not in pair))
        dims = union(*(factors[k].dims for k in pair))
        return without(dims, without(summed, others))

    def _sum(self, x: Value, kept: Dims) -> Value:
        kept = among(x.dims, kept)
        if kept == x.dims:
            return x
        return self.emit(ops.Reduce(ops.Reduction.SUM), [self.cast(x, x.dtype.accumulator)], kept)

    def _product(self, a: Value, b: Value, kept: Dims) -> Value:
        for hot, other in ((a, b), (b, a)):
            if hot in self._one_hots and (result := self._lookup(hot, other, kept)):
                return result
        a, b = self._sum(a, (*kept, *b.dims)), self._sum(b, (*kept, *a.dims))
        wide = a.dtype.accumulator
        if len(kept) == len(union(a.dims, b.dims)):
            dtype = a.dtype if a.dtype == b.dtype else wide
            return self.map(Fn.MUL, self.cast(a, dtype), self.cast(b, dtype))
        if wide in _MATRIX_TYPES and without(a.dims, b.dims) and without(b.dims, a.dims):
            # The kernel widens its operands, so what the backward pass keeps stays narrow.
            return self.emit(ops.Contract(), [a, b], kept, wide)
        return self._sum(self.map(Fn.MUL, self.cast(a, wide), self.cast(b, wide)), kept)

    def _lookup(self, hot: Value, other: Value, kept: Dims) -> Value | None:
        """Turns a product with a one-hot factor into a gather, a scatter or a select."""
        indices, dim = self._one_hots[hot]
        if dim not in kept:
            return self._sum(self.gather(other, indices, dim), kept) if dim in other.dims else None
        if dim in other.dims or not without(indices.dims, kept):
            if without(union(hot.dims, other.dims), kept) and without(other.dims, hot.dims):
                return None
            return self._sum(self.select(self._hits(indices, dim), other, 0), kept)
        other = self._sum(other, (*kept, *indices.dims))
        other = self.cast(other, other.dtype.accumulator)
        return self.emit(ops.SegmentSum(dim), [other, indices], kept)
