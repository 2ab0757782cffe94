"""Works through bulky values, such as attention's scores, in tiles that fit a processor's cache.

A value is *bulky* if a cheap product, or element-wise work on one, makes it far larger than its
operands. It is never held whole. The instructions that shrink it again form a *region*, which
computes it for itself, a tile at a time. A backward pass is a second region, and repeats that.

Logits cost too much to compute twice. So they are tiled only if one region holds all their uses:
each tile's loss and gradients are then finished before the next tile is begun.
"""

import collections
from collections.abc import Container, Hashable, Sequence
from dataclasses import replace

from meshipu.backends.tensorflow.passes.fusion import with_fused_groups
from meshipu.backends.tensorflow.passes.parts import ELEMENTWISE, UnionFind, part_of
from meshipu.backends.tensorflow.passes.request import Request
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase, free_values
from meshipu.ir.program import in_dependency_order, needed
from meshipu.ir.types import Dim, Value, entries, without

# The most entries that a tile should have. Smaller ones spend too long on calling kernels.
TILE = 2**19
# A cheap product makes this many times the entries that it reads, and sums only so many for each.
GROWTH, _TERMS = 4, 128
# The graph has a call for each tile of a dimension.
_MOST = 64

_MAX = ops.Reduce(ops.Reduction.MAX)

Region = list[Instruction]


def tile(request: Request, rewrites: Rewrites) -> Request:
    """Has `Tiled` instructions stand for regions."""
    if not rewrites.tiles:
        return request
    shapes = {frozenset(product.output.dims) for product in _logits(request.instructions)}
    if products := {x for x in request.instructions if _is_cheap(x, shapes)}:
        request = _tiled(request, _Survey(request, products), rewrites.fuse)
    if products := _logits(request.instructions):
        request = _tiled(request, _Survey(request, products, once=True), rewrites.fuse)
    return request


def _tiled(request: Request, survey: "_Survey", compiled: bool) -> Request:
    stand_ins: dict[Instruction, Instruction | None] = {}
    for regions in survey.families():
        bodies, groups = list(map(survey.body, regions)), []
        borrowed = {x for body in bodies for x in free_values(body)}
        for region, body in zip(regions, bodies):
            results = survey.results(region, body, borrowed)
            groups.append(_divide(body, results, survey.limit(body), compiled) if results else None)
        if all(groups):
            stand_ins |= {y: group for region, group in zip(regions, groups) for y in region}
    if not stand_ins:
        return request
    units = dict.fromkeys(stand_ins.get(y) or y for y in request.instructions)
    return request.with_instructions(needed(in_dependency_order(list(units)), request.kept))


def _logits(work: Sequence[Instruction]) -> set[Instruction]:
    """The large products of which a maximum is taken, perhaps after element-wise work."""
    found, wanted = set(), set[Value]()
    for instruction in reversed(work):
        op, x = instruction.op, instruction.outputs[0]
        if op == _MAX or (x in wanted and isinstance(op, ELEMENTWISE)):
            wanted.update(y for y in instruction.inputs if y.size > TILE)
        elif x in wanted and isinstance(op, ops.Contract):
            found.add(instruction)
    return {y for y in found if all(y.output.size >= x.size for x in y.inputs)}


def _is_cheap(instruction: Instruction, scores: Container[frozenset[Dim]]) -> bool:
    """`scores` are the shapes that go into a softmax. A band of attention grows only a little."""
    if not isinstance(instruction.op, ops.Contract):
        return False
    (a, b), result = instruction.inputs, instruction.output
    grows = result.size >= GROWTH * (a.size + b.size) or frozenset(result.dims) in scores
    return grows and result.size > TILE and entries(without(a.dims, result.dims)) <= _TERMS


class _Survey:
    """Finds the bulky values of some work, and the regions around them.

    Args:
        products: Those whose results are bulky.
        once: Whether the products may be computed only once.
    """

    def __init__(
        self, request: Request, products: Container[Instruction], once: bool = False
    ) -> None:
        work, wanted = request.instructions, request.kept
        self._work, self._wanted, self._request, self._once = work, wanted, request, once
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
                instruction in products and self._bulky.isdisjoint(inputs)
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
        """What is reduced from bulky values only to go into others, as a softmax's total is.

        A region that runs once also takes in what the forward pass makes of these: the losses.
        """
        rows: dict[Value, Instruction] = {}
        for instruction in self._work:
            op = instruction.op
            sources = (
                self._bulky
                if isinstance(op, ops.Gather | ops.Reduce)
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
        forward = (x for x, maker in rows.items() if maker.origin.phase == Phase.FORWARD)
        return inner.union(forward if self._once else ())

    def families(self) -> list[list[Region]]:
        """The regions that share bulky values, unless something needs one of these whole.

        A value's depth counts how often the path to it has left a region, for another place or
        lane too. A region's members are equally deep, so no path leads out of it and back in.
        """
        depths: dict[Value, int] = {}
        homes = {x: (y.place, y.lane) for y in self._work for x in y.outputs if x in self._inner}
        kin: UnionFind[Value] = UnionFind()
        members: list[tuple[Instruction, Hashable]] = []
        later = self._request.expected if self._once else ()
        exposed = [x for x in self._bulky if x in self._wanted or x in later]
        shrinking = ops.Contract, ops.Map, ops.Reduce, *([ops.Gather] if self._once else [])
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
                    needs = None if self._once else self._request.needs[x]
                    members.append((instruction, (depth, needs, home)))
                    if not isinstance(instruction.op, shrinking):
                        exposed.append(x)
        regions: dict[Value, dict[Hashable, Region]] = collections.defaultdict(dict)
        for member, key in members:
            regions[kin.leader(member.outputs[0])].setdefault(key, []).append(member)
        refused = set(map(kin.leader, exposed))
        most = 1 if self._once else 2  # More would repeat too much.
        return [
            list(x.values()) for key, x in regions.items() if key not in refused and len(x) <= most
        ]

    def body(self, region: Region) -> list[Instruction]:
        found, pending = set(region), list(region)
        while pending:
            makers = {self._repeatable[x] for x in pending.pop().inputs if x in self._repeatable}
            pending += makers - found
            found |= makers
        return sorted(found, key=self._order.__getitem__)

    def results(
        self, region: Region, body: Sequence[Instruction], borrowed: Container[Value]
    ) -> list[Value]:
        """What a region hands out. Nothing, if one of these would need more than it does now."""
        needs, results = self._request.needs, []
        total = frozenset().union(*(needs[member.output] for member in region))
        for x in (member.output for member in region):
            is_used = x in borrowed or x in self._wanted or not self._users[x].issubset(body)
            if is_used and needs[x] != total:
                return []
            if is_used or (x in self._request.spare and needs[x] == total):
                results.append(x)
        return results

    def limit(self, body: Sequence[Instruction]) -> int:
        """The most entries for a tile. Each tile of logits adds a gradient of all their weights."""
        if not self._once:
            return TILE
        rows = {dim for y in body if y.op == _MAX for dim in y.output.dims}
        products = (y for y in body if isinstance(y.op, ops.Contract) and y.output in self._bulky)
        return max([TILE, *(x.size for y in products for x in y.inputs if rows.isdisjoint(x.dims))])


def _divide(
    body: Sequence[Instruction], results: Sequence[Value], limit: int, compiled: bool
) -> Instruction | None:
    """One instruction that computes `results` in tiles, if some dimension allows it."""
    largest = max((instruction.output for instruction in body), key=lambda x: x.size)
    free = (dim for dim in largest.dims if _is_free(dim, body, results))
    options = ((dim, _count(dim, largest.size, limit)) for dim in free)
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
    if smaller := _divide(work, outputs, limit, compiled):
        work = [smaller]
    elif compiled:
        work = with_fused_groups(work, outputs, (), dict.fromkeys(parts.values()))
    function = body[-1].beside(ops.Function(tuple(work)), [parts[x] for x in inputs], outputs)
    op = ops.Tiled(function, count, tuple(map(position, inputs)), tuple(map(position, results)))
    return body[-1].beside(op, inputs, results)


def _count(dim: Dim, size: int, limit: int) -> int:
    """The fewest equal tiles of `dim` that are small enough, or else the most."""
    counts = [count for count in range(1, _MOST + 1) if dim.local % count == 0]
    return next((count for count in counts if size <= limit * count), counts[-1])


def _is_free(dim: Dim, body: Sequence[Instruction], results: Sequence[Value]) -> bool:
    """Whether the tiles along `dim` need nothing of each other, and each adds to every result."""
    used = {x for instruction in body for x in instruction.inputs}
    for instruction in body:
        x = instruction.output
        if dim not in x.dims:
            sums = any(dim in operand.dims for operand in instruction.inputs)
            op = instruction.op
            is_extreme = isinstance(op, ops.Reduce) and op.how != ops.Reduction.SUM
            if (x in used or is_extreme or isinstance(op, ops.Gather)) if sums else x in results:
                return False
    return True
