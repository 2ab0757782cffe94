"""Decides which pipeline stage runs each instruction of a local program.

Work in which data meets weights is *anchored*: it goes where the cuts put the user's operation, and
its gradient goes there too. All else follows from that. Whatever anchored work needs, such as a
weight or a mask, goes to the first stage that needs it. Whatever comes after it, such as an
optimizer's step, goes to its largest operand.
"""

import bisect
import collections
import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple

from meshipu.plan.cuts import balanced_cuts
from meshipu.plan.program import Instruction, Value, entries, needed, union
from meshipu.plan.rules.convolution import ROLES

# Going through one entry in memory takes about as long as this many operations of a product.
_OPERATIONS_PER_ENTRY = 16


class Outline(NamedTuple):
    """What the order of the user's operations says about a program. Names are origins.

    Attributes:
        ranks: The position of each forward operation. A gradient has that of its forward operation.
        gradients: The operations that compute gradients.
        marks: The ranks after which a stage may end. Without any, the planner finds its own.
    """

    ranks: Mapping[str, int]
    gradients: Container[str] = ()
    marks: Collection[int] = ()


class Staging:
    """The turn of each instruction: stage s has turn s forward and 2 * stages - 1 - s backward.

    Args:
        program: Local instructions.
        stages: The number of stages.
        outline: The user's operations.
        homes: The stage of each variable that has been placed before.

    Attributes:
        pieces: How many pieces there were to share out. Stages beyond that number stay empty.
    """

    def __init__(
        self,
        program: Sequence[Instruction],
        stages: int,
        outline: Outline,
        homes: Mapping[Any, int],
    ) -> None:
        self.stages, self._outline, self._homes = stages, outline, homes
        self._turns: dict[Value, int] = {}
        self._learned: set[Value] = set()
        self._fed: set[Value] = set()
        self._backward: set[Value] = set()
        self._anchored_ranks: set[int] = set()
        anchored = self._find_anchored(program)
        self._cuts = self._choose_cuts(program, anchored)
        self._assign(program, anchored)

    def add(self, instructions: Sequence[Instruction]) -> None:
        """Assigns more instructions, and moves none of the earlier ones."""
        self._assign(instructions, self._find_anchored(instructions))

    def turn(self, x: Value) -> int:
        return self._turns[x]

    def stage(self, turn: int) -> int:
        return min(turn, 2 * self.stages - 1 - turn)

    def is_fed(self, x: Value) -> bool:
        """Whether `x` depends on data or on random numbers, and not just on weights."""
        return x in self._fed

    def is_backward(self, x: Value) -> bool:
        return x in self._backward

    def put_beside(self, instruction: Instruction, other: Instruction) -> None:
        """Gives a new instruction the turn of another."""
        for members in (self._learned, self._fed, self._backward):
            if not members.isdisjoint(instruction.inputs):
                members.update(instruction.outputs)
        self._set(instruction, self.turn(other.outputs[0]))

    def _find_anchored(self, program: Sequence[Instruction]) -> dict[Instruction, int]:
        """The anchored instructions, with their ranks."""
        anchored = {}
        for instruction in program:
            kind, first = instruction.kind, instruction.outputs[0]
            is_data = kind == "micro_batch" or (kind in ("input", "map") and _is_data(instruction))
            for members, starts in (
                (self._learned, kind == "read"),
                (self._fed, is_data),
                (self._backward, instruction.origin in self._outline.gradients),
            ):
                if starts or not members.isdisjoint(instruction.inputs):
                    members.update(instruction.outputs)
            rank = self._outline.ranks.get(instruction.origin)
            if (
                rank is None
                or kind == "write"
                or not (first in self._learned and first in self._fed)
            ):
                continue
            # The gradient of an operation on weights alone belongs with those weights.
            if first not in self._backward or rank in self._anchored_ranks:
                anchored[instruction] = rank
                self._anchored_ranks.add(rank)
        return anchored

    def _choose_cuts(
        self, program: Sequence[Instruction], anchored: Mapping[Instruction, int]
    ) -> list[int]:
        """The rank at which each stage but the last ends."""
        written = [x for write in program if write.kind == "write" for x in write.inputs]
        trains = not self._backward.isdisjoint(written)
        forward = {x: rank for x, rank in anchored.items() if x.outputs[0] not in self._backward}
        ends = sorted(self._outline.marks or self._narrow_points(forward))
        costs: dict[int, float] = collections.defaultdict(float)
        for instruction in needed(program, written) if trains else program:
            if instruction in anchored:
                costs[bisect.bisect_left(ends, anchored[instruction])] += cost(instruction)
        pieces = sorted(piece for piece in costs if costs[piece])
        self.pieces = len(pieces)
        if self.pieces < 2:
            return []
        groups = balanced_cuts([costs[piece] for piece in pieces], min(self.stages, self.pieces))
        return [ends[pieces[group[-1]]] for group in groups[:-1]]

    def _narrow_points(self, forward: Mapping[Instruction, int]) -> list[int]:
        """Between each two layers, the last rank after which the fewest bytes are still needed."""
        last_uses = {x: rank for instruction, rank in forward.items() for x in instruction.inputs}
        changes = [0] * (max(forward.values(), default=0) + 1)
        for instruction, rank in forward.items():
            for x in instruction.outputs:
                changes[rank] += x.bytes
                changes[max(last_uses.get(x, rank), rank)] -= x.bytes
        live = list(itertools.accumulate(changes))
        weights = [
            (rank, len(x.dims))
            for instruction, rank in forward.items()
            for x in instruction.inputs
            if x in self._learned and x not in self._fed
        ]
        # A bias stays with its matrix, unless there are too few matrices to go round.
        layers = {rank for rank, dims in weights if dims > 1}
        layers = layers if len(layers) >= self.stages else {rank for rank, _ in weights}
        return [
            min(reversed(range(start, end)), key=live.__getitem__)
            for start, end in itertools.pairwise(sorted(layers))
        ]

    def _assign(self, program: Sequence[Instruction], anchored: Mapping[Instruction, int]) -> None:
        turns = self._turns
        for instruction, rank in anchored.items():
            stage = bisect.bisect_left(self._cuts, rank)
            is_backward = instruction.outputs[0] in self._backward
            self._set(instruction, 2 * self.stages - 1 - stage if is_backward else stage)
        reads = {x.attrs["variable"]: x for x in program if x.kind == "read"}
        for variable in reads.keys() & self._homes.keys():
            self._set(reads[variable], self._homes[variable])
        turns.update(self._first_needs(program, turns))

        # An optimizer's slots are the variables that a weight's new value needs.
        updates = {
            x: self.stage(turns[reads[variable].output])
            for write in program
            if write.kind == "write"
            for x, (variable, _) in zip(write.inputs, write.attrs["targets"])
            if reads[variable].output in turns and x not in turns
        }
        slots = self._first_needs(program, updates)
        turns.update((x.output, slots[x.output]) for x in reads.values() if x.output in slots)

        for instruction in program:
            placed = [x for x in instruction.inputs if x in turns]
            if placed and instruction.outputs[0] not in turns:
                self._set(instruction, max((x.size, turns[x]) for x in placed)[1])
        turns.update(self._first_needs(program, turns))
        for instruction in program:
            self._set(instruction, turns.get(instruction.outputs[0], 0))

    def _first_needs(
        self, program: Sequence[Instruction], given: Mapping[Value, int]
    ) -> dict[Value, int]:
        """For each value that has no turn yet, the first turn in which one of `given` needs it."""
        firsts: dict[Value, int] = {}
        for instruction in reversed(program):
            wanted = [
                turns[x] for x in instruction.outputs for turns in (given, firsts) if x in turns
            ]
            if wanted:
                for x in (*instruction.outputs, *instruction.inputs):
                    if x not in self._turns and x.literal is None:
                        firsts[x] = min(firsts.get(x, wanted[0]), *wanted)
        return firsts

    def _set(self, instruction: Instruction, turn: int) -> None:
        self._turns.update(dict.fromkeys(instruction.outputs, turn))


def _is_data(instruction: Instruction) -> bool:
    drawn = instruction.attrs.get("op") == "Random"
    return bool(instruction.output.dims) and (drawn or instruction.kind == "input")


def cost(instruction: Instruction) -> float:
    """Estimates one device's time for a local instruction, in floating-point operations."""
    kind, values = instruction.kind, (*instruction.inputs, *instruction.outputs)
    if kind == "contract":
        return 2.0 * entries(union(*(x.dims for x in values)))
    if kind in ROLES:
        _, kernel, response = (values[i] for i in ROLES[kind])
        return 2.0 * response.size * entries(kernel.dims[:-1])
    if kind == "loop":
        return sum(map(cost, instruction.attrs["body"].instructions))
    touched = values if kind == "reduce" else instruction.outputs
    return (kind != "reshape") * _OPERATIONS_PER_ENTRY * max(x.size for x in touched)
