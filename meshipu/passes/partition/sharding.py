"""Tracks how each value lies on the mesh, and moves it from one layout to another."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from typing import Any

from meshipu.ir import ops
from meshipu.ir.builder import Builder
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Layout
from meshipu.ir.types import Dim, Dims, DType, Value

# For each whole dimension, the same dimension as it is to be split.
Placement = Mapping[Dim, Dim]

# A transfer has a fixed cost, so shards below this size are copied together to travel as one.
_SMALL_BYTES = 2**20
# A sum of fewer entries than this gains nothing by travelling in 16 bits.
NARROW_ENTRIES = 2**10
# A collective may round after each addition, so the error grows with the number of devices.
NARROW_DEVICES = 64


def settle(layout: Layout, names: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """The axes of each of some dimensions that meet. An axis goes to the first rule that has it."""
    present, taken, found = set(names), set[str](), {}
    for name, axes in layout.splits.items():
        if name in present:
            found[name] = tuple(axis for axis in axes if axis not in taken)
            taken.update(axes)
    return found


def place(layout: Layout, dims: Iterable[Dim], whole: Container[Dim] = ()) -> dict[Dim, Dim]:
    """Splits `dims` as `settle` says. Of two that have one name, the later one stays whole."""
    placement = {dim: dim for dim in dims}
    splits = settle(layout, (dim.name for dim in placement if dim not in whole))
    for dim in placement if splits else ():
        if dim not in whole and (axes := splits.pop(dim.name, ())):
            placement[dim] = Dim(dim.name, dim.size, axes, layout.mesh.count(axes))
    return placement


def swap(dims: Dims, *changes: Dim) -> Dims:
    """Replaces dimensions by the same ones, split differently."""
    new = {dim.whole: dim for dim in changes}
    return tuple(new.get(dim.whole, dim) for dim in dims)


def _can_follow_a_gather(instruction: Instruction) -> bool:
    """Whether it only widens a value, or only renames its dimensions."""
    if instruction.op not in (ops.Map(Fn.CAST), ops.Reshape()):
        return False
    x, result = instruction.values
    alike = [dim[1:] for dim in x.dims] == [dim[1:] for dim in result.dims]
    return alike and (instruction.op == ops.Reshape() or x.dtype.bytes < result.dtype.bytes)


class Sharding(Builder):
    """A builder of local programs: the instructions that every device runs on its slices.

    Attributes:
        given: The user's rules.
        layout: The rules for the instruction at hand, which are finer if it works on sharded state.
        shard_axes: Those over which state is sharded.
    """

    def __init__(self, layout: Layout, shard_axes: Collection[str]) -> None:
        super().__init__()
        self.shard_axes = shard_axes
        self.given = self.layout = layout
        self._coordinates: dict[tuple[str, ...], Value] = {}

    def coordinate(self, axes: tuple[str, ...]) -> Value:
        """This device's position along some mesh axes."""
        if axes not in self._coordinates:
            self._coordinates[axes] = self.source(ops.Coordinate(axes), (), DType.INT32)
        return self._coordinates[axes]

    def offset(self, dim: Dim) -> Value:
        """Where this device's part of a split dimension starts."""
        return self.map(Fn.MUL, self.coordinate(dim.axes), dim.local)

    def index(self, dim: Dim) -> Value:
        """The positions, in the whole dimension, of this device's entries."""
        positions = self.emit(ops.Iota(), [], (dim,), DType.INT32)
        return self.map(Fn.ADD, positions, self.offset(dim)) if dim.axes else positions

    def mask(self, x: Value, dims: Iterable[Dim], fill: Any) -> Value:
        """Overwrites the padding along `dims`. It selects, since padding may hold NaN."""
        for dim in dims:
            if dim.padded and dim in x.dims:
                real = self.map(Fn.LESS, self.index(dim), dim.size)
                inputs = [real, x, self.literal(fill, x.dtype)]
                x = self.emit(ops.Map(Fn.SELECT), inputs, x.dims, x.dtype, x.partial)
        return x

    def axes(self, dims: Iterable[Dim], others: Iterable[str] = ()) -> tuple[str, ...]:
        """The mesh axes that split `dims`, and any `others`, in the mesh's order."""
        used = {*others, *(axis for dim in dims for axis in dim.axes)}
        return tuple(axis for axis in self.layout.mesh.sizes if axis in used)

    def all_reduce(self, x: Value, axes: tuple[str, ...], how: ops.Reduction) -> Value:
        return self.emit(ops.AllReduce(axes, how), [x], x.dims) if axes else x

    def all_gather(self, x: Value, dim: Dim, kept: int = 0) -> Value:
        """Joins the parts of a dimension over all its axes but the first `kept`."""
        if (maker := self.producer(x)) and _can_follow_a_gather(maker):
            # So the narrower type travels, and a tensor that has two names travels once.
            (source,), position = maker.inputs, x.dims.index(dim)
            whole = self.all_gather(source, source.dims[position], kept)
            return self.emit(maker.op, [whole], swap(x.dims, self._coarser(dim, kept)), x.dtype)
        is_small = self._is_shard(dim) and x.bytes * dim.parts < _SMALL_BYTES
        op = ops.AllGather(dim.axes[kept:], joins_bucket=is_small)
        return self.emit(op, [x], swap(x.dims, self._coarser(dim, kept)))

    def split(self, x: Value, dim: Dim, kept: int = 0) -> Value:
        """Keeps this device's part of a dimension that has only the first `kept` of its axes."""
        return self.emit(ops.Split(), [x, self.coordinate(dim.axes[kept:])], swap(x.dims, dim))

    def cast(self, x: Value, dtype: DType) -> Value:
        """A partial sum stays one."""
        return x if x.dtype == dtype else self.emit(ops.Map(Fn.CAST), [x], x.dims, dtype, x.partial)

    def narrowed(self, x: Value, dtype: DType) -> Value:
        """A partial sum that will be rounded to `dtype`, in the type in which it should travel.

        The terms of a float16 sum may overflow where the sum does not, so those stay wide.
        """
        pays = x.size >= NARROW_ENTRIES and 1 < self.layout.mesh.count(x.partial) <= NARROW_DEVICES
        return self.cast(x, dtype) if pays and dtype == DType.BFLOAT16 else x

    def scatter(self, x: Value, placement: Placement) -> Value:
        """Finishes the sums of which a device keeps one part, so that it receives only that."""
        while x.partial and (scattered := self._scatter_once(x, placement)):
            x = scattered
        return x

    def move(self, x: Value, placement: Placement, dtype: DType) -> Value:
        """Finishes the sums of `x`, rounds it, and splits it as `placement` says, in its order."""
        if x.partial:
            x = self.scatter(self.narrowed(x, dtype), placement)
            x = self.all_reduce(x, x.partial, ops.Reduction.SUM)
        x = self.cast(x, dtype)
        while any(dim != placement[dim.whole] for dim in x.dims):
            x = self._approach(x, placement)
        return x

    def _scatter_once(self, x: Value, placement: Placement) -> Value | None:
        for old, new in self._refinements(x, placement):
            axes = new.axes[len(old.axes) :]
            if set(axes) <= set(x.partial):
                is_small = self._is_shard(new) and x.bytes < _SMALL_BYTES
                op = ops.ReduceScatter(axes, joins_bucket=is_small)
                rest = tuple(axis for axis in x.partial if axis not in axes)
                return self.emit(op, [x], swap(x.dims, new), partial=rest)
        return None

    def _approach(self, x: Value, placement: Placement) -> Value:
        """Splitting first leaves the least to send; an all-to-all sends less than a gather."""
        steps, held = list(self._refinements(x, placement)), set(self.axes(x.dims))
        for old, new in steps:
            if held.isdisjoint(new.axes[len(old.axes) :]):
                return self.split(x, new, len(old.axes))
        for old, new in steps:
            axes = new.axes[len(old.axes) :]
            for holder in (dim for dim in x.dims if dim.axes[-len(axes) :] == axes):
                rest = self._coarser(holder, len(holder.axes) - len(axes))
                if holder.divides(rest):
                    return self.emit(ops.AllToAll(axes), [x], swap(x.dims, rest, new))
        dim = next(dim for dim in x.dims if not placement[dim.whole].divides(dim))
        return self.all_gather(x, dim, self._common(dim, placement[dim.whole]))

    def _refinements(self, x: Value, placement: Placement) -> Iterator[tuple[Dim, Dim]]:
        """Each dimension of `x` with each finer split on its way to `placement`, finest first."""
        for dim in x.dims:
            target = placement[dim.whole]
            for count in range(len(target.axes), len(dim.axes), -1):
                finer = self._coarser(target, count)
                if finer.divides(dim) and target.divides(finer):
                    yield dim, finer

    def _common(self, dim: Dim, target: Dim) -> int:
        """How many of its axes `dim` can keep on its way to `target`."""
        options = (self._coarser(dim, count) for count in range(len(dim.axes)))
        return max(len(x.axes) for x in options if dim.divides(x) and target.divides(x))

    def _coarser(self, dim: Dim, kept: int) -> Dim:
        return dim._replace(axes=dim.axes[:kept], parts=self.layout.mesh.count(dim.axes[:kept]))

    def _is_shard(self, dim: Dim) -> bool:
        """Whether it is split only because state is sharded."""
        return not self.given.axes_of(dim.name) and set(dim.axes) <= set(self.shard_axes)
