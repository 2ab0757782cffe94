"""Works through bulky values, such as attention's scores, in tiles that fit a processor's cache.

A value is *bulky* if a cheap product, or element-wise work on one, makes it far larger than its
operands. It is never held whole. The instructions that shrink it again form a *region*, which
computes it for itself, a tile at a time. A backward pass is a second region, and repeats that.
"""

import collections
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from meshipu.backends.tensorflow.passes.fusion import with_fused_groups
from meshipu.backends.tensorflow.passes.parts import ELEMENTWISE, UnionFind, part_of
from meshipu.backends.tensorflow.passes.request import Request
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, free_values
from meshipu.ir.program import in_dependency_order, needed
from meshipu.ir.types import Dim, Value, entries, without

# The most entries that a tile should have. Smaller ones spend too long on calling kernels.
TILE = 2**20
# A cheap product makes this many times the entries that it reads, and sums only so many for each.
GROWTH, _TERMS = 4, 128
# The graph has a call for each tile of a dimension.
_MOST = 64

Region = list[Instruction]


def tile(request: Request, rewrites: Rewrites) -> Request:
    """Has `Tiled` instructions stand for regions."""
    work = request.instructions
    if not (rewrites.tiles and any(map(_is_cheap, work))):
        return request
    wanted, useful = request.kept, request.spare
    survey = _Survey(work, wanted)
    stand_ins: dict[Instruction, Instruction | None] = {}
    for regions in survey.families(request.needs):
        bodies, groups = list(map(survey.body, regions)), []
        borrowed = {x for body in bodies for x in free_values(body)}
        for region, body in zip(regions, bodies):
            made = (member.output for member in region)
            results = [
                x for x in made if x in borrowed or x in useful or survey.is_used_outside(x, body)
            ]
            groups.append(_divide(body, results, rewrites.fuse))
        if all(groups):
            stand_ins |= {y: group for region, group in zip(regions, groups) for y in region}
    units = dict.fromkeys(stand_ins.get(instruction) or instruction for instruction in work)
    return request.with_instructions(needed(in_dependency_order(list(units)), wanted))


def _is_cheap(instruction: Instruction) -> bool:
    if not isinstance(instruction.op, ops.Contract):
        return False
    (a, b), result = instruction.inputs, instruction.output
    is_large = result.size > TILE and result.size >= GROWTH * (a.size + b.size)
    return is_large and entries(without(a.dims, result.dims)) <= _TERMS


class _Survey:
    """Finds the bulky values of some work, and the regions around them."""

    def __init__(self, work: Sequence[Instruction], wanted: set[Value]) -> None:
        self._work, self._wanted = work, wanted
        self._order = {instruction: position for position, instruction in enumerate(work)}
        self._users: dict[Value, set[Instruction]] = collections.defaultdict(set)
        self._bulky: set[Value] = set()
        # A region also repeats what grows by broadcasting, such as a mask or a random draw.
        self._repeatable: dict[Value, Instruction] = {}
        for instruction in work:
            inputs, x = instruction.inputs, instruction.outputs[0]
            for operand in inputs:
                self._users[operand].add(instruction)
            is_elementwise = isinstance(instruction.op, ELEMENTWISE) and x.size > TILE
            if (is_elementwise and not self._bulky.isdisjoint(inputs)) or (
                _is_cheap(instruction) and self._bulky.isdisjoint(inputs)
            ):
                self._bulky.add(x)
                self._repeatable[x] = instruction
            elif (
                is_elementwise
                and x not in wanted
                and all(y.size != x.size or y in self._repeatable for y in inputs)
            ):
                self._repeatable[x] = instruction
        self._inner = self._bulky | self._row_values()

    def _row_values(self) -> set[Value]:
        """What is reduced from bulky values only to go into others, as a softmax's total is."""
        rows: dict[Value, Instruction] = {}
        for instruction in self._work:
            op = instruction.op
            sources = (
                self._bulky
                if isinstance(op, ops.Reduce)
                else rows
                if isinstance(op, ops.Map)
                else ()
            )
            if (
                any(x in sources for x in instruction.inputs)
                and instruction.output not in self._bulky
            ):
                rows[instruction.output] = instruction
        inner: set[Value] = set()
        for x in reversed(rows):
            if any(y.outputs[0] in self._bulky or y.outputs[0] in inner for y in self._users[x]):
                inner.add(x)
        return inner

    def families(self, needs: Mapping[Value, Hashable]) -> list[list[Region]]:
        """The regions that share bulky values, unless something needs one of these whole.

        A value's depth counts how often the path to it has left a region, for another place or
        lane too. A region's members are equally deep, so no path leads out of it and back in.
        """
        depths: dict[Value, int] = {}
        homes = {x: (y.place, y.lane) for y in self._work for x in y.outputs if x in self._inner}
        kin: UnionFind[Value] = UnionFind()
        members: list[tuple[Instruction, Hashable]] = []
        exposed = [x for x in self._wanted if x in self._bulky]
        for instruction in self._work:
            x, inputs = instruction.outputs[0], instruction.inputs
            home = instruction.place, instruction.lane
            arrivals = (depths.get(y, 0) + (homes.get(y, home) != home) for y in inputs)
            depth = max(arrivals, default=0)
            leaves = x not in self._inner and not self._inner.isdisjoint(inputs)
            depths.update(dict.fromkeys(instruction.outputs, depth + leaves))
            if x in self._inner or not self._bulky.isdisjoint(inputs):
                kin.join(x, *(y for y in inputs if y in self._inner))
                if x not in self._bulky:
                    members.append((instruction, (depth, needs[x], home)))
                    if not isinstance(instruction.op, ops.Contract | ops.Map | ops.Reduce):
                        exposed.append(x)
        regions: dict[Value, dict[Hashable, Region]] = collections.defaultdict(dict)
        for member, key in members:
            regions[kin.leader(member.outputs[0])].setdefault(key, []).append(member)
        refused = set(map(kin.leader, exposed))
        # More than two regions would repeat too much.
        return [
            list(x.values()) for key, x in regions.items() if key not in refused and len(x) <= 2
        ]

    def body(self, region: Region) -> list[Instruction]:
        found, pending = set(region), list(region)
        while pending:
            makers = {self._repeatable[x] for x in pending.pop().inputs if x in self._repeatable}
            pending += makers - found
            found |= makers
        return sorted(found, key=self._order.__getitem__)

    def is_used_outside(self, x: Value, body: Sequence[Instruction]) -> bool:
        return x in self._wanted or not self._users[x].issubset(body)


def _divide(
    body: Sequence[Instruction], results: Sequence[Value], compiled: bool
) -> Instruction | None:
    """One instruction that computes `results` in tiles, if some dimension allows it."""
    largest = max((instruction.output for instruction in body), key=lambda x: x.size)
    options = (
        (dim, _count(dim, largest.size)) for dim in largest.dims if _is_free(dim, body, results)
    )
    dim, count = next((option for option in options if option[1] > 1), (None, 1))
    if dim is None:
        return None

    def position(x: Value) -> int | None:
        return x.dims.index(dim) if dim in x.dims else None

    inputs = free_values(body)
    values = [*inputs, *(instruction.output for instruction in body)]
    parts = {x: part_of(x, position(x), dim.local // count) for x in values}
    work = [
        replace(y, inputs=tuple(parts.get(x, x) for x in y.inputs), outputs=(parts[y.output],))
        for y in body
    ]
    outputs = tuple(parts[x] for x in results)
    if smaller := _divide(work, outputs, compiled):
        work = [smaller]
    elif compiled:
        work = with_fused_groups(work, outputs, (), dict.fromkeys(parts.values()))
    function = body[-1].beside(ops.Function(tuple(work)), [parts[x] for x in inputs], outputs)
    op = ops.Tiled(function, count, tuple(map(position, inputs)), tuple(map(position, results)))
    return body[-1].beside(op, inputs, results)


def _count(dim: Dim, size: int) -> int:
    """The fewest equal tiles of `dim` that are small enough, or else the most."""
    counts = [count for count in range(1, _MOST + 1) if dim.local % count == 0]
    return next((count for count in counts if size <= TILE * count), counts[-1])


def _is_free(dim: Dim, body: Sequence[Instruction], results: Sequence[Value]) -> bool:
    """Whether the tiles along `dim` need nothing of each other, and each adds to every result."""
    used = {x for instruction in body for x in instruction.inputs}
    for instruction in body:
        x = instruction.output
        if dim not in x.dims:
            sums = any(dim in operand.dims for operand in instruction.inputs)
            op = instruction.op
            is_extreme = isinstance(op, ops.Reduce) and op.how != ops.Reduction.SUM
            if (x in used or is_extreme) if sums else x in results:
                return False
    return True
