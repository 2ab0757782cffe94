"""Which real devices a mesh lies on, and what else a host is told. It needs no JAX."""

import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import STAGE_AXIS, Mesh, Part
from meshipu.ir.types import Symbol, Value

# What a run is given an array for: an `Input`, by its symbol, or a key.
Source = Symbol | ops.Key
Feeds = Mapping[Source, np.ndarray]


def fit(mesh: Mesh, count: int) -> Mesh:
    """The largest mesh of at most `count` devices whose axes divide those of `mesh`.

    Of equals it keeps the most stages, and then the earlier axes.
    """
    if mesh.size <= count:
        return mesh
    names = sorted(mesh.sizes, key=lambda axis: axis != STAGE_AXIS)
    divisors = ([n for n in range(1, count + 1) if mesh.sizes[x] % n == 0] for x in names)
    fitting = (x for x in itertools.product(*divisors) if math.prod(x) <= count)
    best = dict(zip(names, max(fitting, key=lambda x: (math.prod(x), x))))
    return Mesh(tuple((axis, best[axis]) for axis in mesh.sizes))


def folding(mesh: Mesh, real: Mesh) -> list[int]:
    """For each device of `mesh`, the device of `real` that does its work."""
    numbers = {tuple(at.values()): number for number, at in enumerate(real.coordinates)}
    return [
        numbers[tuple(at[axis] * real.sizes[axis] // size for axis, size in mesh.axes)]
        for at in mesh.coordinates
    ]


@dataclass(frozen=True)
class Site:
    """One copy of a mesh on real devices.

    A value is one array: the *rows* of the real devices, joined along their first axis. A row has
    an axis for each of the `folds`, and then a slice's. So a partial sum and a padded slice need no
    form of their own.

    Attributes:
        real: The mesh's axes, each with the number of real devices along it.
        devices: The number of each device of `real`, among those of all hosts.
        platform: Their kind: "cpu", "gpu" or "tpu".
    """

    mesh: Mesh
    real: Mesh
    devices: tuple[int, ...]
    platform: str

    @classmethod
    def of(cls, mesh: Mesh, devices: Sequence[int], platform: str) -> Self:
        """Given the real device of each device of the mesh, as `folding` would share them out."""
        real = Mesh(tuple((x, _distinct(devices, mesh.groups([x])[0])) for x in mesh.sizes))
        own = dict(zip(folding(mesh, real), devices))
        return cls(mesh, real, tuple(own[number] for number in range(real.size)), platform)

    @functools.cached_property
    def folds(self) -> dict[str, int]:
        """For each axis that is folded, how many of its devices share a real one."""
        shares = {axis: size // self.real.sizes[axis] for axis, size in self.mesh.axes}
        return {axis: share for axis, share in shares.items() if share > 1}

    @functools.cached_property
    def members(self) -> list[list[int]]:
        """The devices of the mesh whose work each real device does, in the order of its row."""
        rows: list[list[int]] = [[] for _ in self.devices]
        for number, row in enumerate(folding(self.mesh, self.real)):
            rows[row].append(number)
        return rows

    def shape(self, value: Value, rows: int | None = None) -> tuple[int, ...]:
        """That of its array, or of some rows of it."""
        first, *others = (*self.folds.values(), *value.shape) or (1,)
        return first * (rows or len(self.devices)), *others


class Declaration(NamedTuple):
    """A variable, as a host is told of it."""

    name: str
    site: Site
    value: Value


def source_of(instruction: Instruction) -> Source | None:
    op = instruction.op
    return op.tensor if isinstance(op, ops.Input) else op if isinstance(op, ops.Key) else None


def signature(call: Instruction) -> Hashable:
    """A user's function is compiled once for each of these."""
    return tuple((x.shape, x.dtype) for x in call.values)


def of_stages(mesh: Mesh, devices: Sequence[int], platform: str) -> list[Site]:
    """The site of each stage, given the real device of each device of the mesh."""
    stages = mesh.groups(mesh.of_one_stage.sizes)
    return [Site.of(mesh.of_one_stage, [devices[i] for i in own], platform) for own in stages]


def box(value: Value, part: Part) -> tuple[slice, ...]:
    """Where a part lies in the whole array. Its padding lies beyond the end."""
    return tuple(slice(i * dim.local, (i + 1) * dim.local) for i, dim in zip(part, value.dims))


def corner(shape: Sequence[int]) -> tuple[slice, ...]:
    """Where the real entries lie in a padded slice."""
    return tuple(map(slice, shape))


def join(value: Value, parts: Mapping[Part, np.ndarray], whole: Any = None) -> np.ndarray:
    """Fills `whole`, or else a new array, from the padded parts of a value."""
    if whole is None:
        whole = np.empty([dim.size for dim in value.dims], value.dtype.value)
    for part, entries in parts.items():
        own = whole[*box(value, part), ...]
        own[...] = entries[corner(own.shape)]
    return whole


def _distinct(things: Sequence[Hashable], positions: Sequence[int]) -> int:
    return len({things[position] for position in positions})
