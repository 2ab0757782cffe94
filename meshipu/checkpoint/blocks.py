"""Writes a checkpoint from tensors that are only ever read a block at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.runtime.saveables import slice_spec

_BYTES_PER_FILE = 2**26


class Block(NamedTuple):
    """A box within a tensor of `shape`, whose first entry is at `starts`."""

    name: str
    shape: Sequence[int]
    starts: Sequence[int]
    values: np.ndarray


def write_in_blocks(prefix: str, blocks: Iterable[Block]) -> None:
    """Writes a checkpoint at step 0, and holds only the blocks of one data file meanwhile."""
    parts: list[str] = []
    for group in _files(blocks):
        parts.append(f"{prefix}_temp/part-{len(parts)}")
        specs = [slice_spec(x.shape, x.starts, x.values.shape) for x in group]
        with tf.Graph().as_default(), tf.Session() as session:
            feeds = {tf.placeholder(x.values.dtype): x.values for x in group}
            save = tf.raw_ops.SaveV2(
                prefix=parts[-1],
                tensor_names=[x.name for x in group],
                shape_and_slices=specs,
                tensors=list(feeds),
            )
            session.run(save, feeds)
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(
            tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=prefix)
        )


def _files(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    group = [Block("global_step", (), (), np.zeros((), np.int64))]
    for block in blocks:
        if sum(x.values.nbytes for x in group) >= _BYTES_PER_FILE:
            yield group
            group = []
        group.append(block)
    yield group
