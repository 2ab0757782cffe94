"""Cuts a request into steps: functions that devices compute alone, and what lies between.

A step holds only instructions that have the same needs, so fetching logits asks for no labels. A
value that fusion has dissolved is computed again if a later request wants it, from the nearest
values that exist.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshipu.backends.tensorflow.passes.request import Request
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, free_values
from meshipu.ir.program import Needs, needed, needs_of
from meshipu.ir.types import Value

# A call keeps its arguments and results alive until it returns, so functions are kept this small.
FUNCTION_BYTES = 2**21
BUCKET_BYTES = 2**25


def note_needs(request: Request, rewrites: Rewrites) -> Request:
    needs = needs_of(request.instructions, lambda x: x.op.has_effect, request.needs)
    return replace(request, needs=needs, ungrouped=request.instructions)


def form_steps(request: Request, rewrites: Rewrites) -> Request:
    """Returns a request of which each instruction is one step for the executor."""
    made = {x for y in request.instructions for x in y.outputs}
    nearest = free_values(needed(request.ungrouped, request.spare, made)) if request.spare else ()
    exposed = {*request.results, *request.spare, *nearest}
    return request.with_instructions(_package(_waves(request.instructions, request.needs), exposed))


def _is_local(op: ops.AnyOp) -> bool:
    """A check stays outside, since in a function its error could pass for a mere cancellation."""
    is_apart = op.is_source or op.has_effect or isinstance(op, ops.Collective | ops.CheckRange)
    return isinstance(op, ops.Call) or not is_apart


class _Wave(NamedTuple):
    """What the instructions of one step have in common.

    Attributes:
        level: How many steps that are not local lie on the way to them.
        handovers: How often the work that leads to them has changed lanes, within that level.
        kin: None for local work. Otherwise only instructions with the same one may be merged.
    """

    level: int
    handovers: int
    needs: Needs
    kin: Hashable
    place: int
    lane: int


def _waves(
    work: Sequence[Instruction], needs: Mapping[Value, Needs]
) -> Iterator[list[Instruction]]:
    """Yields groups of instructions that can form one step, in an order in which they can run.

    Everything runs as early as its collectives allow, which brings all-reduces together.
    """
    levels: dict[Value, int] = {}
    places: dict[Value, int] = {}
    handed: dict[Value, tuple[int, int]] = {}
    waves: dict[_Wave, list[Instruction]] = {}
    for instruction in work:
        # Local instructions take even levels; the odd levels between them are for the others.
        op, place = instruction.op, instruction.place
        arrivals = (levels[x] + 2 * (places[x] != place) for x in instruction.inputs if x in levels)
        level = max(arrivals, default=0)
        kin: Hashable = instruction if isinstance(op, ops.Call) else None
        if not _is_local(op) or isinstance(op, ops.Overwrite):
            level += 1
            joins = isinstance(op, ops.Collective) and op.joins_bucket
            kin = (op, instruction.output.dtype) if joins else instruction
        handovers, lane = 0, instruction.lane
        if handed or lane:
            before = (handed.get(x, (0, 0)) for x in instruction.inputs if levels.get(x) == level)
            handovers = max((earlier + (other != lane) for earlier, other in before), default=0)
            handed.update(dict.fromkeys(instruction.outputs, (handovers, lane)))
        levels.update(dict.fromkeys(instruction.outputs, level + level % 2))
        places.update(dict.fromkeys(instruction.outputs, place))
        wave = _Wave(level, handovers, needs[instruction.outputs[0]], kin, place, lane)
        waves.setdefault(wave, []).append(instruction)
    # An instruction needs all that its inputs do, so fewer needs go first.
    for wave in sorted(waves, key=lambda x: (x.level, x.handovers, len(x.needs))):
        yield from _chunks(waves[wave], FUNCTION_BYTES if wave.kin is None else BUCKET_BYTES)


def _chunks(wave: Sequence[Instruction], limit: int) -> Iterator[list[Instruction]]:
    chunk, size = [], 0
    for instruction in wave:
        chunk.append(instruction)
        if not isinstance(instruction.op, ops.Reshape):
            size += sum(x.bytes for x in instruction.outputs)
        if size >= limit:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _package(chunks: Iterable[list[Instruction]], exposed: set[Value]) -> list[Instruction]:
    """Makes one instruction of each chunk: a function, a bucket, or its only member."""
    packages = []
    for chunk in reversed(list(chunks)):
        first, made = chunk[0], [x for instruction in chunk for x in instruction.outputs]
        if _is_local(first.op):
            outputs = (x for x in made if x in exposed)
            package = first.beside(ops.Function(tuple(chunk)), free_values(chunk), outputs)
        elif len(chunk) > 1:
            package = first.beside(first.op, (member.inputs[0] for member in chunk), made)
        else:
            package = first
        exposed.update(package.inputs)
        packages.append(package)
    return packages[::-1]
