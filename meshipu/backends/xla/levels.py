"""Cuts a closed program into the parts that are compiled as one. Without stages there is one.

The parts come in *levels*, which count back from the last. A value that changes place, or goes into
or out of a pipeline, ends a level. All work is as late as it can be, so that an optimizer's is
compiled together with the writes, which the last level makes in place.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Program, every_instruction
from meshipu.ir.types import Symbol, Value


class Home(NamedTuple):
    """Where a variable lies, and its value at the start of a step."""

    place: int
    value: Value


class Update(NamedTuple):
    """One write: from a variable's value at the start of the step, to that at its end."""

    target: ops.Target
    given: tuple[Value, ...]
    home: Home
    new: Value


@dataclass
class Work:
    """What one place does in one level, and the results that leave it."""

    instructions: list[Instruction] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)


@dataclass
class Level:
    """The work of each place, the pipelines over several, and what no later level needs."""

    work: dict[int, Work] = field(default_factory=lambda: collections.defaultdict(Work))
    pipelines: list[Instruction] = field(default_factory=list)
    spent: list[Value] = field(default_factory=list)


def homes_of(program: Program) -> dict[Symbol, Home]:
    """A variable that is never read lies where it is written."""
    homes: dict[Symbol, Home] = {}
    for instruction in program.instructions:
        op, place = instruction.op, instruction.place
        if isinstance(op, ops.Read):
            homes |= {v: Home(place, x) for v, x in zip(op.variables, instruction.outputs)}
        elif isinstance(op, ops.Write):
            for target, (x, *_) in op.paired(instruction.inputs):
                homes.setdefault(target.variable, Home(place, x.twin()))
    return homes


def updates_of(
    instructions: Sequence[Instruction], homes: Mapping[Symbol, Home]
) -> Iterator[Update]:
    writes = {x.op.assignment: (x, x.op) for x in instructions if isinstance(x.op, ops.Write)}
    news = {variable: home.value.twin() for variable, home in homes.items()}
    for instruction, op in writes.values():
        for target, given in op.paired(instruction.inputs):
            yield Update(target, given, homes[target.variable], news[target.variable])


def cut(
    instructions: Sequence[Instruction],
    results: Mapping[Value, int],
    updates: Iterable[Update],
    has_stages: bool,
) -> list[Level]:
    """Returns the levels in the order in which they run.

    Args:
        results: The place at which each is wanted.
    """
    levels: dict[int, Level] = collections.defaultdict(Level)
    # The level and the place of each use. A pipeline over several places has None.
    uses: dict[Value, set[tuple[int, int | None]]] = collections.defaultdict(set)
    for x, place in results.items():
        levels[0].work[place].results.append(x)
        uses[x].add((0, place))
    for update in updates:
        levels[0].work[update.home.place].updates.append(update)
        for x in (*update.given, update.home.value):
            uses[x].add((0, update.home.place))
    for instruction in reversed(instructions):
        if isinstance(instruction.op, ops.Input | ops.Key | ops.Read | ops.Write):
            continue
        spans = has_stages and isinstance(instruction.op, ops.Pipeline)
        at = None if spans else instruction.place
        later = (n + (spans or place != at) for x in instruction.outputs for n, place in uses[x])
        number = max([int(has_stages and (spans or _is_check(instruction))), *later])
        for x in instruction.inputs:
            uses[x].add((number, at))
        if spans:
            levels[number].pipelines.append(instruction)
        else:
            work = levels[number].work[instruction.place]
            work.instructions.append(instruction)
            work.results += [x for x in instruction.outputs if uses[x] - {(number, at)}]
    for x, own in uses.items():
        if last := min((number for number, _ in own), default=0):
            levels[last].spent.append(x)
    for work in (x for level in levels.values() for x in level.work.values()):
        work.instructions.reverse()
    return [levels[number] for number in sorted({0, *levels}, reverse=True)]


def _is_check(instruction: Instruction) -> bool:
    """Whether it may find a fault, which no place may write without knowing."""
    inside = (x.op for x in every_instruction([instruction]))
    return any(isinstance(op, ops.CheckRange) and not op.input for op in inside)
