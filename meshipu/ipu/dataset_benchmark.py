"""Measures how fast a dataset alone can be read."""

import json
import logging
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = ["dataset_benchmark"]


def dataset_benchmark(
    dataset: tf.data.Dataset,
    number_of_epochs: int,
    elements_per_epochs: int,
    print_stats: bool = True,
    apply_options: bool = True,
    do_memcpy: bool = True,
) -> tf.Tensor:
    """Returns a vector of one JSON string, whose "epochs" has a record for each epoch.

    An epoch reads up to `elements_per_epochs` elements from the start of the dataset. Bandwidth
    is in GB/s. `do_memcpy` is for the copy to the hardware, which an infeed does not make here.
    """
    if not hasattr(dataset, "element_spec"):
        raise TypeError(f"`dataset` must be a tf.data.Dataset, but it is {dataset!r}.")
    if min(number_of_epochs, elements_per_epochs) < 1:
        raise UserError(
            "number_of_epochs and elements_per_epochs must be at least 1, but they are "
            f"{number_of_epochs} and {elements_per_epochs}."
        )
    if not apply_options:
        options = tf.data.Options()
        options.experimental_optimization.apply_default_optimizations = False
        dataset = dataset.with_options(options)

    def count(totals: tf.Tensor, element: Any) -> tf.Tensor:
        return totals + tf.stack([1, sum(map(_bytes, tf.nest.flatten(element, True)))])

    def epoch(_: tf.Tensor) -> tf.Tensor:
        start = tf.timestamp()
        totals = dataset.take(elements_per_epochs).reduce(tf.zeros([2], tf.float64), count)
        with tf.control_dependencies([totals]):
            return tf.concat([totals, [tf.timestamp() - start]], 0)

    @tf.function(autograph=False)  # Inside a function, the clock and the reading keep their order.
    def measure() -> tf.Tensor:
        return tf.map_fn(epoch, tf.zeros([number_of_epochs], tf.float64), parallel_iterations=1)

    def report(rows: np.ndarray) -> np.ndarray:
        records = [_record(*row) for row in rows.tolist()]
        if print_stats:
            for record in records:
                logging.getLogger("meshipu").info(
                    "Read %(elements_per_second).1f elements/s, %(bandwidth).3f GB/s.", record
                )
        return np.array([json.dumps({"epochs": records}).encode()], object)

    with tf.device("cpu"):
        return tf.reshape(tf.numpy_function(report, [measure()], tf.string), [1])


def _bytes(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.dtype == tf.string:
        return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.float64))
    return tf.cast(tf.size(tensor, out_type=tf.int64), tf.float64) * tensor.dtype.size


def _record(elements: float, size: float, seconds: float) -> dict[str, float]:
    seconds = max(seconds, 1e-6)  # The clock's resolution.
    return {
        "elements_processed": int(elements),
        "total_bytes_processed": int(size),
        "time_elapsed": seconds,
        "elements_per_second": elements / seconds,
        "bandwidth": size / seconds / 1e9,
    }
