"""Groups element-wise instructions and reductions into blocks that are compiled as one kernel."""

import collections
import math
from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from dataclasses import replace

from meshipu.backends.tensorflow.passes.parts import UnionFind
from meshipu.backends.tensorflow.passes.request import Request
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, free_values
from meshipu.ir.program import in_dependency_order, needed
from meshipu.ir.types import Value
from meshipu.passes import fusible
from meshipu.passes.fusible import is_fusible, reads_from_memory

# A value is computed again where it is needed, unless that reads this many times its entries.
_RECOMPUTE_LIMIT = 1.5
# If only one other group needs it, nothing is computed twice, but its operands are kept longer.
_MOVE_LIMIT = 2.5
# One that is this many times smaller than what it is made from is kept even for a likely use.
_SMALL = 16


def fuse(request: Request, rewrites: Rewrites) -> Request:
    if not rewrites.fuse:
        return request
    fused = with_fused_groups(
        request.instructions, request.kept, request.spare, request.needs, rewrites.crowding
    )
    return request.with_instructions(fused)


def with_fused_groups(
    program: Sequence[Instruction],
    wanted: Collection[Value],
    useful: Container[Value],
    needs: Mapping[Value, Hashable],
    crowding: float = 1.0,
) -> list[Instruction]:
    """Returns equivalent instructions, in which `Fused` ones stand for whole groups.

    Values whose `needs` differ stay apart, so that none comes to need more than it did. Values
    that may be `useful` later are kept if they are small and would be costly to compute again.
    """
    groups = _groups(program, needs, fusible.LARGE * crowding)
    stored = _stored(program, groups, wanted, useful)
    makers = {x: instruction for instruction in groups for x in instruction.outputs}
    order = {instruction: position for position, instruction in enumerate(program)}

    results = collections.defaultdict(list)
    for value, maker in makers.items():
        if value in stored:
            results[groups[maker]].append(value)
    units = [instruction for instruction in program if instruction not in groups]
    for group, outputs in results.items():
        members, pending = set(), list(outputs)
        while pending:
            maker = makers[pending.pop()]
            if maker not in members:
                members.add(maker)
                inner = (x for x in maker.inputs if x in makers)
                pending += [x for x in inner if x not in stored or groups[makers[x]] is group]
        body = tuple(sorted(members, key=order.__getitem__))
        unit = body[0]
        if len(body) > 1 or _broadcasts(unit):
            inputs = (*free_values(body), *_addends(body))
            unit = replace(group.beside(ops.Fused(body), inputs, outputs), origin=body[-1].origin)
        order[unit] = order[body[-1]]
        units.append(unit)
    return needed(in_dependency_order(sorted(units, key=order.__getitem__)), wanted)


def _addends(body: Sequence[Instruction]) -> list[Value]:
    """Literals to pass as arguments. XLA would otherwise turn (x + a) - a into x."""
    sums = (member for member in body if member.op in (ops.Map(Fn.ADD), ops.Map(Fn.SUB)))
    literals = (x for member in sums for x in member.inputs if x.literal is not None)
    return [x for x in dict.fromkeys(literals) if x.dtype.is_float]


def _broadcasts(instruction: Instruction) -> bool:
    """TensorFlow's own kernels are slow at this, so even one such instruction is compiled."""
    sizes = {x.size for x in (*instruction.inputs, instruction.output)}
    return len(sizes - {1}) > 1 and instruction.op != ops.Reduce(ops.Reduction.SUM)


def _groups(
    program: Sequence[Instruction], needs: Mapping[Value, Hashable], large: float
) -> dict[Instruction, Instruction]:
    """Maps each instruction that is worth fusing to the leader of its group.

    A value's depth counts the unfusible instructions and the changes of lane on the longest path
    to it. A path between two instructions of one depth cannot leave that depth, so grouping by
    depth makes no cycles. A scalar ends its group. Or else the norm of all gradients would join
    every weight's update into one kernel, on one core.
    """
    depths: dict[Value, int] = {}
    homes = {x: (y.place, y.lane) for y in program if is_fusible(y) for x in y.outputs}
    makers: dict[Value, Instruction] = {}
    groups: UnionFind[Instruction] = UnionFind()
    for instruction in program:
        home = instruction.place, instruction.lane
        arrivals = (depths.get(x, 0) + (homes.get(x, home) != home) for x in instruction.inputs)
        depth = max(arrivals, default=0)
        if instruction.outputs[0] not in homes:
            depths.update(dict.fromkeys(instruction.outputs, depth + 1))
            continue
        depths[instruction.output] = depth = depth + reads_from_memory(instruction)
        near = (x for x in instruction.inputs if x in makers and x.dims and depths[x] == depth)
        neighbours = [makers[x] for x in near]
        if neighbours or any(x.size >= large for x in instruction.values):
            makers[instruction.output] = instruction
            own = needs[instruction.output]
            groups.join(instruction, *(y for y in neighbours if needs[y.output] == own))
            depths[instruction.output] += not instruction.output.dims
    return {instruction: groups.leader(instruction) for instruction in makers.values()}


def _stored(
    program: Sequence[Instruction],
    groups: dict[Instruction, Instruction],
    wanted: Collection[Value],
    useful: Container[Value],
) -> set[Value]:
    """Chooses the grouped values that are written to memory; other groups recompute the rest."""
    users = collections.defaultdict(set)
    for instruction in program:
        for x in instruction.inputs:
            users[x].add(None if reads_from_memory(instruction) else groups.get(instruction))
    stored, wanted = set(), set(wanted)
    reads: dict[Value, frozenset[Value]] = {}
    for instruction, group in groups.items():
        value = instruction.output
        leaves = frozenset().union(*(reads.get(x, (x,)) for x in instruction.inputs))
        read = sum(x.size for x in leaves)
        limit = _RECOMPUTE_LIMIT if len(users[value]) > 1 else _MOVE_LIMIT
        if users[value] == {group}:
            limit = _SMALL if value in useful else math.inf
        if value in wanted or None in users[value] or read > limit * value.size:
            stored.add(value)
        else:
            reads[value] = leaves
    return stored
