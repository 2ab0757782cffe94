"""Decides which pipeline stage runs each instruction of a local program.

Work in which data meets weights is *anchored*: it goes where the cuts put the user's operation, and
its gradient goes there too. All else follows from that. Whatever anchored work needs, such as a
weight or a mask, goes to the first stage that needs it. Whatever comes after it, such as an
optimizer's step, goes to its largest operand.
"""

import bisect
import collections
import itertools
import warnings
from collections.abc import Mapping, Sequence

from meshipu.errors import LayoutError, LayoutWarning
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.program import Program, needed
from meshipu.ir.types import Symbol, Value
from meshipu.passes.flow import Flow
from meshipu.passes.options import Context
from meshipu.passes.pipeline.cuts import balanced_cuts


def assign_stages(program: Program, context: Context) -> Program:
    """Gives each instruction its `turn`, and the stage of that turn as its `place`."""
    if context.is_plain:
        return program
    stages = context.layout.mesh.stages
    staging = _Staging(program, stages, context.homes)
    _check_work(program, stages, staging.sections)
    turns = ((x, staging.turns[x.outputs[0]]) for x in program.instructions)
    return program.with_instructions(x.moved(stage_of(turn, stages), turn) for x, turn in turns)


def _check_work(program: Program, stages: int, sections: int) -> None:
    """A program that only predicts may be one decoding loop, so it gets off with a warning."""
    if stages <= max(sections, 1) or not program.instructions:
        return
    how = "boundaries" if program.boundaries else "layers"
    message = (
        f"The mesh has {stages} stages, but the model's {how} give work to only {sections}. "
        "Mark more boundaries with meshipu.stage_boundary, or use fewer stages."
    )
    if program.has_gradients and program.written:
        raise LayoutError(message)
    warnings.warn(message, LayoutWarning, stacklevel=2)


def stage_of(turn: int, stages: int) -> int:
    return min(turn, 2 * stages - 1 - turn)


class _Staging:
    """Cuts the forward pass into *sections*, and gives each stage a run of them.

    Attributes:
        turns: That of each value.
        sections: How many have work. Stages beyond that number stay empty.
    """

    def __init__(self, program: Program, stages: int, homes: Mapping[Symbol, int]) -> None:
        self._stages, self._homes, self._boundaries = stages, homes, program.boundaries
        self.turns: dict[Value, int] = {}
        self._flow = Flow(program.instructions)
        self._anchored_ranks: set[int] = set()
        step = program.step
        anchored = self._find_anchored(step)
        self._cuts = self._choose_cuts(step, program.written, anchored)
        self._assign(step, anchored)
        outputs = [x for x in program.instructions if x.origin.phase == Phase.OUTPUT]
        self._assign(outputs, self._find_anchored(outputs))

    def _find_anchored(self, program: Sequence[Instruction]) -> dict[Instruction, int]:
        """The anchored instructions, with their ranks."""
        anchored, flow = {}, self._flow
        for instruction in program:
            first, rank = instruction.outputs[0], instruction.origin.rank
            meets = first in flow.learned and first in flow.fed
            if rank is None or isinstance(instruction.op, ops.Write) or not meets:
                continue
            # The gradient of an operation on weights alone belongs with those weights.
            if first not in self._flow.backward or rank in self._anchored_ranks:
                anchored[instruction] = rank
                self._anchored_ranks.add(rank)
        return anchored

    def _choose_cuts(
        self,
        program: Sequence[Instruction],
        written: Sequence[Value],
        anchored: Mapping[Instruction, int],
    ) -> list[int]:
        """The rank at which each stage but the last ends."""
        trains = not self._flow.backward.isdisjoint(written)
        forward = {
            x: rank for x, rank in anchored.items() if x.outputs[0] not in self._flow.backward
        }
        ends = sorted(self._boundaries or self._narrow_points(forward))
        costs: dict[int, float] = collections.defaultdict(float)
        for instruction in needed(program, written) if trains else program:
            if instruction in anchored:
                costs[bisect.bisect_left(ends, anchored[instruction])] += instruction.cost
        sections = sorted(section for section in costs if costs[section])
        self.sections = len(sections)
        if self.sections < 2:
            return []
        groups = balanced_cuts(
            [costs[section] for section in sections], min(self._stages, self.sections)
        )
        return [ends[sections[group[-1]]] for group in groups[:-1]]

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
            if x in self._flow.learned and x not in self._flow.fed
        ]
        # A bias stays with its matrix, unless there are too few matrices to go round.
        layers = {rank for rank, dims in weights if dims > 1}
        layers = layers if len(layers) >= self._stages else {rank for rank, _ in weights}
        return [
            min(reversed(range(start, end)), key=live.__getitem__)
            for start, end in itertools.pairwise(sorted(layers))
        ]

    def _assign(self, program: Sequence[Instruction], anchored: Mapping[Instruction, int]) -> None:
        turns = self.turns
        for instruction, rank in anchored.items():
            stage = bisect.bisect_left(self._cuts, rank)
            is_backward = instruction.outputs[0] in self._flow.backward
            self._set(instruction, 2 * self._stages - 1 - stage if is_backward else stage)
        reads = {x.op.variables[0]: x for x in program if isinstance(x.op, ops.Read)}
        for variable in reads.keys() & self._homes.keys():
            self._set(reads[variable], self._homes[variable])
        turns.update(self._first_needs(program, turns))

        # An optimizer's slots are the variables that a weight's new value needs.
        updates = {
            x: stage_of(turns[reads[variable].output], self._stages)
            for write in program
            if isinstance(write.op, ops.Write)
            for x, (variable, _, _) in zip(write.inputs, write.op.targets)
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
                    if x not in self.turns and x.literal is None:
                        firsts[x] = min(firsts.get(x, wanted[0]), *wanted)
        return firsts

    def _set(self, instruction: Instruction, turn: int) -> None:
        self.turns.update(dict.fromkeys(instruction.outputs, turn))
