"""A shuffle that can be entered at any position, in time and memory that ignore its size.

Resumed runs depend on these exact values, so they come from integer arithmetic alone: NumPy does
not promise that its generators give the same stream in its next release.
"""

import numpy as np

_ROUNDS = 6
_WORD = 2**64


def shuffled(size: int, seed: int, start: int, count: int) -> np.ndarray:
    """Returns `count` entries, from `start` on, of an endless run of permutations of range(size).

    Each pass over the data has a permutation of its own.
    """
    passes, indices = np.divmod(np.arange(start, start + count, dtype=np.uint64), np.uint64(size))
    keys = _mix(_mix(np.full(count, seed % _WORD, np.uint64)) + passes)
    half_bits = max(2, ((size - 1).bit_length() + 1) // 2)
    # The cipher permutes a power of four. Applying it until the value is in range permutes `size`.
    pending = np.arange(count)
    while pending.size:
        indices[pending] = _feistel(indices[pending], keys[pending], half_bits)
        pending = pending[indices[pending] >= size]
    return indices.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: int) -> np.ndarray:
    shift, mask = np.uint64(half_bits), np.uint64(2**half_bits - 1)
    left, right = values >> shift, values & mask
    for number in range(_ROUNDS):
        left, right = right, left ^ (_mix(keys ^ right ^ np.uint64(number << 32)) & mask)
    return (left << shift) | right


def _mix(x: np.ndarray) -> np.ndarray:
    """The output function of the SplitMix64 generator."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
