"""Lists the layouts of a model on some devices."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from meshipu.ir.layout import STAGE_AXIS, Layout, Mesh
from meshipu.ir.types import BATCH

# Besides the stages. Published large models use two or three.
MOST_AXES = 3
# With more dimensions than this, the subsets that could share an axis would be too many.
MOST_DIMENSIONS = 8

Group = tuple[str, ...]


def layouts(
    lengths: Mapping[str, int],
    tensors: Iterable[Collection[str]],
    devices: int | Mesh,
    most_stages: int,
) -> Iterator[Layout]:
    """Every layout in which each axis splits something, and no tensor is split twice by one.

    Args:
        lengths: The dimensions that may be split, and into at most how many parts.
        tensors: The dimension names of each tensor.
        devices: Their number, or the mesh to use.
        most_stages: How many sections the model can be cut into.
    """
    groups = _groups(sorted(lengths, key=lambda name: name != BATCH), tensors)

    def layout(mesh: Mesh, axes: Sequence[str], chosen: Sequence[Group]) -> Iterator[Layout]:
        rules = tuple((name, axis) for axis, group in zip(axes, chosen) for name in group)
        if all(mesh.sizes[axis] <= lengths[name] for name, axis in rules):
            yield Layout(mesh, rules)

    if isinstance(devices, Mesh):
        axes = [axis for axis, size in devices.of_one_stage.axes if size > 1]
        for chosen in _disjoint(groups, len(axes)):
            for order in itertools.permutations(chosen):
                yield from layout(devices, axes, order)
        return
    for count in range(MOST_AXES + 1):
        shapes = [
            (((STAGE_AXIS, stages),) if stages > 1 else (), sizes)
            for stages in divisors(devices)
            if stages <= most_stages
            for sizes in _factorings(devices // stages, count)
        ]
        for chosen in _disjoint(groups, count) if shapes else ():
            axes = _axis_names(chosen)
            for stages, sizes in shapes:
                yield from layout(Mesh((*stages, *zip(axes, sizes))), axes, chosen)


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    """Each way to write `number` as a product of `count` factors above 1."""
    if count == 0:
        yield from [()] if number == 1 else []
        return
    for first in divisors(number)[1:]:
        yield from ((first, *rest) for rest in _factorings(number // first, count - 1))


def _groups(names: Sequence[str], tensors: Iterable[Collection[str]]) -> list[Group]:
    """The sets of dimensions that never meet in a tensor, in the order of their first names."""
    meet = {pair for tensor in tensors for pair in itertools.permutations(tensor, 2)}
    groups: list[Group] = []
    for name in (name for name in names if (name, name) not in meet):
        apart = [group for group in groups if all((name, other) not in meet for other in group)]
        groups += [(*group, name) for group in [(), *apart]]
    return sorted(groups, key=lambda group: names.index(group[0]))


def _disjoint(groups: Sequence[Group], count: int) -> Iterator[tuple[Group, ...]]:
    if count == 0:
        yield ()
        return
    for position, first in enumerate(groups):
        rest = [group for group in groups[position + 1 :] if set(first).isdisjoint(group)]
        yield from ((first, *others) for others in _disjoint(rest, count - 1))


def _axis_names(chosen: Sequence[Group]) -> list[str]:
    others = iter(["model", *(f"model_{number}" for number in range(2, MOST_AXES + 1))])
    return ["replica" if BATCH in group else next(others) for group in chosen]
