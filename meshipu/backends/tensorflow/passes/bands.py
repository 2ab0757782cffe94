"""Skips the hidden half of a long causal attention.

The queries are cut into *bands*, and each band meets only the keys up to its own end. This works on
the whole program, and leaves ordinary instructions, which are then split and tiled like any other.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from meshipu.cores import rewrites_enabled
from meshipu.ir import ops
from meshipu.ir.algebra import Algebra
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.ops import Copy
from meshipu.ir.program import Program
from meshipu.ir.types import Dim, Dims, Value, union, without
from meshipu.passes.attention.recognition import fuse_attention
from meshipu.passes.options import Context

# Narrower bands make slow products. More of them skip little more, and each is compiled apart.
_ROWS, _MOST = 128, 8
_SHORTEST = 2 * _ROWS


def band_attention(program: Program, context: Context) -> Program:
    if not (rewrites_enabled() and any(map(_is_long_maximum, program.instructions))):
        return program

    def suits(attention: Instruction) -> bool:
        op = attention.op
        assert isinstance(op, ops.Attention)
        is_whole = not context.layout.axes_of(op.length)
        is_wide = all(x.dtype == x.dtype.accumulator for x in attention.inputs[:3])
        return op.causal and is_whole and is_wide and op.dims(attention).length.size >= _SHORTEST

    fused, bands = fuse_attention(program, context, suits), _Bands()
    if fused is program:
        return program
    return program.with_instructions([y for x in fused.instructions for y in bands.expand(x)])


def _is_long_maximum(instruction: Instruction) -> bool:
    is_maximum = instruction.op == ops.Reduce(ops.Reduction.MAX)
    return is_maximum and sum(dim.size >= _SHORTEST for dim in instruction.inputs[0].dims) >= 2


class _Band(NamedTuple):
    """What the backward pass needs of one. Its weights are `powers / total`."""

    start: int
    q: Value
    k: Value
    v: Value
    powers: Value
    total: Value
    mixed: Value


class _Bands:
    def __init__(self) -> None:
        self._builder = Algebra()
        self._forward: dict[Value, list[_Band]] = {}

    def expand(self, instruction: Instruction) -> list[Instruction]:
        if not isinstance(op := instruction.op, ops.Attending):
            return [instruction]
        b, d = self._builder, op.dims(instruction)
        b.origin, before = instruction.origin, len(b.instructions)
        if isinstance(op, ops.Attention):
            rows = _ROWS * math.ceil(d.length.size / (_ROWS * _MOST))
            bands = [self._band(instruction, op, at, rows) for at in range(0, d.length.size, rows)]
            self._forward[instruction.outputs[0]] = bands
            results = [self._join([band.mixed for band in bands], d.length)]
        else:
            bands, slope = self._forward[instruction.inputs[3]], instruction.inputs[5]
            by_q, *by_memory = zip(*(self._gradients(op, d, band, slope) for band in bands))
            sums = (functools.reduce(lambda x, y: self._add(x, y, d.memory), x) for x in by_memory)
            results = [self._join(by_q, d.length), *sums]
        ends = zip(results, instruction.outputs)  # Nothing else reads the log totals.
        arranged = [instruction.beside(ops.Arrange(), [x], [y]) for x, y in ends]
        return [*b.instructions[before:], *arranged]

    def _band(self, attention: Instruction, op: ops.Attention, start: int, rows: int) -> _Band:
        b, d = self._builder, op.dims(attention)
        stop = min(start + rows, d.length.size)
        length, memory = Dim(d.length.name, stop - start), Dim(d.memory.name, stop)

        def cut(x: Value) -> Value:
            x = b.resize(x, d.length, length.size, start) if d.length in x.dims else x
            return b.resize(x, d.memory, stop) if d.memory in x.dims else x

        q, k, v, *masks = map(cut, attention.inputs)
        logits = self._product(q, k, [d.key])
        logits = b.map(Fn.MUL, logits, b.literal(op.scale, q.dtype))
        if not masks:
            later = b.map(Fn.LESS, b.map(Fn.ADD, b.iota(length), start), b.iota(memory))
            masks = [b.select(later, b.literal(-math.inf, q.dtype), 0)]
        logits = b.map(Fn.ADD, logits, *masks)
        largest = b.reduce(logits, (memory,), ops.Reduction.MAX)
        shift = b.select(b.map(Fn.IS_FINITE, largest), largest, 0)
        powers = b.map(Fn.EXP, b.map(Fn.SUB, logits, shift))
        total = b.reduce(powers, (memory,), ops.Reduction.SUM)
        total = b.select(b.map(Fn.EQUAL, total, 0), b.literal(1, q.dtype), total)
        mixed = b.map(Fn.DIVIDE, self._product(powers, v, [memory]), total)
        return _Band(start, q, k, v, powers, total, mixed)

    def _gradients(
        self, op: ops.Attending, d: ops.AttentionDims, band: _Band, slope: Value
    ) -> tuple[Value, Value, Value]:
        b, own = self._builder, without(band.total.dims, d.shared)
        memory = _named(band.k, d.memory)
        slope = b.resize(slope, d.length, _named(band.q, d.length).size, band.start)
        slope = b.map(Fn.DIVIDE, slope, band.total)
        mean = b.reduce(b.map(Fn.MUL, slope, band.mixed), (d.value,), ops.Reduction.SUM)
        spread = b.map(Fn.SUB, self._product(slope, band.v, [d.value]), mean)
        by_score = b.map(
            Fn.MUL, b.map(Fn.MUL, spread, band.powers), b.literal(op.scale, mean.dtype)
        )
        return (
            self._product(by_score, band.k, [memory]),
            self._product(by_score, band.q, own),
            self._product(band.powers, slope, own),
        )

    def _product(self, x: Value, y: Value, summed: Sequence[Dim]) -> Value:
        kept = without(union(x.dims, y.dims), summed)
        return self._builder.emit(ops.Contract(), [x, y], kept)

    def _join(self, parts: Sequence[Value], whole: Dim) -> Value:
        along: Dims = tuple(_named(x, whole) for x in parts)
        copies = [Copy(i, 0, dim.size, i * along[0].size) for i, dim in enumerate(along)]
        dims = tuple(whole if dim == along[0] else dim for dim in parts[0].dims)
        return self._builder.window(parts, (*along, whole), dims, copies)

    def _add(self, short: Value, long: Value, memory: Dim) -> Value:
        padded = self._builder.resize(short, _named(short, memory), _named(long, memory).size)
        return self._builder.map(Fn.ADD, long, padded)


def _named(x: Value, like: Dim) -> Dim:
    return next(dim for dim in x.dims if dim.name == like.name)
