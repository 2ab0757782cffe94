"""Writes a checkpoint from tensors that are only ever read a block of rows at a time."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

# TensorFlow reads a stored block whole, so a device's slice is cut from no more than one of these.
_FEWEST_BLOCKS = 16
_ENTRIES_PER_FILE = 2**24


def write_in_blocks(
    prefix: str, shapes: Mapping[str, Sequence[int]], rows: Callable[[str, int, int], np.ndarray]
) -> None:
    """Writes a checkpoint at step 0, in which each data file holds one block of every tensor.

    Args:
        prefix: The checkpoint's prefix.
        shapes: The shape of each float32 tensor, by name.
        rows: Called as `rows(name, start, stop)` for a run of a tensor's first dimension.
    """
    count = max(_FEWEST_BLOCKS, sum(map(math.prod, shapes.values())) // _ENTRIES_PER_FILE)
    parts = []
    for number in range(count):
        blocks = [] if number else [("global_step", "", np.zeros((), np.int64))]
        for name, shape in shapes.items():
            start, stop = (shape[0] * edge // count for edge in (number, number + 1))
            if start < stop:
                extents = ":".join([f"{start},{stop - start}", *"-" * (len(shape) - 1)])
                spec = " ".join([*map(str, shape), extents])
                blocks.append((name, spec, rows(name, start, stop)))
        if not blocks:
            continue
        parts.append(f"{prefix}_temp/part-{number}")
        names, specs, values = ([block[field] for block in blocks] for field in range(3))
        with tf.Graph().as_default(), tf.Session() as session:
            fed = [tf.placeholder(np.asarray(value).dtype) for value in values]
            save = tf.raw_ops.SaveV2(
                prefix=parts[-1], tensor_names=names, shape_and_slices=specs, tensors=fed
            )
            session.run(save, dict(zip(fed, values)))
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)
        )
