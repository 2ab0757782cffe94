"""Sparse matrices on the host: lists of positions with their values."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = [
    "MatmulSpec",
    "Triplets",
    "dense_from_triplets",
    "matmul_spec_from_max",
    "triplets_from_dense",
]

POOLING_TYPES = ("NONE", "SUM", "AVG", "MAX")


class Triplets(NamedTuple):
    """The non-zeros of a matrix `[input_size, output_size]`.

    Values are `[count]`. With blocks they are `[count, block, block]`, and indices count blocks.
    """

    row_indices: Any
    col_indices: Any
    values: Any


class MatmulSpec(NamedTuple):
    """What stays fixed about a sparse matrix while its pattern changes."""

    max_non_zeros: int
    batch_size: int | None
    input_size: int
    output_size: int
    data_type: Any
    block_size: int
    pooling_type: str

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of the matrix, counted in blocks."""
        return self.input_size // self.block_size, self.output_size // self.block_size

    @property
    def values_shape(self) -> tuple[int, ...]:
        """The shape of the values in its triplets."""
        return (self.max_non_zeros, *[self.block_size] * (2 if self.block_size > 1 else 0))


def matmul_spec_from_max(
    hidden_size: int,
    input_shape: Sequence[int | None],
    max_non_zeros: int,
    block_size: int = 1,
    dtype: Any = tf.float32,
    pooling_type: str = "NONE",
) -> MatmulSpec:
    """Describes a matrix of `max_non_zeros` blocks that maps `[batch, input_size]` to hidden."""
    sizes = tf.TensorShape(input_shape).as_list()
    if len(sizes) != 2:
        raise UserError(f"input_shape is {sizes}; it must be [batch, input_size].")
    batch_size, input_size = sizes
    rows, columns = _grid(input_size, hidden_size, block_size)
    if max_non_zeros > rows * columns:
        raise UserError(
            f"More non-zeros ({max_non_zeros}) were asked for than the {rows * columns} positions "
            f"of a {input_size}x{hidden_size} matrix with a block size of {block_size}."
        )
    if max_non_zeros < 1:
        raise UserError("A sparse layer needs at least one non-zero, and was given none.")
    if not tf.as_dtype(dtype).is_floating:
        raise UserError(f"dtype is {tf.as_dtype(dtype).name}; it must be a floating-point type.")
    if pooling_type not in POOLING_TYPES:
        raise UserError(
            f"pooling_type is {pooling_type!r}; it must be one of {', '.join(POOLING_TYPES)}."
        )
    return MatmulSpec(
        int(max_non_zeros),
        batch_size,
        input_size,
        int(hidden_size),
        tf.as_dtype(dtype),
        int(block_size),
        pooling_type,
    )


def triplets_from_dense(matrix: Any, block_size: int = 1) -> Triplets:
    """Lists the entries, or the blocks, that are not zero, in row-major order."""
    matrix = np.asarray(matrix)
    if matrix.ndim != 2:
        raise UserError(f"The matrix has the shape {list(matrix.shape)}; it must have two axes.")
    blocks = as_blocks(matrix, block_size)
    rows, columns = np.nonzero(blocks.any(axis=(2, 3)))
    return Triplets(rows, columns, (blocks if block_size > 1 else matrix)[rows, columns])


def dense_from_triplets(spec: MatmulSpec, rows: Any, cols: Any, values: Any) -> np.ndarray:
    """The whole matrix, with zeros where the triplets have no entry."""
    rows, cols, values = checked(Triplets(rows, cols, values), spec)
    matrix = np.zeros((spec.input_size, spec.output_size), values.dtype)
    size = spec.block_size
    as_blocks(matrix, size)[rows, cols] = values.reshape(-1, size, size)
    return matrix


def as_blocks(matrix: np.ndarray, block_size: int) -> np.ndarray:
    """A view `[block row, block column, block, block]`."""
    rows, columns = _grid(matrix.shape[0], matrix.shape[1], block_size)
    return matrix.reshape(rows, block_size, columns, block_size).swapaxes(1, 2)


def block_size_of(values: Any) -> int:
    return np.shape(values)[-1] if np.ndim(values) == 3 else 1


def positions_of(triplets: Sequence[Any], grid: Sequence[int]) -> np.ndarray:
    """Each entry's number in row-major order."""
    return np.asarray(triplets[0], np.int64) * grid[1] + np.asarray(triplets[1], np.int64)


def checked(triplets: Sequence[Any], spec: MatmulSpec) -> Triplets:
    """The triplets as arrays, provided that they are distinct entries of the matrix."""
    rows, columns, values = map(np.asarray, triplets)
    count, size = rows.size, spec.block_size
    shape = (count, *spec.values_shape[1:])
    if not rows.shape == columns.shape == (count,) or values.shape not in (
        shape,
        (count, size, size),
    ):
        raise UserError(
            f"The triplets have rows {list(rows.shape)}, columns {list(columns.shape)} and values "
            f"{list(values.shape)}. With a block size of {size} they must be [{count}], [{count}] "
            f"and {list(shape)}."
        )
    for axis, indices, limit in zip(("row", "column"), (rows, columns), spec.grid):
        if (wrong := indices[(indices < 0) | (indices >= limit) | (indices % 1 != 0)]).size:
            raise UserError(
                f"The triplets have the {axis} index {wrong[0]}. In a {spec.input_size}x"
                f"{spec.output_size} matrix with a block size of {size}, they are the whole "
                f"numbers from 0 to {limit - 1}."
            )
    ordered = np.sort(positions_of((rows, columns), spec.grid))
    if (repeated := ordered[1:][ordered[1:] == ordered[:-1]]).size:
        twice = divmod(int(repeated[0]), spec.grid[1])
        raise UserError(f"The triplets list the position {twice} twice. Each may appear once.")
    return Triplets(rows.astype(np.int64), columns.astype(np.int64), values.reshape(shape))


def _grid(input_size: int, output_size: int, block_size: int) -> tuple[int, int]:
    sizes = {"input size": input_size, "hidden size": output_size}
    for what, size in {"block size": block_size, **sizes}.items():
        if not isinstance(size, numbers.Integral) or size < 1:
            raise UserError(f"The {what} is {size!r}; it must be a whole number, at least 1.")
    for what, size in sizes.items():
        if size % block_size:
            raise UserError(
                f"The {what} ({size}) must be divisible by the block size ({block_size}). "
                f"{size + -size % block_size} would work."
            )
    return input_size // block_size, output_size // block_size
