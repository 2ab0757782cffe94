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
        self._patterns_held: set[int] = set()
        self._pattern_assumed = False
        self.replace(triplets)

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
        self._patterns_held.add(_checksum(self.metainfo()))

    def metainfo(self) -> np.ndarray:
        return np.concatenate([header(self.spec), np.stack(self.triplets[:2], 1)], dtype=np.int32)

    def slot(self, name: str) -> np.ndarray:
        """A slot's values, in the weights' order. They are zeros until the host has seen them."""
        if name not in self.slots:
            return np.zeros_like(self.triplets.values)
        return values_at(self.slots[name], self.triplets, self.spec.grid)

    def expected_checksums(self) -> list[int]:
        """The patterns that the device can hold if the values were read right; none means any.

        Values that come without their pattern are taken to lie as the host thinks they do. After
        a restore they do not, and writing them back would scramble a trained layer.
        """
        return list(self._patterns_held) if self._pattern_assumed else []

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
        self.replace((*pattern, _shaped("the values", values, shape)))
        self.slots |= new_slots
        self._pattern_assumed = metainfo is None


def _shaped(what: str, array: Any, shape: Sequence[int]) -> np.ndarray:
    array = np.array(array)
    if array.size != np.prod(shape):
        raise UserError(
            f"The array for {what} has the shape {list(array.shape)}, but the variable holds "
            f"{np.prod(shape)} numbers. From an outfeed, take the last entry of one replica."
        )
    return array.reshape(shape)
