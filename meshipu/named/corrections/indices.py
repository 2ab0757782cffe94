"""A check, on request, that gather indices and class labels are in range."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.named.corrections.common import stock

_lowest_index: contextvars.ContextVar[int | None] = contextvars.ContextVar("lowest", default=None)


@contextlib.contextmanager
def checked_indices(allow_padding: bool = True) -> Iterator[None]:
    """Makes the gathers and cross-entropies built inside fail on an index out of range.

    Such an index otherwise gives zeros. The run raises `tf.errors.InvalidArgumentError`.

    Args:
        allow_padding: Whether -1 passes.
    """
    token = _lowest_index.set(-1 if allow_padding else 0)
    try:
        yield
    finally:
        _lowest_index.reset(token)


def is_within(indices: Any, start: int, stop: int) -> Any:
    """Returns start <= indices < stop, even for bounds that the indices' dtype cannot hold."""

    def compare(x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.int64)
        return tf.logical_and(x >= start, x < stop)

    return mtf.cwise(compare, [indices], output_dtype=tf.bool, name="is_within")


def gather(weights: Any, indices: Any, dim: Any, output_shape: Any = None) -> Any:
    """Picks the entries of `weights` at `indices` along `dim`; zeros for an index out of range."""
    lowest = _lowest_index.get()
    if lowest is not None:
        if not isinstance(indices, mtf.Tensor):
            indices = mtf.constant(weights.mesh, indices, dtype=tf.int32)
        indices = _checked(indices, lowest, mtf.convert_to_dimension(dim), weights.name)
    return stock.gather(weights, indices, dim, output_shape)


def _checked(indices: Any, lowest: int, dim: Any, source: str) -> Any:
    def zero_or_fail(smallest: tf.Tensor, largest: tf.Tensor) -> tf.Tensor:
        message = (  # Without quotes, which tf.Assert would escape.
            f"Indices into dimension {dim.name} of {source} must lie in "
            f"[{lowest}, {dim.size - 1}]. The smallest and the largest are"
        )
        fits = tf.logical_and(smallest >= lowest, largest < dim.size)
        with tf.control_dependencies([tf.Assert(fits, [message, smallest, largest])]):
            return tf.identity(smallest) - smallest

    # The extremes are checked, not the slices, which may hold padding.
    wide = mtf.cast(indices, tf.int64)
    extremes = [mtf.reduce_min(wide), mtf.reduce_max(wide)]
    return wide + mtf.slicewise(zero_or_fail, extremes, splittable_dims=[], name="check_indices")
