"""Cuts a local program into steps: stages that devices compute alone, and what lies between.

Programs may fetch any subset of their values, at any time. So a step holds only instructions
that *need* the same things: the same fed or dequeued inputs, and the same side effects. Fetching
logits then asks for no labels. A value that fusion has dissolved is computed again, from the
nearest values that exist, in a step of its own.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from meshipu.plan.fusion import LARGE, compared, fuse
from meshipu.plan.lanes import Parts, spread
from meshipu.plan.pieces import in_pieces
from meshipu.plan.program import (
    COLLECTIVES,
    EFFECTS,
    SOURCES,
    Instruction,
    Value,
    free_values,
    needed,
)
from meshipu.plan.rewrites import Rewrites

# A call keeps its arguments and results alive until it returns, so stages are kept this small.
STAGE_BYTES = 2**21
BUCKET_BYTES = 2**25

Needs = frozenset[Hashable]


@dataclass(eq=False)
class Step:
    """An instruction that the executor runs on every device, and where its inputs come from."""

    instruction: Instruction
    feeds: tuple["Port | Value", ...]
    position: int


class Port(NamedTuple):
    """One output of a step."""

    step: Step
    output: int


def steps_for(ports: Iterable[Port | Value]) -> list[Step]:
    """The steps that `ports` depend on, in an order in which they can run."""
    found: set[Step] = set()
    pending = list(ports)
    while pending:
        port = pending.pop()
        if isinstance(port, Port) and port.step not in found:
            found.add(port.step)
            pending += port.step.feeds
    return sorted(found, key=lambda step: step.position)


class Schedule:
    """The steps of one program, planned as its values are asked for.

    Args:
        program: Local instructions. The list may grow between calls.
        rewrites: What to do to them first.
    """

    def __init__(self, program: Sequence[Instruction], rewrites: Rewrites) -> None:
        self._program = program
        self._rewrites = rewrites
        self._parts: dict[Value, Parts] = {}
        self._ports: dict[Value, Port] = {}
        self._needs: dict[Value, Needs] = {}
        self._count = 0
        # One step reads all variables, so that every write can be ordered after every read.
        reads = [instruction for instruction in program if instruction.kind == "read"]
        attrs = {"variables": tuple(read.attrs["variable"] for read in reads)}
        outputs = tuple(read.output for read in reads)
        self.reads = self._add(Instruction("read", (), outputs, attrs, "read"))

    def provide(self, wanted: Sequence[Value]) -> list[Port | Value]:
        """Returns where each value comes from. Literals and loop captures stand for themselves."""
        if any(x.literal is None and x not in self._ports for x in wanted):
            self._plan(wanted)
        return [self._ports.get(x, x) for x in wanted]

    def _plan(self, wanted: Sequence[Value]) -> None:
        ports, rewrites = self._ports, self._rewrites
        self._parts = {x: y for x, y in self._parts.items() if ports.keys() >= set(y.values)}
        known = ports.keys() | self._parts.keys()
        work = needed(self._program, wanted, known)
        if rewrites.pieces and (lookups := _lookups(self._program, work)):
            wanted = [*wanted, *lookups]
            work = needed(self._program, wanted, known)
        planned = set(work)
        # What the rest of the program uses is worth handing out, if it is in memory anyway.
        useful = {x for other in self._program if other not in planned for x in other.inputs}
        if rewrites.lanes > 1:
            work = spread(work, wanted, ports, self._parts, rewrites.lanes)
            useful.update(*(y.values for x, y in self._parts.items() if x in useful))
        for instruction in work:
            is_effect = instruction.kind in EFFECTS
            own = [instruction] if is_effect else instruction.attrs.get("needs", ())
            total = frozenset(own).union(*(self._needs.get(x, ()) for x in instruction.inputs))
            self._needs.update(dict.fromkeys(instruction.outputs, total))
        units: Sequence[Instruction] = work
        kept = {*wanted, *self._compared()}
        if rewrites.pieces:
            units = in_pieces(units, kept, useful, self._needs, rewrites.fuse)
        if rewrites.fuse:
            units = fuse(units, kept, useful, self._needs)
        # If it is not, the same goes for the nearest values from which it can be made again.
        if useful:
            useful.update(free_values(needed(work, useful, {x for y in units for x in y.outputs})))
        for instruction in _package(_waves(units, self._needs), {*wanted, *useful}):
            self._add(instruction)

    def _compared(self) -> set[Value]:
        """The values that this plan or a later one tests for equality, and their lanes' parts."""
        values = compared(self._program)
        return values.union(*(self._parts[x].values for x in values if x in self._parts))

    def _add(self, instruction: Instruction) -> Step:
        self._count += 1
        step = Step(
            instruction, tuple(self._ports.get(x, x) for x in instruction.inputs), self._count
        )
        self._ports.update((x, Port(step, i)) for i, x in enumerate(instruction.outputs))
        return step


def _lookups(program: Sequence[Instruction], work: Sequence[Instruction]) -> list[Value]:
    """What the rest of the program picks out of large results of `work`, as a loss does of logits.

    It costs next to nothing now. In a step of its own, it would keep the result waiting in memory.
    """
    planned = set(work)
    large = {
        x
        for instruction in work
        if instruction.is_pure
        for x in instruction.outputs
        if x.size >= LARGE
    }
    at_hand = {x for instruction in work for x in (*instruction.inputs, *instruction.outputs)}
    found = []
    for other in program:
        if other in planned or other.kind not in ("gather", "map") or other.output.size >= LARGE:
            continue
        if all(x in at_hand or x.literal is not None for x in other.inputs):
            at_hand.add(other.output)
            found += [other.output] if other.inputs[0] in large else []
    return found


def _is_local(instruction: Instruction) -> bool:
    kind = instruction.kind
    if kind == "check":  # Inside a stage, its error could be reported as a mere cancellation.
        return False
    return kind == "call" or not (kind in COLLECTIVES or kind in SOURCES or kind in EFFECTS)


def _waves(work: Sequence[Instruction], needs: dict[Value, Needs]) -> Iterator[list[Instruction]]:
    """Yields groups of instructions that can form one step, in an order in which they can run.

    Everything runs as early as its collectives allow, which brings all-reduces together. Within
    a level, a value's *turn* counts how often the work that leads to it has changed lanes.
    """
    levels: dict[Value, int] = {}
    places: dict[Value, int] = {}
    turns: dict[Value, tuple[int, int]] = {}
    waves: dict[tuple[int, int, Needs, Hashable, int, int], list[Instruction]] = {}
    for instruction in work:
        # Local instructions take even levels; the odd levels between them are for the others.
        place = instruction.place
        arrivals = (levels[x] + 2 * (places[x] != place) for x in instruction.inputs if x in levels)
        level = max(arrivals, default=0)
        kin: Hashable = instruction if instruction.kind == "call" else None
        if not _is_local(instruction):
            level += 1
            kin = instruction
            if instruction.kind == "all_reduce" or instruction.attrs.get("bucket"):
                kin = (instruction.kind, *instruction.attrs.items(), instruction.output.dtype)
        turn, lane = 0, instruction.lane
        if turns or lane:
            before = (turns.get(x, (0, 0)) for x in instruction.inputs if levels.get(x) == level)
            turn = max((earlier + (other != lane) for earlier, other in before), default=0)
            turns.update(dict.fromkeys(instruction.outputs, (turn, lane)))
        levels.update(dict.fromkeys(instruction.outputs, level + level % 2))
        places.update(dict.fromkeys(instruction.outputs, place))
        key = level, turn, needs[instruction.outputs[0]], kin, place, lane
        waves.setdefault(key, []).append(instruction)
    # Within a turn, an instruction needs all that its inputs do, so fewer needs go first.
    for key in sorted(waves, key=lambda key: (*key[:2], len(key[2]))):
        wave = waves[key]
        yield from _chunks(wave, STAGE_BYTES if key[3] is None else BUCKET_BYTES)


def _chunks(wave: Sequence[Instruction], limit: int) -> Iterator[list[Instruction]]:
    chunk, size = [], 0
    for instruction in wave:
        chunk.append(instruction)
        if instruction.kind != "reshape":
            size += sum(x.bytes for x in instruction.outputs)
        if size >= limit:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _package(chunks: Iterable[list[Instruction]], exposed: set[Value]) -> list[Instruction]:
    """Makes one instruction of each chunk: a stage, a bucket of collectives, or its only member."""
    packages = []
    for chunk in reversed(list(chunks)):
        first, made = chunk[0], [x for instruction in chunk for x in instruction.outputs]
        if _is_local(first):
            outputs = tuple(x for x in made if x in exposed)
            inputs = tuple(free_values(chunk))
            attrs = {"body": tuple(chunk)}
            package = replace(first, kind="stage", inputs=inputs, outputs=outputs, attrs=attrs)
        elif len(chunk) > 1:
            inputs = tuple(instruction.inputs[0] for instruction in chunk)
            package = replace(first, inputs=inputs, outputs=tuple(made))
        else:
            package = first
        exposed.update(package.inputs)
        packages.append(package)
    return packages[::-1]
