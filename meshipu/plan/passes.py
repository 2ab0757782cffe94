"""Gathers a local program's work on one micro-batch into pipelines.

A pipeline runs as a whole, but a program may fetch any subset of its values. So each request gets
a pipeline of just the work that it needs, and its own copy of what follows from that pipeline.
Where work on single examples needs a result over the whole batch, a request takes several *passes*.
"""

import collections
import numbers
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshipu.errors import UserError
from meshipu.plan import timetable
from meshipu.plan.builder import Builder
from meshipu.plan.pipeline import Carried, pipeline
from meshipu.plan.program import Block, Instruction, Value, free_values, needed
from meshipu.plan.rules.arithmetic import neutral
from meshipu.plan.staging import Staging

_COMBINE = {"sum": "AddV2", "max": "Maximum", "min": "Minimum"}

# For each value that follows from a pipeline, the one that stands for it in one request.
Version = MutableMapping[Value, Value]


@dataclass(frozen=True)
class Pipelining:
    """How a batch goes through the stages."""

    micro_batches: int = 1
    schedule: str = "interleaved"
    recompute: bool = False

    @classmethod
    def parse(cls, micro_batches: Any, schedule: Any, recompute: Any) -> "Pipelining":
        """Checks a user's arguments. None stands for the default."""
        count = cls.micro_batches if micro_batches is None else micro_batches
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
            raise UserError(f"micro_batches is {count!r}; it must be a whole number, at least 1.")
        if recompute not in (None, False, True):
            raise UserError(f"recompute is {recompute!r}; it must be True or False.")
        name = timetable.check_name(cls.schedule if schedule is None else schedule)
        return cls(int(count), name, bool(recompute))


class Passes(Builder):
    """The program that the executor runs: every instruction has its place, and none accumulates.

    Args:
        program: Local instructions, perhaps of `MicroBatches`. The list may grow between calls.
        staging: The stages of the instructions so far.
        options: With the number of micro-batches that the program was split into.
    """

    def __init__(
        self, program: Sequence[Instruction], staging: Staging, options: Pipelining
    ) -> None:
        super().__init__()
        self._program, self._staging, self._options = program, staging, options
        self._index = Value((), "int32")
        self._each: list[Instruction] = []
        self._totals: list[Instruction] = []
        self._later: list[Instruction] = []
        self._varying: set[Value] = set()
        self._late: set[Value] = set()
        self._needs: dict[Value, frozenset[Hashable]] = {}
        self._versions: dict[frozenset[Instruction], Version] = {}
        # An assignment that something waits for must not happen once for each request.
        self._written: Version = {}
        self._sorted = 0
        self._sort(program)
        written = [x for write in program if write.kind == "write" for x in write.inputs]
        self._standing = {
            *self._totals_for(written),
            *(total for total in self._totals if not total.output.dims),
        }

    def provide(self, wanted: Sequence[Value], alone: bool) -> list[Value]:
        """Adds what computes `wanted`, and returns the values that stand for them.

        Args:
            wanted: Whole values of the local program.
            alone: Whether they are all that a run will fetch. If not, gradients and scalars that
                need no further input share their pipeline, since they are likely to be fetched too.
        """
        new = self._program[self._sorted :]
        self._staging.add(new)
        self._sort(new)
        totals = self._totals_for(wanted)
        if totals and not alone and totals <= self._standing:
            needs = frozenset().union(*(self._needs[total.output] for total in totals))
            totals = frozenset(x for x in self._standing if self._needs[x.output] <= needs)
        if totals not in self._versions:
            self._versions[totals] = collections.ChainMap({}, self._written)
            for group in self.passes([total.output for total in totals]):
                self._add_pipeline(group, self._versions[totals])
        return self._follow(wanted, self._versions[totals])

    def passes(self, wanted: Sequence[Value]) -> list[list[Instruction]]:
        """The `accumulate` instructions of each pass that `wanted` takes. None is early."""
        later: dict[Value, int] = collections.defaultdict(int)
        passes = collections.defaultdict(list)
        for instruction in reversed(needed(self._program, wanted)):
            count = max(later[x] for x in instruction.outputs)
            if instruction.kind == "accumulate":
                passes[count].append(instruction)
                count += 1
            later.update({x: max(later[x], count) for x in instruction.inputs})
        return [passes[count][::-1] for count in sorted(passes, reverse=True)]

    def _sort(self, instructions: Iterable[Instruction]) -> None:
        """Files each instruction as coming before, in, at the end of or after a pipeline."""
        for instruction in instructions:
            kind, inputs, outputs = instruction.kind, instruction.inputs, instruction.outputs
            _move(instruction, self._place(outputs[0]))
            own = (
                [instruction] if kind in ("print", "write") else instruction.attrs.get("needs", ())
            )
            needs = frozenset(own).union(*(self._needs.get(x, ()) for x in inputs))
            self._needs.update(dict.fromkeys(outputs, needs))
            if kind == "micro_batch":
                self._index = instruction.output
                self._varying.update(outputs)
            elif kind == "accumulate":
                self._totals.append(instruction)
                self._late.update(outputs)
            elif not self._varying.isdisjoint(inputs):
                self._each.append(instruction)
                self._varying.update(outputs)
            elif not self._late.isdisjoint(inputs):
                self._later.append(instruction)
                self._late.update(outputs)
            else:
                self.instructions.append(instruction)
        self._sorted = len(self._program)

    def _place(self, x: Value) -> int:
        return self._staging.stage(self._staging.turn(x))

    def _totals_for(self, wanted: Sequence[Value]) -> frozenset[Instruction]:
        late = [x for x in wanted if x in self._late]
        work = needed(self._program, late) if late else ()
        return frozenset(instruction for instruction in work if instruction.kind == "accumulate")

    def _follow(self, wanted: Sequence[Value], version: Version) -> list[Value]:
        """Copies what leads from the pipelines' results to `wanted`."""
        for instruction in needed(self._later, wanted, known=version):
            copy = _renamed(instruction, version)
            copy.outputs = tuple(x.twin() for x in instruction.outputs)
            self.instructions.append(copy)
            names = self._written if instruction.kind == "write" else version
            names.update(zip(instruction.outputs, copy.outputs))
        return [version.get(x, x) for x in wanted]

    def _add_pipeline(self, totals: Sequence[Instruction], version: Version) -> None:
        body = [*needed(self._each, [x for total in totals for x in total.inputs]), *totals]
        self._follow(free_values(body), version)
        stages, last = self._staging.stages, self._staging.stages - 1
        tasks: dict[Any, list[Instruction]] = collections.defaultdict(list)
        copies: dict[int, dict[Value, Value]] = collections.defaultdict(dict)
        carried = []
        for instruction, turn in self._turns(body):
            self.origin, self.here = instruction.origin, self._staging.stage(turn)
            for x in instruction.inputs:
                if x not in self._varying and x.dims and x not in copies[self.here]:
                    copies[self.here][x] = self._nearby(x, version)
            instruction = _renamed(instruction, collections.ChainMap(copies[self.here], version))
            if instruction.kind == "accumulate":
                instruction, state = self._carry(instruction)
                carried.append(state)
            _move(instruction, self.here)
            # Every schedule has the last stage go back at once, so its two passes may be fused.
            tasks[self.here, "B" if turn > stages and last else "F"].append(instruction)
        trains = any(phase == "B" for _, phase in tasks)
        options = self._options
        instruction = pipeline(
            timetable.build(options.schedule, range(stages), trains),
            self.literal(options.micro_batches, "int32"),
            self._index,
            tasks,
            carried,
            options.recompute,
        )
        self.instructions.append(instruction)
        version.update(zip((total.output for total in totals), instruction.outputs))

    def _turns(self, body: Sequence[Instruction]) -> list[tuple[Instruction, int]]:
        """Brings forward whatever an earlier turn needs, such as a mask that stages share."""
        due: dict[Value, int] = {}
        turns = []
        for instruction in reversed(body):
            own = self._staging.turn(instruction.outputs[0])
            turn = min(own, *(due.get(x, own) for x in instruction.outputs))
            due.update({x: min(due.get(x, turn), turn) for x in instruction.inputs})
            turns.append((instruction, turn))
        return turns[::-1]

    def _nearby(self, x: Value, version: Version) -> Value:
        """`x` on the stage at hand. A tied weight thus travels once, not for each micro-batch."""
        own = version.get(x, x)
        return own if self._place(x) == self.here else self.effect("after", [own], [x.twin()])[0]

    def _carry(self, total: Instruction) -> tuple[Instruction, Carried]:
        """The instruction that takes one more micro-batch into a total."""
        how, result = total.attrs["how"], total.output
        initial, before, after = (result.twin() for _ in range(3))
        start = 0 if how == "stack" else neutral(how, result.dtype)
        self.effect("arrange", [self.literal(start, result.dtype)], [initial])
        op = _COMBINE.get(how, "SelectV2")
        step = Instruction("map", (*total.inputs[::-1], before), (after,), {"op": op}, total.origin)
        return step, Carried(initial, before, after)


def _blocks(instruction: Instruction) -> dict[str, Block]:
    return {name: x for name, x in instruction.attrs.items() if isinstance(x, Block)}


def _move(instruction: Instruction, place: int) -> None:
    instruction.place = place
    for block in _blocks(instruction).values():
        for member in block.instructions:
            _move(member, place)


def _renamed(instruction: Instruction, names: Mapping[Value, Value]) -> Instruction:
    """A copy that has other inputs, also inside a loop."""

    def rename(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(names.get(x, x) for x in values)

    blocks = {
        name: Block(
            x.parameters, tuple(_renamed(y, names) for y in x.instructions), rename(x.results)
        )
        for name, x in _blocks(instruction).items()
    }
    attrs = {**instruction.attrs, **blocks} if blocks else instruction.attrs
    return replace(instruction, inputs=rename(instruction.inputs), attrs=attrs)
