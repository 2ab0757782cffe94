"""Cuts whole tensors into the slices that devices hold, and joins slices again."""

from collections.abc import Mapping, Sequence

import tensorflow.compat.v1 as tf

from meshipu.ir.layout import Part
from meshipu.ir.ops import Copy
from meshipu.ir.types import Dims
from meshipu.runtime.functions import Tensor


def spans(dims: Dims, part: Part) -> tuple[list[int], list[int]]:
    """The starts and the lengths of a part's real entries."""
    pairs = [dim.span(index) for dim, index in zip(dims, part)]
    return [start for start, _ in pairs], [length for _, length in pairs]


def cut(whole: Tensor, dims: Dims, part: Part) -> Tensor:
    """One padded slice of a whole tensor."""
    if not any(dim.axes for dim in dims):
        return whole
    return pad(tf.slice(whole, *spans(dims, part)), dims, part)


def pad(real: Tensor, dims: Dims, part: Part) -> Tensor:
    """Extends a part's real entries to the size that all slices share."""
    missing = [dim.local - length for dim, length in zip(dims, spans(dims, part)[1])]
    return tf.pad(real, [[0, count] for count in missing]) if any(missing) else real


def trim(padded: Tensor, dims: Dims, part: Part) -> Tensor:
    """Drops a slice's padding."""
    lengths = spans(dims, part)[1]
    if lengths == [dim.local for dim in dims]:
        return padded
    return tf.slice(padded, [0] * len(dims), lengths)


def join(slices: Mapping[Part, Tensor], dims: Dims) -> Tensor:
    """The whole tensor, from one slice of each part."""

    def joined(prefix: Part) -> Tensor:
        position = len(prefix)
        if position == len(dims):
            return trim(slices[prefix], dims, prefix)
        runs = [joined((*prefix, index)) for index in range(dims[position].parts)]
        return tf.concat(runs, position) if len(runs) > 1 else runs[0]

    whole = joined(())
    whole.set_shape([dim.size for dim in dims])
    return whole


def run_of(x: Tensor, shape: Sequence[int], position: int, start: int, length: int) -> Tensor:
    """`length` entries along one dimension of a tensor that has `shape`."""
    if length == shape[position]:
        return x
    begin, size = [0] * len(shape), list(shape)
    begin[position], size[position] = start, length
    return tf.slice(x, begin, size)


def extend(x: Tensor, rank: int, position: int, count: int) -> Tensor:
    """Adds `count` entries of padding to the end of one dimension."""
    return tf.pad(x, [[0, count * (i == position)] for i in range(rank)]) if count else x


def splice(
    runs: Sequence[tuple[Copy, Tensor]], shape: Sequence[int], position: int, dtype: str
) -> Tensor:
    """Puts each run where its copy says, with zeros in the gaps."""

    def gap(length: int) -> list[Tensor]:
        sizes = [*shape[:position], length, *shape[position + 1 :]]
        return [tf.zeros(sizes, dtype)] if length else []

    tensors, filled = [], 0
    for copy, run in runs:
        tensors += [*gap(copy.target - filled), run]
        filled = copy.target + copy.length
    tensors += gap(shape[position] - filled)
    if not tensors:
        return tf.zeros(shape, dtype)
    return tf.concat(tensors, position) if len(tensors) > 1 else tensors[0]
