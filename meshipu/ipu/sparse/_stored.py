"""How a sparse matrix lies in its variables, and so in checkpoints, and the host's copy of it.

`nz_values` and each slot are flat: the blocks in row-major order, each row-major itself.
`metainfo` is int32 `[2 + count, 2]`: the format's version and the block size, then the matrix's
shape, then each block's row and column.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu.sparse.sparse import MatmulSpec, Triplets, checked, positions_of
from meshipu.runtime.functions import Tensor

VERSION = 1
HEADER_ROWS = 2


def header(spec: MatmulSpec) -> list[list[int]]:
    return [[VERSION, spec.block_size], [spec.input_size, spec.output_size]]


def foreign_pattern(spec: MatmulSpec) -> str:
    return (
        f"The stored pattern is not that of a {spec.input_size}x{spec.output_size} layer with a "
        f"block size of {spec.block_size}, in format {VERSION}. Build the layer as it was when the "
        "checkpoint was written. The stored format, block size and shape are:"
    )


def checksum(metainfo: Tensor) -> Tensor:
    """Tells patterns apart. `_checksum` is the same on the host."""
    numbers = tf.cast(tf.reshape(metainfo, [-1]), tf.int64)
    return tf.reduce_sum(numbers * tf.range(tf.size(numbers, out_type=tf.int64)) ** 2)


def _checksum(metainfo: np.ndarray) -> int:
    return int((metainfo.ravel() * np.arange(metainfo.size, dtype=np.int64) ** 2).sum())


def values_at(triplets: Triplets, pattern: Sequence[Any], grid: Sequence[int]) -> np.ndarray:
    """The values of `triplets` at the positions of `pattern`, with zeros where they have none."""
    wanted = positions_of(pattern, grid)
    _, targets, sources = np.intersect1d(
        wanted, positions_of(triplets, grid), assume_unique=True, return_indices=True
    )
    values = np.zeros((len(wanted), *triplets.values.shape[1:]), triplets.values.dtype)
    values[targets] = triplets.values[sources]
    return values


class HostCopy:
    """A layer's weights and slots in NumPy. Each slot keeps positions of its own, so it follows
    its weights whether they or it are replaced first."""

    def __init__(self, spec: MatmulSpec, triplets: Sequence[Any]) -> None:
        self.spec = spec
        self.slots: dict[str, Triplets] = {}
        # The checksum of each pattern so far, with the number of reads before it was last held.
        self._patterns: dict[int, int] = {}
        self._reads, self._pattern_assumed = 0, False
        self.replace(triplets)
        self.last_read = self.triplets.values.ravel()

    def replace(self, triplets: Sequence[Any]) -> None:
        triplets = checked(triplets, self.spec)
        count, fixed = len(triplets.values), self.spec.max_non_zeros
        if count != fixed:
            raise UserError(
                f"{'More' if count > fixed else 'Fewer'} non-zeros ({count}) were given than the "
                f"{fixed} that the layer holds. Grow as many as are pruned."
            )
        order = np.argsort(positions_of(triplets, self.spec.grid))
        rows, columns, values = (part[order] for part in triplets)
        self.triplets = Triplets(rows, columns, values.astype(self.spec.data_type.as_numpy_dtype))
        self._patterns[_checksum(self.metainfo())] = self._reads

    def metainfo(self) -> np.ndarray:
        return np.concatenate([header(self.spec), np.stack(self.triplets[:2], 1)], dtype=np.int32)

    def slot(self, name: str) -> np.ndarray:
        """A slot's values, in the weights' order. They are zeros until the host has seen them."""
        if name not in self.slots:
            return np.zeros_like(self.triplets.values)
        return values_at(self.slots[name], self.triplets, self.spec.grid)

    def expected_patterns(self) -> np.ndarray:
        """For `may_write`: each pattern's checksum, and whether it was held since the last read.

        There are none if that read came with its pattern.
        """
        rows = [(key, reads == self._reads) for key, reads in self._patterns.items()]
        return np.array(rows if self._pattern_assumed else [], np.int64).reshape(-1, 2)

    def read(self, values: Any, slots: Mapping[str, Any], metainfo: Any) -> None:
        """Takes over the contents of the variables."""
        shape = self.spec.values_shape
        pattern = self.triplets[:2]
        if metainfo is not None:
            stored = _shaped("the pattern", metainfo, (HEADER_ROWS + shape[0], 2))
            if (found := stored[:HEADER_ROWS].tolist()) != header(self.spec):
                raise UserError(f"{foreign_pattern(self.spec)} {found}.")
            pattern = (stored[HEADER_ROWS:, 0], stored[HEADER_ROWS:, 1])
        new_slots = {
            name: checked((*pattern, _shaped(f"slot {name!r}", slot, shape)), self.spec)
            for name, slot in slots.items()
        }
        triplets = checked((*pattern, _shaped("the values", values, shape)), self.spec)
        self._reads, self._pattern_assumed = self._reads + 1, metainfo is None
        self.replace(triplets)
        self.slots |= new_slots
        self.last_read = self.triplets.values.ravel()


def may_write(values: Any, metainfo: Any, last_read: Tensor, expected: Tensor) -> Tensor:
    """Whether the host's copy can be trusted, given what the variables hold.

    Values that are read without their pattern are taken to lie as the host thinks they do. After
    a restore they do not, and writing them back would scramble a trained layer. The variables then
    hold a pattern that the host never had, or an old one beside the very values that were read.
    """
    checksums, recent = tf.unstack(expected, axis=1)
    is_source = tf.reduce_all(tf.equal(values, last_read))
    fits = tf.equal(checksums, checksum(metainfo)) & ((recent > 0) | ~is_source)
    return tf.equal(tf.size(expected), 0) | tf.reduce_any(fits)


def _shaped(what: str, array: Any, shape: Sequence[int]) -> np.ndarray:
    array = np.array(array)
    if array.size != np.prod(shape):
        raise UserError(
            f"The array for {what} has the shape {list(array.shape)}, but the variable holds "
            f"{np.prod(shape)} numbers. From an outfeed, take the last entry of one replica."
        )
    return array.reshape(shape)
