"""Random numbers as a pure function of a key and each entry's position in the whole tensor.

No device, slice or process enters, so every layout draws the same numbers, and each device
computes only its own.
"""

import hashlib
import math
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.runtime import gpus
from meshipu.runtime.devices import host_of
from meshipu.runtime.functions import DeviceFunction, Tensor

# The bits of each type's significand that a number in [0, 1) can fill.
_PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 52}
# The share of a normal distribution that lies within two standard deviations.
_TWO_SIGMA = math.erf(math.sqrt(2))


def stream_name(trains: bool) -> str:
    """Both back ends, and the replay of a step, must derive their keys from the same names."""
    return "training" if trains else "other"


def pick_seed() -> int:
    return secrets.randbits(31)


def key_from(*words: object) -> int:
    """A 64-bit key from numbers and names, the same in every process."""
    digest = hashlib.blake2b(repr(words).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _mix(x: Tensor, steps: Sequence[tuple[int, int]], last_shift: int) -> Tensor:
    for shift, multiplier in (*steps, (last_shift, 1)):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, tf.constant(shift, x.dtype)))
        x = x * tf.constant(multiplier, x.dtype) if multiplier != 1 else x
    return x


def fold(key: Tensor, number: Tensor) -> Tensor:
    """Derives a uint64 key from another and an integer, with SplitMix64's finalizer."""
    x = key + (tf.cast(number, tf.uint64) + 1) * tf.constant(0x9E3779B97F4A7C15, tf.uint64)
    return _mix(x, [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)], 31)


def _bits(key: Tensor, indices: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
    """32 bits for each entry. 32-bit arithmetic vectorizes where 64-bit arithmetic does not."""

    def scramble(x: Tensor) -> Tensor:  # MurmurHash3's finalizer.
        return _mix(x, [(16, 0x85EBCA6B), (13, 0xC2B2AE35)], 16)

    state = tf.cast(key, tf.uint32)
    stride = 1
    for index, size in zip(reversed(indices), reversed(sizes)):
        if stride * size > 2**32:
            state, stride = scramble(state), 1
        state += tf.cast(index, tf.uint32) * tf.constant(stride % 2**32, tf.uint32)
        stride *= size
    high = tf.cast(tf.bitwise.right_shift(key, tf.constant(32, tf.uint64)), tf.uint32)
    return scramble(tf.bitwise.bitwise_xor(scramble(state), high))


def _integers(key: Tensor, indices: Sequence[Tensor], sizes: Sequence[int], count: int) -> Tensor:
    """Integers below 2 ** count, as int32 where they fit and as int64 otherwise."""
    bits = _bits(key, indices, sizes)
    if count < 32:
        return tf.cast(tf.bitwise.right_shift(bits, tf.constant(32 - count, tf.uint32)), tf.int32)
    high = tf.cast(_integers(fold(key, 0), indices, sizes, count - 32), tf.int64)
    return high * 2**32 + tf.cast(bits, tf.int64)


def draw(
    distribution: str, key: Tensor, indices: Sequence[Tensor], sizes: Sequence[int], dtype: str
) -> Tensor:
    """Draws from a standard distribution.

    Args:
        distribution: "uniform" on [0, 1), "normal", "truncated_normal" (to two standard
            deviations), or "integer" (int64, below 2 ** 63).
        key: A uint64 scalar.
        indices: For each dimension, the positions to draw, shaped to broadcast together.
        sizes: The whole tensor's shape.
        dtype: A floating-point type; ignored for integers.
    """
    if distribution == "integer":
        return _integers(key, indices, sizes, 63)
    wide = "float64" if dtype == "float64" else "float32"
    if distribution == "uniform":
        count = _PRECISION[dtype]
        return tf.cast(tf.cast(_integers(key, indices, sizes, count), wide) * 2.0**-count, dtype)
    # Odd multiples of the smallest step lie strictly inside (-1, 1), symmetrically.
    count = _PRECISION[wide]
    odd = _integers(key, indices, sizes, count) * 2 + (1 - 2**count)
    share = _TWO_SIGMA if distribution == "truncated_normal" else 1.0
    return tf.cast(tf.math.erfinv(tf.cast(odd, wide) * (share * 2.0**-count)) * math.sqrt(2), dtype)


class RunCounter:
    """Makes a key for each run from the seed, the step, and the runs since the step last moved.

    The count lives in a lookup table, which needs no initializer and enters no checkpoint. Only
    a CPU can hold one.
    """

    def __init__(self, seed: int, purpose: str, device: str) -> None:
        self._device = device = host_of(device) if gpus.is_gpu(device) else device
        with tf.init_scope(), tf.device(device):
            self._table = tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.int64, -1, name=f"{purpose}_runs", checkpoint=False
            )

        def derive(step: Tensor, last: Tensor) -> list[Tensor]:
            runs = tf.where_v2(tf.equal(last[0], step), last[1], tf.constant(0, tf.int64))
            key = fold(fold(tf.constant(key_from(seed, purpose), tf.uint64), step), runs)
            return [key, tf.stack([step, runs + 1])]

        specs = [tf.TensorSpec([], tf.int64), tf.TensorSpec([2], tf.int64)]
        self._derive = DeviceFunction(derive, specs, "random_key")

    def key(self, step: Tensor) -> tuple[Tensor, Callable[[], Any]]:
        """Returns this run's key, and a function that makes the op that counts the run."""
        with tf.device(self._device):
            slots = tf.constant([0, 1], tf.int64)
            key, state = self._derive(self._device, [step, self._table.lookup(slots)])
        return key, lambda: self._table.insert(slots, state)
