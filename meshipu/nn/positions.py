"""The two ways to tell a model where each token is: learned vectors, and rotations."""

import math
from collections.abc import Callable

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf
from meshipu.nn.layers import weight, widen
from meshipu.nn.tokens import Tokens

Scaling = Callable[[np.ndarray], np.ndarray]


def learned_positions(
    text: Tokens, context: int, embed: mtf.Dimension, dtype: tf.DType = tf.float32
) -> mtf.Tensor:
    """Each token's row of the variable `positions`, which has `context` of them."""
    rows = mtf.Dimension(text.length.name if text.is_plain else "context", context)
    table = weight(text.mesh, "positions", [rows, embed], dtype=dtype)
    if not text.is_plain:
        return mtf.gather(table, text.positions, rows, text.ids.shape + embed)
    if text.length.size > context:
        raise UserError(f"There are {text.length.size} tokens in a row, and {context} positions.")
    return table if rows == text.length else mtf.slice(table, 0, text.length.size, rows.name)


class Rotary:
    """Turns queries and keys by an angle that grows with the position. Layers can share one.

    Entry `i` is paired with entry `i + size / 2`, as in Hugging Face's models.

    Args:
        positions: Integers, such as `text.positions`.
        size: That of a head, which must be even.
        theta: The frequencies fall from 1 towards `1 / theta`.
        scaling: Changes the array of frequencies, to reach a longer context.
    """

    def __init__(
        self, positions: mtf.Tensor, size: int, theta: float = 1e4, scaling: Scaling | None = None
    ) -> None:
        if size % 2:
            raise UserError(f"Rotary positions turn pairs, so a head's size ({size}) must be even.")
        self._dim = mtf.Dimension("d_head", size)
        frequencies = theta ** -(np.arange(0, size, 2) / size)
        frequencies = scaling(frequencies) if scaling else frequencies
        # The sign gives the first half the negative of the sine, and leaves the cosine alone.
        signed = tf.constant(np.concatenate([-frequencies, frequencies]), tf.float32)
        rates = mtf.import_tf_tensor(positions.mesh, signed, [self._dim], name="frequencies")
        angles = mtf.einsum([mtf.to_float(positions), rates], positions.shape + self._dim)
        self._cos, self._sin = mtf.cos(angles), mtf.sin(angles)

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        """`x` has the positions' dimensions and `d_head`, among others."""
        if self._dim not in x.shape:
            raise UserError(f"These rotary positions need {self._dim}, which {x.shape} lacks.")
        wide = widen(x)
        partners = mtf.shift(wide, self._dim.size // 2, self._dim, wrap=True)
        cos, sin = (mtf.cast(table, wide.dtype) for table in (self._cos, self._sin))
        return mtf.cast(wide * cos + partners * sin, x.dtype)


def llama3_frequencies(factor: float, low: float, high: float, context: int) -> Scaling:
    """Llama 3's `scaling`, by how often a pair turns within the original `context`.

    Those that turn less than `low` times are slowed by `factor`, those that turn more than `high`
    times are left alone, and the rest are interpolated.
    """

    def scale(frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * context / (2 * math.pi)
        return frequencies * np.interp(turns, [low, high], [1 / factor, 1])

    return scale
