"""The NumPy arrays that stand for values."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the names of bfloat16 and the 8-bit floats.
import numpy as np

from meshipu.ir.instruction import InvalidProgram
from meshipu.ir.ops import Reduction
from meshipu.ir.types import Dims, DType, Value

# An array, or one of NumPy's scalars.
Array = Any
# One for each device of the mesh.
Slices = Sequence[Array]

COMBINE: dict[Reduction, np.ufunc] = {
    Reduction.SUM: np.add,
    Reduction.MAX: np.maximum,
    Reduction.MIN: np.minimum,
}

_NUMPY_TYPES = {x: np.dtype(x.value if x in np.sctypeDict else object) for x in DType}
_NUMPY_TYPES[DType.TOKEN] = np.dtype(bool)


def cast(x: Array, dtype: DType) -> Array:
    return np.asarray(x).astype(_NUMPY_TYPES[dtype], copy=False)


def typed(x: Array, value: Value) -> Array:
    """`x` as one device's slice of `value`."""
    x = cast(x, value.dtype)
    if value.static and x.shape != value.shape:
        raise InvalidProgram(f"A value of shape {value.shape} is given an array of {x.shape}.")
    return x


def zeros(value: Value) -> Array:
    return np.zeros(value.shape, _NUMPY_TYPES[value.dtype])


def aligned(x: Array, dims: Dims, target: Dims) -> Array:
    """Transposes `x`, which has `dims`, and adds axes of size 1 to broadcast it to `target`."""
    if not dims or dims == target:
        return x
    x = x.transpose([dims.index(dim) for dim in target if dim in dims])
    return x.reshape([dim.local if dim in dims else 1 for dim in target])


def run_of(x: Array, position: int, start: int, length: int) -> Array:
    """A view of the `length` entries from `start` along one axis, or of those that exist."""
    return x[(slice(None),) * position + (slice(start, start + length),)]


def part_of(x: Array, position: int, length: int, number: int) -> Array:
    """One of the equal parts of an axis.

    Padding may hold anything, so here it holds what does most harm to a program that reads it.
    """
    real = run_of(x, position, number * length, length)
    harmful = np.iinfo(x.dtype).max if x.dtype.kind in "iu" else np.nan
    part = np.full((*x.shape[:position], length, *x.shape[position + 1 :]), harmful, x.dtype)
    run_of(part, position, 0, real.shape[position])[...] = real
    return part
