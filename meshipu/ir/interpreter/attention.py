"""Defines `Attention` and `AttentionGradient`. All sums are wide, and results are rounded once."""

import numpy as np

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.interpreter.arrays import Array, aligned, cast
from meshipu.ir.types import Dims, DType, union

Named = tuple[Array, Dims]


def attend(op: ops.Attending, instruction: Instruction, *arrays: Array) -> list[Array]:
    d, wide = op.dims(instruction), instruction.inputs[0].dtype.accumulator
    named = [(cast(x, wide), y.dims) for x, y in zip(arrays, instruction.inputs)]
    (q, k, v), results = named[:3], [x.dims for x in instruction.outputs]
    masks = {
        x.dtype: np.broadcast_to(aligned(array, x.dims, d.scores), [y.local for y in d.scores])
        for x, array in zip(op.masks(instruction), arrays[op.operands :])
    }
    visible, bias = masks.get(DType.BOOL, True), masks.get(wide, np.zeros(1, wide.value))
    logits = np.where(visible, op.scale * _product(q, k, d.scores), 0) + bias - _peak(bias)
    if op.causal:
        logits = np.where(np.tri(d.length.size, dtype=bool), logits, -np.inf)
    if isinstance(op, ops.Attention):
        shift = _peak(logits)
        powers = np.exp(logits - shift)
        total = powers.sum(-1, keepdims=True)
        total[total == 0] = 1
        mixed = _product((powers / total, d.scores), v, results[0])
        return [mixed, aligned((shift + np.log(total))[..., 0], d.rows, results[1])]
    mixed, log_totals, slope = named[3:6]
    weights = np.exp(logits - aligned(*log_totals, d.scores))
    spread = _product(slope, v, d.scores) - _product(slope, mixed, d.rows)[..., None]
    by_score = np.where(visible, op.scale * weights * spread, 0), d.scores
    pairs = (by_score, k), (by_score, q), ((weights, d.scores), slope)
    return [_product(*pair, dims) for pair, dims in zip(pairs, results)]


def _peak(x: Array) -> Array:
    largest = x.max(-1, keepdims=True)
    return np.where(np.isfinite(largest), largest, 0)


def _product(a: Named, b: Named, result: Dims) -> Array:
    dims = union(a[1], b[1])
    left, right, kept = ([*map(dims.index, x)] for x in (a[1], b[1], result))
    return np.einsum(a[0], left, b[0], right, kept)
