"""The random numbers of `ir.interpreter.random`. Only keys need 64-bit arithmetic."""

import math
from collections.abc import Sequence

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from meshipu.ir.elementwise import Fn
from meshipu.ir.interpreter.random import BITS
from meshipu.ir.types import DType


def fold(key: Array, number: Array) -> Array:
    x = key + (number.astype(jnp.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return _mix(x, (30, 27, 31), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def draw(fn: Fn, dtype: DType, sizes: Sequence[float], key: Array, *positions: Array) -> Array:
    if fn == Fn.RANDOM_INTEGER:
        return _integers(63, sizes, key, positions)
    wide = dtype.accumulator
    count = BITS[dtype if fn == Fn.RANDOM_UNIFORM else wide]
    drawn = _integers(count, sizes, key, positions)
    if fn == Fn.RANDOM_UNIFORM:
        return drawn.astype(wide.value) * 2.0**-count
    share = math.erf(math.sqrt(2)) if fn == Fn.RANDOM_TRUNCATED_NORMAL else 1.0
    centred = (2 * drawn + (1 - 2**count)).astype(wide.value)
    return lax.erf_inv(centred * (share * 2.0**-count)) * math.sqrt(2)


def _integers(count: int, sizes: Sequence[float], key: Array, positions: Sequence[Array]) -> Array:
    state, stride = key.astype(jnp.uint32), 1
    for position, size in zip(positions[::-1], map(int, sizes[::-1])):
        if stride * size > 2**32:
            state, stride = _scramble(state), 1
        state += position.astype(jnp.uint32) * np.uint32(stride % 2**32)
        stride *= size
    bits = _scramble(_scramble(state) ^ (key >> np.uint64(32)).astype(jnp.uint32))
    if count < 32:
        return (bits >> np.uint32(32 - count)).astype(jnp.int32)
    high = _integers(count - 32, sizes, fold(key, jnp.uint64(0)), positions)
    return high.astype(jnp.int64) << 32 | bits.astype(jnp.int64)


def _scramble(x: Array) -> Array:
    return _mix(x, (16, 13, 16), (0x85EBCA6B, 0xC2B2AE35))


def _mix(x: Array, shifts: Sequence[int], multipliers: Sequence[int]) -> Array:
    word = x.dtype.type
    for shift, multiplier in zip(shifts, multipliers):
        x = (x ^ x >> word(shift)) * word(multiplier)
    return x ^ x >> word(shifts[-1])
