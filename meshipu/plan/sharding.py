"""Tracks how each value lies on the mesh, and moves it from one layout to another."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from meshipu.plan.builder import Builder
from meshipu.plan.layout import Layout
from meshipu.plan.program import Dim, Dims, Value

# For each whole dimension, the same dimension as it is to be split.
Placement = Mapping[Dim, Dim]


def place(layout: Layout, dims: Iterable[Dim], whole: Container[Dim] = ()) -> dict[Dim, Dim]:
    """Splits `dims` by the rules. Where two would share an axis, the later one stays whole."""
    placement: dict[Dim, Dim] = {}
    taken = set()
    for dim in dict.fromkeys(dims):
        axis = layout.axis_of(dim.name)
        if axis is None or axis in taken or dim in whole:
            placement[dim] = dim
        else:
            placement[dim] = Dim(dim.name, dim.size, axis, layout.mesh.sizes[axis])
            taken.add(axis)
    return placement


def swap(dims: Dims, *changes: Dim) -> Dims:
    """Replaces dimensions by the same ones, split differently."""
    new = {dim.whole: dim for dim in changes}
    return tuple(new.get(dim.whole, dim) for dim in dims)


class Sharding(Builder):
    """A builder of local programs: the instructions that every device runs on its slices."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self._coordinates: dict[str, Value] = {}

    def coordinate(self, axis: str) -> Value:
        """This device's position along a mesh axis."""
        if axis not in self._coordinates:
            self._coordinates[axis] = self.source("coordinate", (), "int32", axis=axis)
        return self._coordinates[axis]

    def offset(self, dim: Dim) -> Value:
        """Where this device's part of a split dimension starts."""
        assert dim.axis is not None
        return self.map("Mul", self.coordinate(dim.axis), dim.local)

    def index(self, dim: Dim) -> Value:
        """The positions, in the whole dimension, of this device's entries."""
        positions = self.emit("iota", [], (dim,), "int32")
        return self.map("AddV2", positions, self.offset(dim)) if dim.axis else positions

    def mask(self, x: Value, dims: Iterable[Dim], fill: Any) -> Value:
        """Overwrites the padding along `dims`. It selects, since padding may hold NaN."""
        for dim in dims:
            if dim.padded and dim in x.dims:
                real = self.map("Less", self.index(dim), dim.size)
                inputs = [real, x, self.literal(fill, x.dtype)]
                x = self.emit("map", inputs, x.dims, x.dtype, op="SelectV2")
        return x

    def axes(self, dims: Iterable[Dim]) -> tuple[str, ...]:
        """The mesh axes that split `dims`, in the mesh's order."""
        used = {dim.axis for dim in dims}
        return tuple(axis for axis in self.layout.mesh.sizes if axis in used)

    def all_reduce(self, x: Value, axes: tuple[str, ...], how: str) -> Value:
        return self.emit("all_reduce", [x], x.dims, axes=axes, how=how) if axes else x

    def all_gather(self, x: Value, dim: Dim) -> Value:
        return self.emit("all_gather", [x], swap(x.dims, dim.whole), axes=(dim.axis,))

    def split(self, x: Value, dim: Dim) -> Value:
        """Keeps this device's part of a dimension that it holds whole."""
        assert dim.axis is not None
        return self.emit("split", [x, self.coordinate(dim.axis)], swap(x.dims, dim))

    def move(self, x: Value, placement: Placement) -> Value:
        """Finishes the sums of `x` and splits it as `placement` says, keeping its order."""
        x = self.all_reduce(x, x.partial, "sum")
        while wrong := [dim for dim in x.dims if dim != placement[dim.whole]]:
            holders = {dim.axis: dim for dim in x.dims}
            targets = [placement[dim] for dim in wrong if dim.axis is None]
            # Splitting first leaves the least to send; an all-to-all sends less than a gather.
            if free := [dim for dim in targets if dim.axis not in holders]:
                x = self.split(x, free[0])
            elif targets:
                dims = swap(x.dims, holders[targets[0].axis].whole, targets[0])
                x = self.emit("all_to_all", [x], dims, axes=(targets[0].axis,))
            else:
                x = self.all_gather(x, wrong[0])
        return x
