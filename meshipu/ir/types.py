"""Values, with their element types and named dimensions."""

import enum
import functools
import itertools
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshipu.errors import UserError


class DType(enum.StrEnum):
    """The type of a value's entries. Each has the name that NumPy and TensorFlow give it."""

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"
    STRING = "string"
    # The completion of a side effect. It has no entries.
    TOKEN = "token"
    # Only TensorFlow's own ops, in an IPU program, can make sense of the rest.
    RESOURCE = "resource"
    VARIANT = "variant"
    QINT8 = "qint8"
    QINT16 = "qint16"
    QINT32 = "qint32"
    QUINT8 = "quint8"
    QUINT16 = "quint16"
    FLOAT8_E4M3FN = "float8_e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2"

    @classmethod
    def named(cls, name: str) -> "DType":
        try:
            return cls(name)
        except ValueError:
            raise UserError(f"Tensors of type {name} are not supported. Cast it first.") from None

    @functools.cached_property
    def bytes(self) -> int:
        """Of one entry. Text and handles count as a pointer."""
        digits = "".join(filter(str.isdigit, self.partition("_")[0]))
        return {DType.BOOL: 1, DType.TOKEN: 0}.get(self, int(digits or "64") // 8)

    @functools.cached_property
    def is_float(self) -> bool:
        return "float" in self

    @functools.cached_property
    def is_integer(self) -> bool:
        return "int" in self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if not self.is_integer:
            return -math.inf, math.inf
        count = 256**self.bytes
        lowest = 0 if "uint" in self else -count // 2
        return lowest, lowest + count - 1

    @property
    def accumulator(self) -> "DType":
        """The type in which sums of this one are kept, also while they cross devices."""
        return DType.FLOAT32 if self in (DType.BFLOAT16, DType.FLOAT16) else self


class Dim(NamedTuple):
    """A dimension of `size` entries, split into `parts` over some mesh axes.

    The first of the `axes` is the major one: over `(a, b)`, a device holds part `a * len(b) + b`.
    """

    name: str
    size: int
    axes: tuple[str, ...] = ()
    parts: int = 1

    @property
    def local(self) -> int:
        """Entries on each device. An uneven split is padded at the end, with arbitrary values."""
        return -(-self.size // self.parts)

    @property
    def padded(self) -> bool:
        return self.size % self.parts != 0

    @property
    def whole(self) -> "Dim":
        return Dim(self.name, self.size)

    def divides(self, coarse: "Dim") -> bool:
        """Whether each of its parts lies within the part of `coarse` that the same device holds.

        Uneven parts seldom do: 6 entries are 3 + 3 over `(a,)`, and 2 + 2 + 2 + 0 over `(a, b)`.
        """
        if self.whole != coarse.whole or self.axes[: len(coarse.axes)] != coarse.axes:
            return False
        return not coarse.axes or self.local * self.parts == coarse.local * coarse.parts

    def span(self, coordinate: int) -> tuple[int, int]:
        """The start and length of the real entries of one part."""
        start = min(coordinate * self.local, self.size)
        return start, min(self.local, self.size - start)


Dims = tuple[Dim, ...]

# The dimension that counts examples.
BATCH = "batch"


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A tensor. Two values are the same only if they are one object.

    Attributes:
        dims: Its dimensions, in the order in which they lie in memory. It may lack those along
            which the tensor is constant, so broadcasts are free.
        partial: Mesh axes over which the devices' tensors have yet to be summed.
        literal: The number or array, for a constant. No instruction produces such a value.
        static: Whether `dims` tell the whole shape. TensorFlow's own ops may leave it open.
    """

    dims: Dims
    dtype: DType
    partial: tuple[str, ...] = ()
    literal: Any = None
    static: bool = True

    def twin(self) -> "Value":
        """Another value of the same type."""
        return Value(self.dims, self.dtype, self.partial, None, self.static)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape on one device."""
        return tuple(dim.local for dim in self.dims)

    @property
    def size(self) -> int:
        return entries(self.dims)

    @property
    def bytes(self) -> int:
        return entries(self.dims) * self.dtype.bytes

    @property
    def described(self) -> str:
        """Its type and its whole shape, as a message gives them."""
        return f"{self.dtype}[{', '.join(f'{dim.name}={dim.size}' for dim in self.dims)}]"


def new_token() -> Value:
    return Value((), DType.TOKEN)


class Symbol(NamedTuple):
    """Stands for something outside the program: an input, a variable or a user's function.

    The front end keeps the table of what each one is.
    """

    name: str
    number: int = 0


@functools.lru_cache(maxsize=4096)
def entries(dims: Dims) -> int:
    """The number of entries on one device. A program has few shapes, and asks for them often."""
    return math.prod(dim.local for dim in dims)


def split_position(dims: Dims, axes: tuple[str, ...]) -> int:
    """The position of the dimension whose last axes are `axes`."""
    return [dim.axes[-len(axes) :] for dim in dims].index(axes)


def volume(dims: Iterable[Dim]) -> int:
    """The number of entries over all devices."""
    return math.prod(dim.size for dim in dims)


def union(*groups: Iterable[Dim]) -> Dims:
    """Every dimension once, in order of first appearance."""
    return tuple(dict.fromkeys(itertools.chain(*groups)))


def without(dims: Iterable[Dim], dropped: Container[Dim]) -> Dims:
    return tuple(dim for dim in dims if dim not in dropped)


def among(dims: Iterable[Dim], kept: Container[Dim]) -> Dims:
    return tuple(dim for dim in dims if dim in kept)
