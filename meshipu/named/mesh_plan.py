"""A whole program under one layout. It knows no devices, and adds nothing to TensorFlow's graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from meshipu.errors import UserError
from meshipu.named import memory, pipelines
from meshipu.named.translation import Translation, dims_of
from meshipu.plan.layout import Layout
from meshipu.plan.micro_batches import MicroBatches
from meshipu.plan.passes import Passes, Pipelining
from meshipu.plan.program import Instruction, Value
from meshipu.plan.rewrites import enabled
from meshipu.plan.row_writes import by_rows
from meshipu.plan.rules import partition
from meshipu.plan.schedule import Schedule
from meshipu.plan.sharding import place
from meshipu.plan.staging import Outline, Staging
from meshipu.plan.traffic import Scheduler


class MeshPlan:
    """The local program that the engine runs, and that `explain` describes.

    Args:
        whole: The translated operations. Any number of plans may share them.
        outline: Gives their outline, which only some options need.
        layout: With the `stage` axis, if there is one.
        options: The micro-batches, and how to save memory.
        homes: The stage of each variable that has been placed before.

    Attributes:
        instructions: What each device runs. The list grows as more values are asked for.
        reads: The instruction that reads each variable's slice.
    """

    def __init__(
        self,
        whole: Translation,
        outline: Callable[[], Outline],
        layout: Layout,
        options: Pipelining,
        homes: Mapping[Any, int],
    ) -> None:
        self.whole, self._layout = whole, replace(layout, mesh=layout.mesh.of_one_stage)
        self._split: MicroBatches | None = None
        self._passes: Passes | None = None
        stages = layout.mesh.stages
        is_pipelined = options.micro_batches > 1 or stages > 1
        has_options = bool(is_pipelined or options.recompute or options.shard_state)
        self._writes_rows = enabled() and not has_options
        self._writes: dict[Any, Instruction] = {}
        if whole.values and has_options:
            self._plan(outline(), options, stages, homes)
        else:
            self.local = partition(whole.instructions, self._layout)
        self.instructions = (self._passes or self.local).instructions
        self.reads = {x.attrs["variable"]: x for x in self.instructions if x.kind == "read"}
        self.stages = {variable: read.place for variable, read in self.reads.items()}

    def _plan(
        self, outline: Outline, options: Pipelining, stages: int, homes: Mapping[Any, int]
    ) -> None:
        """Splits the batch over time, the tensors over the mesh, and the work over the stages."""
        trains = bool(outline.gradients and self.whole.writes)
        is_pipelined = options.micro_batches > 1 or stages > 1
        self._split = pipelines.split_batch(self.whole.instructions, options.micro_batches, trains)
        program = (self._split or self.whole).instructions
        self.local = memory.lay_out(program, self._layout, outline, options)
        staging = Staging(self.local.instructions, stages, outline, homes)
        pipelines.check_stages(staging, outline, trains)
        options = replace(options, micro_batches=self._split.count if self._split else 1)
        memory.defer(self.local, staging, self._written(), outline, options)
        if is_pipelined:
            self._passes = Passes(self.local.instructions, staging, options)
            pipelines.check_passes(self._passes.passes(self._written()))

    def _written(self) -> list[Value]:
        return [x for op in self.whole.writes for x in self.write(op).inputs]

    def scheduled(self, scheduler: Scheduler) -> Schedule:
        """Planning the whole step first lets the forward pass hand on what the backward needs."""
        schedule = scheduler(self.instructions)
        schedule.provide(self.provide(self._written(), alone=False))
        return schedule

    def value(self, tensor: Any) -> Value:
        """The local value of an mtf tensor, laid out by the rules."""
        self.whole.origin = self.local.origin = tensor.operation.name
        if tensor not in self.whole.values:
            raise UserError(
                f"Cannot export {tensor.name!r}: it lies inside a loop, or was made after the "
                "lowering. Return it from the loop, or lower the graph again."
            )
        whole = self.whole.values[tensor]
        if self._split:
            self.local.add(self._split.join(whole, tensor.operation.name))
        dims = tuple(place(self._layout, dims_of(tensor)).values())
        return self.local.arrange(self.local.fetch(whole), dims)

    def provide(self, values: Sequence[Value], alone: bool) -> Sequence[Value]:
        """The scheduled values for some local ones. `alone` says that a run fetches no others."""
        return self._passes.provide(values, alone) if self._passes else values

    def write(self, assignment: Any) -> Instruction:
        """The local instruction of an mtf assignment."""
        if assignment not in self.whole.writes:
            raise UserError(
                f"{getattr(assignment, 'name', assignment)!r} is not an assignment of the lowered "
                "graph. Pass what mtf.assign or an optimizer returned, outside of loops and before "
                "the lowering was made."
            )
        instruction = self.local.producer(self.local.peek(self.whole.writes[assignment]))
        assert instruction is not None
        if self._writes_rows and assignment not in self._writes:
            self._writes[assignment] = by_rows(instruction, self.local)
        return self._writes.get(assignment, instruction)
