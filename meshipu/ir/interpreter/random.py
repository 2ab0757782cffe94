"""Random numbers, as a function of a key and of each entry's position in the whole tensor."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from meshipu.ir.interpreter.arrays import Array, cast
from meshipu.ir.types import DType

# How many random bits a number of each type gets.
BITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 52}
_quantile = np.vectorize(statistics.NormalDist().inv_cdf, otypes=[float])


def fold(key: Array, number: Array) -> Array:
    """Output `number`, counted from 0, of the SplitMix64 generator that starts at `key`."""
    x = key + (cast(number, DType.UINT64) + 1) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31


def integers(count: int, sizes: Sequence[float], key: Array, *positions: Array) -> Array:
    """Integers of `count` bits, for some `positions` in a tensor of `sizes`."""
    state, stride = cast(key, DType.UINT32), 1
    for position, size in zip(positions[::-1], map(int, sizes[::-1])):
        if stride * size > 2**32:  # Counting on would give two entries the same state.
            state, stride = _scramble(state), 1
        state, stride = state + cast(position, DType.UINT32) * (stride % 2**32), stride * size
    bits = cast(_scramble(_scramble(state) ^ cast(key >> 32, DType.UINT32)), DType.INT64)
    if count < 32:
        return bits >> 32 - count
    return integers(count - 32, sizes, fold(key, 0), *positions) << 32 | bits


def uniform(dtype: DType, sizes: Sequence[float], key: Array, *positions: Array) -> Array:
    """From 0 up to, but without, 1."""
    return integers(BITS[dtype], sizes, key, *positions) / 2 ** BITS[dtype]


def normal(
    limit: float, dtype: DType, sizes: Sequence[float], key: Array, *positions: Array
) -> Array:
    """Standard normal numbers between `-limit` and `limit`."""
    wide = dtype.accumulator
    centred = uniform(wide, sizes, key, *positions) + 0.5 / 2 ** BITS[wide] - 0.5
    return _quantile(0.5 + centred * math.erf(limit / math.sqrt(2)))


def _scramble(x: Array) -> Array:
    """MurmurHash3's finalizer."""
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16
