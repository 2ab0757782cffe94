"""The layouts that one would try by hand, and that a search therefore always prices."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from meshipu.cost.candidates import Role, Space, Spread, divisors
from meshipu.ir.layout import Layout, Mesh
from meshipu.ir.types import BATCH

_FEW_EXAMPLES = "the batch has fewer examples than there would be replicas"


class Textbook(NamedTuple):
    """A layout and its level of sharding. If `obstacle` says why, it has no `spread`."""

    name: str
    level: str | None
    spread: Spread | None
    obstacle: str


def textbook_layouts(
    space: Space,
    neighbours: int,
    replicas: Role,
    tensor_roles: Sequence[Role],
    seconds: Callable[[Layout], float],
) -> list[Textbook]:
    """Data parallelism, sharded weights, hybrid sharding and tensor parallelism.

    Args:
        neighbours: How many devices share a host.
        replicas: The batch, under all its names.
        tensor_roles: The sets of the weights' dimensions that never meet.
        seconds: Estimates a step. Tensor parallelism splits the set that makes it shortest.
    """
    devices = space.devices
    size = devices.size if isinstance(devices, Mesh) else devices
    if isinstance(devices, Mesh) and devices.stages > 1:
        cuts, obstacle = [], "the given mesh has stages"
    elif cuts := list(_cuts(space, size, neighbours)):
        obstacle = ""
    else:
        obstacle = "there is one device" if size == 1 else "no axis of the mesh fits in a host"

    def layout(outer: Sequence[int], inner: Sequence[int] = (), role: Role = ()) -> Layout | None:
        return space.layout([replicas] * len(outer) + [role] * len(inner), [*outer, *inner])

    def entry(
        name: str, level: str | None, made: Layout | None, why: str, inner: int = 0
    ) -> Textbook:
        if made is None:
            return Textbook(name, level, None, why)
        axes = made.axes_of(BATCH)[-inner:] if inner else ()
        return Textbook(name, level, Spread(made, axes), "")

    whole = [n for _, n in space.given_axes] if isinstance(devices, Mesh) else [size] * (size > 1)
    has_stages = math.prod(whole) < size
    plain, why = (None, obstacle) if has_stages else (layout(whole), _FEW_EXAMPLES)
    outer, inner = cuts[0] if cuts else ((), ())
    hybrid = layout(outer, inner, replicas) if outer else None
    not_hybrid = obstacle or (_FEW_EXAMPLES if outer else "the devices are on one host")
    tensor = None
    for cut in cuts:
        made = [x for role in tensor_roles if (x := layout(*cut, role))]
        if tensor := min(made, key=seconds, default=None):
            break
    too_short = "the batch or the weights are too small for so many devices"
    return [
        entry("data parallel", None, plain, why),
        entry(
            "sharded weights", "weights", plain if size > 1 else None, why if size > 1 else obstacle
        ),
        entry("hybrid sharding", "weights", hybrid, not_hybrid, len(inner)),
        entry("tensor parallel", None, tensor, obstacle or too_short),
    ]


def _cuts(space: Space, size: int, neighbours: int) -> Iterator[tuple[list[int], list[int]]]:
    """The sizes of the axes across hosts and of those within one. The most within come first."""
    if isinstance(space.devices, Mesh):
        sizes = [n for _, n in space.given_axes]
        starts = (n for n in range(len(sizes)) if neighbours % math.prod(sizes[n:]) == 0)
        yield from ((sizes[:n], sizes[n:]) for n in starts)
    else:
        for inner in reversed(divisors(math.gcd(size, neighbours))[1:]):
            yield [size // inner] * (inner < size), [inner]
