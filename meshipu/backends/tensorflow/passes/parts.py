"""What lanes, tiles and fusion share."""

from typing import Generic, TypeVar

from meshipu.ir import ops
from meshipu.ir.types import Dim, Value

T = TypeVar("T")

ELEMENTWISE = ops.Arrange, ops.Map


def part_of(x: Value, position: int | None, size: int) -> Value:
    """A new value like `x`, with only `size` entries at `position`."""
    dims = (Dim(dim.name, size) if i == position else dim for i, dim in enumerate(x.dims))
    return Value(tuple(dims), x.dtype, x.partial)


class UnionFind(Generic[T]):
    """Sets of things that grow by joining. Each is known by its leader."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def join(self, new: T, *others: T) -> None:
        """Has `new`, which is in no set yet, lead the sets of the `others`."""
        self._parents[new] = new
        for other in others:
            self._parents[self.leader(other)] = new

    def leader(self, x: T) -> T:
        while (parent := self._parents[x]) is not x:
            self._parents[x] = self._parents[parent]
            x = parent
        return x
