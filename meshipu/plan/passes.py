"""Gathers a local program's work on one micro-batch into pipelines.

A pipeline runs as a whole, but a program may fetch any subset of its values. So each request gets
a pipeline of just the work that it needs, and its own copy of what follows from that pipeline.
Where work on single examples needs a result over the whole batch, a request takes several *passes*.
"""

import collections
import numbers
from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from meshipu.errors import UserError
from meshipu.plan import timetable
from meshipu.plan.builder import Builder
from meshipu.plan.pipeline import Carried, pipeline
from meshipu.plan.program import Instruction, Value, free_values, needed
from meshipu.plan.rules.arithmetic import neutral
from meshipu.plan.staging import Staging
from meshipu.plan.state_sharding import check_level
from meshipu.plan.tasks import copied, move, renamed, share_out

_COMBINE = {"sum": "AddV2", "max": "Maximum", "min": "Minimum"}

# For each value that follows from a pipeline, the one that stands for it in one request.
Version = MutableMapping[Value, Value]


@dataclass(frozen=True)
class Pipelining:
    """How a batch goes through the stages, and how they save memory."""

    micro_batches: int = 1
    schedule: str = "interleaved"
    recompute: bool = False
    shard_state: str | None = None

    @classmethod
    def parse(
        cls, micro_batches: Any, schedule: Any, recompute: Any, shard_state: Any = None
    ) -> "Pipelining":
        """Checks a user's arguments. None stands for the default."""
        count = cls.micro_batches if micro_batches is None else micro_batches
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
            raise UserError(f"micro_batches is {count!r}; it must be a whole number, at least 1.")
        if recompute not in (None, False, True):
            raise UserError(f"recompute is {recompute!r}; it must be True or False.")
        name = timetable.check_name(cls.schedule if schedule is None else schedule)
        return cls(int(count), name, bool(recompute), check_level(shard_state))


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
        self.origin = "pipeline"
        self._given, self._staging, self._options = program, staging, options
        self._program: list[Instruction] = []
        self._index = Value((), "int32")
        self._each: list[Instruction] = []
        self._totals: dict[Value, Instruction] = {}
        self._later: list[Instruction] = []
        # The values that depend on the micro-batch, and those that depend on a total.
        self._varying: set[Value] = set()
        self._late: set[Value] = set()
        self._needs: dict[Value, frozenset[Hashable]] = {}
        self._versions: dict[frozenset[Instruction], Version] = {}
        # An assignment that something waits for must not happen once for each request.
        self._written: Version = {}
        self._sorted = 0
        self._sort(program)
        written = [x for write in program if write.kind == "write" for x in write.inputs]
        scalars = [x for instruction in self._later for x in instruction.outputs if not x.dims]
        riders = self._totals_for([*scalars, *(x for x in self._totals if not x.dims)])
        # What a program that builds its own step is likely to fetch: updates, and scalars that
        # cost no further pass.
        self._standing = self._totals_for(written) | {
            total
            for total in riders
            if total.attrs["how"] != "stack" and self._late.isdisjoint(total.inputs)
        }

    def provide(self, wanted: Sequence[Value], alone: bool) -> list[Value]:
        """Adds what computes `wanted`, and returns the values that stand for them.

        Args:
            wanted: Whole values of the local program.
            alone: Whether they are all that a run will fetch. If not, gradients and scalars that
                need no further input share their pipeline, since they are likely to be fetched too.
        """
        new = self._given[self._sorted :]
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
        for instruction in (y for x in instructions for y in self._merge_totals(x)):
            self._program.append(instruction)
            kind, inputs, outputs = instruction.kind, instruction.inputs, instruction.outputs
            move(instruction, self._place(outputs[0]))
            own = (
                [instruction] if kind in ("print", "write") else instruction.attrs.get("needs", ())
            )
            needs = frozenset(own).union(*(self._needs.get(x, ()) for x in inputs))
            self._needs.update(dict.fromkeys(outputs, needs))
            if kind == "accumulate" or not self._late.isdisjoint(inputs):
                self._late.update(outputs)
            if kind == "micro_batch":
                self._index = instruction.output
                self._varying.update(outputs)
            elif kind == "accumulate":
                self._totals[instruction.output] = instruction
            elif not self._varying.isdisjoint(inputs):
                self._each.append(instruction)
                self._varying.update(outputs)
            elif outputs[0] in self._late:
                self._later.append(instruction)
            else:
                self.instructions.append(instruction)
        self._sorted = len(self._given)

    def _merge_totals(self, add: Instruction) -> Sequence[Instruction]:
        """A weight that one stage uses many times gets one total, and not one for each use."""
        if add.attrs.get("op") != "AddV2" or not all(x in self._totals for x in add.inputs):
            return [add]
        totals = [self._totals[x] for x in add.inputs]
        forms = {(self._staging.turn(x), x.dims) for x in (*add.inputs, add.output)}
        if len(forms) > 1 or any(total.attrs["how"] != "sum" for total in totals):
            return [add]
        each = replace(add, inputs=tuple(x.inputs[0] for x in totals), outputs=(add.output.twin(),))
        self._staging.add([each])
        return [each, replace(totals[0], inputs=each.outputs, outputs=add.outputs)]

    def _place(self, x: Value) -> int:
        return self._staging.stage(self._staging.turn(x))

    def _totals_for(self, wanted: Sequence[Value]) -> frozenset[Instruction]:
        late = [x for x in wanted if x in self._late]
        work = needed(self._program, late) if late else ()
        return frozenset(instruction for instruction in work if instruction.kind == "accumulate")

    def _follow(self, wanted: Sequence[Value], version: Version) -> list[Value]:
        """Copies what leads from the pipelines' results to `wanted`."""
        for instruction in needed(self._later, wanted, known=version):
            self.instructions.append(copied(instruction, version))
            if instruction.kind == "write":
                self._written[instruction.output] = version[instruction.output]
        return [version.get(x, x) for x in wanted]

    def _add_pipeline(self, totals: Sequence[Instruction], version: Version) -> None:
        body = [*needed(self._each, [x for total in totals for x in total.inputs]), *totals]
        outside = dict.fromkeys(free_values(body, given=[self._index]))
        self._follow(list(outside), version)
        tasks, carried = share_out(body, self._staging), {}
        copies: dict[int, Version] = collections.defaultdict(dict)
        for (stage, _), own in tasks.items():
            self.here, names = stage, copies[stage]
            for x in free_values(own, given=names):
                names[x] = self._nearby(x, version) if x in outside else x
            for position, instruction in enumerate(own):
                own[position] = renamed(instruction, names)
                if instruction.kind == "accumulate":
                    own[position], carried[instruction.output] = self._carry(own[position])
                move(own[position], self.here)
        options, trains = self._options, any(phase == "B" for _, phase in tasks)
        instruction = pipeline(
            timetable.build(options.schedule, range(self._staging.stages), trains),
            self.literal(options.micro_batches, "int32"),
            self._index,
            tasks,
            list(carried.values()),
            recompute=False,  # `plan.recomputation` has put the copies in place already.
        )
        self.instructions.append(instruction)
        version.update(zip(carried, instruction.outputs))

    def _nearby(self, x: Value, version: Version) -> Value:
        """`x` on the stage at hand. A tied weight thus travels once, not for each micro-batch."""
        own = version.get(x, x)
        if self._place(x) == self.here:
            return own
        return self.effect("after", [own], [x.twin()])[0]

    def _carry(self, total: Instruction) -> tuple[Instruction, Carried]:
        """The instruction that takes one more micro-batch into a total."""
        how, result = total.attrs["how"], total.output
        initial, before, after = (result.twin() for _ in range(3))
        start = 0 if how == "stack" else neutral(how, result.dtype)
        self.effect("arrange", [self.literal(start, result.dtype)], [initial])
        op = _COMBINE.get(how, "SelectV2")
        step = Instruction("map", (*total.inputs[::-1], before), (after,), {"op": op}, total.origin)
        return step, Carried(initial, before, after)
