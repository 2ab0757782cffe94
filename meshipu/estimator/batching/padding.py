"""Finds the entries of a loss whose label is padding, and leaves them out of its mean."""

from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.estimator import imported_tensor
from meshipu.named import mtf
from meshipu.named.corrections.indices import is_cast, is_within


class Padded(NamedTuple):
    """Values, of which only those count whose entry in `labels` is not negative."""

    values: Any
    labels: Any

    def parts(self) -> tuple[Any, Any]:
        """The values with zeros for the padding, and a weight of 0 or 1 for each."""
        real = is_within(self.labels, 0, tf.int64.max)
        kept = mtf.where(real, self.values, 0, self.values.shape)
        return kept, mtf.cast(real, self.values.dtype)

    def mean(self) -> Any:
        """The mean of the real entries, or zero if there are none."""
        (kept, weights), source = self.parts(), self.labels.operation
        if isinstance(source, mtf.ImportOperation):  # Counted before it is split: no collective.
            real = tf.cast(imported_tensor(source), tf.int64) >= 0
            count = mtf.import_tf_tensor(kept.mesh, tf.reduce_sum(tf.cast(real, kept.dtype)))
        else:
            count = mtf.reduce_sum(weights)
        return over(mtf.reduce_mean(kept), count, kept.size)


def over(total: Any, count: Any, scale: float = 1) -> Any:
    """Returns `total * scale / count`: zero for a count of zero, and exact for one of `scale`."""
    return total * mtf.cwise(lambda x: tf.div_no_nan(tf.constant(scale, x.dtype), x), [count])


def labels_of(x: Any) -> Any:
    """The labels of the cross-entropy that `x` is, perhaps cast, scaled or with a scalar added."""
    while (labels := getattr(x.operation, "labels", None)) is None:
        op = x.operation
        arrays = [y for y in op.inputs if y.shape.dims]
        linear = mtf.AddOperation | mtf.ScalarAddOperation | mtf.ScalarMultiplyOperation
        if len(arrays) != 1 or not same_entries(x, arrays[0]):
            return None
        if not (isinstance(op, linear) or is_cast(op)):
            return None
        (x,) = arrays
    return labels if isinstance(labels, mtf.Tensor) and same_entries(x, labels) else None


def same_entries(x: Any, y: Any) -> bool:
    return set(x.shape.dims) == set(y.shape.dims)
