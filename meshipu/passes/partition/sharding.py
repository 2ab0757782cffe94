"""Tracks how each value lies on the mesh, and moves it from one layout to another."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

from meshipu.ir import ops
from meshipu.ir.builder import Builder
from meshipu.ir.elementwise import Fn
from meshipu.ir.layout import Layout
from meshipu.ir.types import Dim, Dims, DType, Value

# For each whole dimension, the same dimension as it is to be split.
Placement = Mapping[Dim, Dim]

# A transfer has a fixed cost, so shards below this size are copied together to travel as one.
_SMALL_BYTES = 2**20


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
    """A builder of local programs: the instructions that every device runs on its slices.

    Attributes:
        given: The user's rules.
        layout: The rules for the instruction at hand, which are finer if it works on sharded state.
        shard_axes: Those over which state is sharded.
    """

    def __init__(self, layout: Layout, shard_axes: Container[str]) -> None:
        super().__init__()
        self.shard_axes = shard_axes
        self.given = self.layout = layout
        self._coordinates: dict[str, Value] = {}

    def coordinate(self, axis: str) -> Value:
        """This device's position along a mesh axis."""
        if axis not in self._coordinates:
            self._coordinates[axis] = self.source(ops.Coordinate(axis), (), DType.INT32)
        return self._coordinates[axis]

    def offset(self, dim: Dim) -> Value:
        """Where this device's part of a split dimension starts."""
        assert dim.axis is not None
        return self.map(Fn.MUL, self.coordinate(dim.axis), dim.local)

    def index(self, dim: Dim) -> Value:
        """The positions, in the whole dimension, of this device's entries."""
        positions = self.emit(ops.Iota(), [], (dim,), DType.INT32)
        return self.map(Fn.ADD, positions, self.offset(dim)) if dim.axis else positions

    def mask(self, x: Value, dims: Iterable[Dim], fill: Any) -> Value:
        """Overwrites the padding along `dims`. It selects, since padding may hold NaN."""
        for dim in dims:
            if dim.padded and dim in x.dims:
                real = self.map(Fn.LESS, self.index(dim), dim.size)
                inputs = [real, x, self.literal(fill, x.dtype)]
                x = self.emit(ops.Map(Fn.SELECT), inputs, x.dims, x.dtype)
        return x

    def axes(self, dims: Iterable[Dim]) -> tuple[str, ...]:
        """The mesh axes that split `dims`, in the mesh's order."""
        used = {dim.axis for dim in dims}
        return tuple(axis for axis in self.layout.mesh.sizes if axis in used)

    def all_reduce(self, x: Value, axes: tuple[str, ...], how: ops.Reduction) -> Value:
        return self.emit(ops.AllReduce(axes, how), [x], x.dims) if axes else x

    def all_gather(self, x: Value, dim: Dim) -> Value:
        assert dim.axis is not None
        is_small = self._is_shard(dim) and x.bytes * dim.parts < _SMALL_BYTES
        op = ops.AllGather((dim.axis,), joins_bucket=is_small)
        return self.emit(op, [x], swap(x.dims, dim.whole))

    def split(self, x: Value, dim: Dim) -> Value:
        """Keeps this device's part of a dimension that it holds whole."""
        assert dim.axis is not None
        return self.emit(ops.Split(), [x, self.coordinate(dim.axis)], swap(x.dims, dim))

    def move(self, x: Value, placement: Placement) -> Value:
        """Finishes the sums of `x` and splits it as `placement` says, keeping its order."""
        for dim in placement.values() if x.partial else ():
            # A device that is to keep one shard of a sum receives only that.
            if dim.axis and dim.axis in x.partial and dim.whole in x.dims and self._is_shard(dim):
                rest = tuple(axis for axis in x.partial if axis != dim.axis)
                op = ops.ReduceScatter((dim.axis,), joins_bucket=x.bytes < _SMALL_BYTES)
                x = self.emit(op, [x], swap(x.dims, dim), partial=rest)
        x = self.all_reduce(x, x.partial, ops.Reduction.SUM)
        while wrong := [dim for dim in x.dims if dim != placement[dim.whole]]:
            holders = {dim.axis: dim for dim in x.dims}
            targets = [placement[dim] for dim in wrong if dim.axis is None]
            # Splitting first leaves the least to send; an all-to-all sends less than a gather.
            if free := [dim for dim in targets if dim.axis not in holders]:
                x = self.split(x, free[0])
            elif targets:
                dims = swap(x.dims, holders[targets[0].axis].whole, targets[0])
                x = self.emit(ops.AllToAll(self.axes(targets[:1])), [x], dims)
            else:
                x = self.all_gather(x, wrong[0])
        return x

    def _is_shard(self, dim: Dim) -> bool:
        """Whether it is split only because state is sharded."""
        return dim.axis != self.given.axis_of(dim.name) and dim.axis in self.shard_axes
