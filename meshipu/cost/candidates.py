"""Lists the layouts of a model on some devices.

An axis has a *role*: the dimensions that it splits. A layout is a role for each axis of a mesh. So
a dimension that is in two roles lies over two axes, and those of one role that meet take turns.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from meshipu.ir.layout import STAGE_AXIS, Layout, Mesh
from meshipu.ir.types import BATCH

# Besides the stages. Published large models use two or three.
MOST_AXES = 3
# With more dimensions than this, the subsets that could share an axis would be too many.
MOST_DIMENSIONS = 10
# About this many layouts are listed for each number of axes. A large model has millions.
_LAYOUTS = 2000
# A dimension earns its place in a role by saving this share of a step.
_GAIN = 0.002

Role = tuple[str, ...]
REPLICAS: Role = (BATCH,)


class Spread(NamedTuple):
    """A layout, and the axes to shard state over. If it names none, they are all the batch's."""

    layout: Layout
    shard_axes: tuple[str, ...] = ()


def roles(names: Sequence[str], clashes: Container[tuple[str, str]]) -> list[Role]:
    """Every set of `names` without a pair that `clashes`."""
    found: list[Role] = [()]
    for name in (name for name in names if (name, name) not in clashes):
        found += [(*x, name) for x in found if all((other, name) not in clashes for other in x)]
    return found[1:]


def best_first(
    listed: Sequence[Role], tensor_roles: Sequence[Role], seconds: Callable[[Role], float]
) -> list[Role]:
    """Orders roles so that the first few differ, instead of being small changes to the best.

    Data, tensor and sequence parallelism lead, the last being tensor parallelism with a dimension
    more. Then come the roles that no dimension more or less improves, and last those that can spare
    one.
    """
    times = {frozenset(role): seconds(role) for role in listed}
    names = frozenset().union(*times)
    tensor = min(map(frozenset, tensor_roles), key=times.__getitem__, default=names)
    longer = (x for x in times if x > tensor and len(x - tensor) == 1 and BATCH not in x)
    usual = [frozenset(REPLICAS), tensor, min(longer, key=times.__getitem__, default=tensor)]

    def merit(role: Role) -> tuple[bool, bool, bool, float]:
        own = frozenset(role)
        can_spare = any(times.get(own - {x}, math.inf) < times[own] * (1 + _GAIN) for x in own)
        can_grow = any(times.get(own | {x}, math.inf) * (1 + _GAIN) < times[own] for x in names)
        return own not in usual, can_spare, can_grow, times[own]

    return sorted(listed, key=merit)


class Space:
    """The layouts that give work to every device.

    Args:
        lengths: Into at most how many parts each dimension may be split.
        devices: Their number, or the mesh to use.
        most_stages: How many sections the model can be cut into.
    """

    def __init__(self, lengths: Mapping[str, int], devices: int | Mesh, most_stages: int) -> None:
        self.lengths, self.devices, self._most_stages = lengths, devices, most_stages

    def layout(
        self, chosen: Sequence[Role], sizes: Sequence[int], stages: int = 1
    ) -> Layout | None:
        """Gives the roles to axes of these sizes, unless a dimension is too short for that."""
        if isinstance(self.devices, Mesh):
            mesh, axes = self.devices, [axis for axis, _ in self.given_axes]
        else:
            axes = _axis_names(chosen)
            mesh = Mesh((*[(STAGE_AXIS, stages)] * (stages > 1), *zip(axes, sizes)))
        splits: dict[str, list[str]] = {name: [] for role in chosen for name in role}
        # Only a dimension's last axes can move to another dimension by themselves.
        for role, axis in sorted(zip(chosen, axes), key=lambda pair: len(pair[0])):
            for name in role:
                splits[name].append(axis)
        if any(mesh.count(own) > self.lengths.get(name, 1) for name, own in splits.items()):
            return None
        return Layout(mesh).with_splits(splits)

    @property
    def given_axes(self) -> list[tuple[str, int]]:
        """Those of a given mesh that can split something."""
        given = self.devices.of_one_stage.axes if isinstance(self.devices, Mesh) else ()
        return [(axis, size) for axis, size in given if size > 1]

    def spreads(self, listed: Sequence[Role]) -> tuple[list[Spread], bool]:
        """Those made of the first roles, as many as `_LAYOUTS` allows; and whether of all."""
        found: list[Spread] = []
        is_complete = True
        for count, shapes in self._shapes().items():
            used, made = 0, list(self._spreads([()], shapes)) if not count else []
            while count and used < len(listed) and len(made) < _LAYOUTS:
                used += 1
                # With a given mesh of many axes, even one more role may be too much.
                choices = list(itertools.islice(self._choices(listed[:used], count), _LAYOUTS))
                more = list(itertools.islice(self._spreads(choices, shapes), _LAYOUTS))
                is_complete &= max(len(choices), len(more)) < _LAYOUTS
                made += more
            is_complete &= not count or used == len(listed)
            found += made
        return found, is_complete

    def _shapes(self) -> dict[int, list[tuple[int, tuple[int, ...]]]]:
        """For each number of axes, the stages and the sizes that it can have."""
        if isinstance(self.devices, Mesh):
            sizes = tuple(size for _, size in self.given_axes)
            return {len(sizes): [(self.devices.stages, sizes)]}
        shapes = {
            count: [
                (stages, sizes)
                for stages in divisors(self.devices)
                if stages <= self._most_stages
                for sizes in _factorings(self.devices // stages, count)
            ]
            for count in range(MOST_AXES + 1)
        }
        return {count: own for count, own in shapes.items() if own}

    def _choices(self, listed: Sequence[Role], count: int) -> Iterator[Sequence[Role]]:
        """The ways to give `count` axes roles, such that one has the last of `listed`."""
        if isinstance(self.devices, Mesh):
            yield from (x for x in itertools.product(listed, repeat=count) if listed[-1] in x)
            return
        for others in itertools.combinations_with_replacement(listed, count - 1):
            chosen = (*others, listed[-1])
            # Two axes with one role do no more than one, except that state is sharded over one.
            if len(set(chosen)) == count - (chosen.count(REPLICAS) == 2):
                yield sorted(chosen, key=lambda role: (role != REPLICAS, BATCH not in role))

    def _spreads(
        self, choices: Iterable[Sequence[Role]], shapes: Sequence[tuple[int, tuple[int, ...]]]
    ) -> Iterator[Spread]:
        for chosen, (stages, sizes) in itertools.product(choices, shapes):
            if (layout := self.layout(chosen, sizes, stages)) is None:
                continue
            axes = layout.axes_of(BATCH)
            if isinstance(self.devices, int) and chosen.count(REPLICAS) == 2:
                yield Spread(layout, axes[1:2])
                continue
            for count in range(max(len(axes), 1)):
                yield from (Spread(layout, own) for own in itertools.combinations(axes, count))


@functools.cache
def divisors(number: int) -> tuple[int, ...]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Each way to write `number` as a product of `count` factors above 1."""
    if count == 0:
        yield from [()] if number == 1 else []
        return
    for first in divisors(number)[1:]:
        yield from ((first, *rest) for rest in _factorings(number // first, count - 1))


def _axis_names(chosen: Sequence[Role]) -> list[str]:
    others = iter(["model", *(f"model_{number}" for number in range(2, MOST_AXES + 1))])
    names: list[str] = []
    for number, role in enumerate(chosen):
        if BATCH in role and "replica" not in names:
            names.append("replica")
        else:
            names.append("shard" if role in chosen[:number] else next(others))
    return names
