"""The part of a graph that lies on one mesh, from its translation to its TensorFlow ops."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from meshipu.engine.executor import Executor, Run
from meshipu.errors import UserError
from meshipu.named import hosts, memory, pipelines
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation, dims_of
from meshipu.plan.micro_batches import MicroBatches
from meshipu.plan.passes import Passes, Pipelining
from meshipu.plan.program import Instruction, Value
from meshipu.plan.rules import partition
from meshipu.plan.schedule import Schedule
from meshipu.plan.sharding import place
from meshipu.plan.staging import Outline, Staging
from meshipu.plan.traffic import Collective, traffic
from meshipu.runtime.functions import Tensor
from meshipu.runtime.storage import Distribution, Storage
from meshipu.runtime.variables import SlicedVariable


class MeshProgram:
    """Translates and partitions operations once, and places their variables."""

    def __init__(
        self, graph: Any, operations: Sequence[Any], impl: MeshImpl, seed: int, options: Pipelining
    ) -> None:
        hosts.follow_earlier(impl)
        self.impl, self._layout = impl, impl.of_stage(0).plan
        self.whole = Translation(graph, impl, TABLE)
        self.whole.add(operations)
        self._split: MicroBatches | None = None
        self._passes: Passes | None = None
        is_pipelined = options.micro_batches > 1 or impl.plan.mesh.stages > 1
        if operations and (is_pipelined or options.recompute or options.shard_state):
            self._plan(pipelines.outline_of(graph, operations), options, is_pipelined)
        else:
            self.local = partition(self.whole.instructions, self._layout)
        self._instructions = (self._passes or self.local).instructions
        reads = {x.attrs["variable"]: x for x in self._instructions if x.kind == "read"}
        self.stages = {variable: read.place for variable, read in reads.items()}
        hosts.keep_busiest_inside(impl, self._training_traffic)
        self._storages = {v: self._place(v, reads[v], seed) for v in self.whole.stored}
        devices = [device for stage in impl.stage_devices for device in stage]
        self._executor = Executor(
            self._layout.mesh, devices, impl.transport, seed, trains=bool(self.whole.writes)
        )
        self.schedule = self._executor.schedule(self._instructions)
        self.run = self.new_run()
        # Planning the whole step first lets the forward pass hand on what the backward pass needs.
        self.schedule.provide(self.provide(self._written(), alone=False))

    def _plan(self, outline: Outline, options: Pipelining, is_pipelined: bool) -> None:
        """Splits the batch over time, the tensors over the mesh, and the work over the stages."""
        trains, places = bool(outline.gradients and self.whole.writes), self.impl.stage_devices
        self._split = pipelines.split_batch(self.whole.instructions, options.micro_batches, trains)
        program = (self._split or self.whole).instructions
        self.local = memory.lay_out(program, self._layout, outline, options)
        # Another graph that shares a variable may have cut the model elsewhere.
        held = {v: _master(v).storage.distribution.devices for v in self.whole.stored}
        homes = {v: places.index(devices) for v, devices in held.items() if devices in places}
        staging = Staging(self.local.instructions, len(places), outline, homes)
        pipelines.check_stages(staging, outline, trains)
        options = replace(options, micro_batches=self._split.count if self._split else 1)
        memory.defer(self.local, staging, self._written(), outline, options)
        if is_pipelined:
            self._passes = Passes(self.local.instructions, staging, options)
            pipelines.check_passes(self._passes.passes(self._written()))

    def _training_traffic(self) -> list[Collective]:
        plan = functools.partial(Schedule, compile_blocks=False)
        wanted = self.provide(self._written(), alone=False)
        return traffic(self._instructions, plan(self._instructions), wanted, plan)

    def _written(self) -> list[Value]:
        return [x for op in self.whole.writes for x in self.write(op).inputs]

    def _place(self, variable: Any, read: Instruction, seed: int) -> Storage:
        # Two graphs may share a variable under other names, as long as they split it alike.
        dims = tuple(dim._replace(name="") for dim in read.output.dims)
        devices = self.impl.stage_devices[read.place]
        distribution = Distribution(dims, self._layout.mesh, devices, variable.slice_dtype)
        return _master(variable).place(distribution, seed)

    def new_run(self, outer: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Run:
        return Run(self._executor, self.schedule, self._storages, outer)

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

    def traffic(self, values: Sequence[Value]) -> list[Collective]:
        wanted = self.provide(values, alone=True)
        return traffic(self._instructions, self.schedule, wanted, self._executor.schedule)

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
        return instruction

    def step(
        self, run: Run, assignments: Sequence[Any], fetches: Sequence[Any], alone: bool
    ) -> tuple[Any, Any, list[Tensor]]:
        """Emits one atomic step. Returns its two barriers and the fetched tensors."""
        writes = list(dict.fromkeys(map(self.write, assignments)))
        values = [self.value(x) for x in fetches]
        # A write that something waits for through `mtf.depend` is a step of the schedule already.
        awaited = {x for instruction in self.local.instructions for x in instruction.inputs}
        own = [write for write in writes if write.output not in awaited]
        tokens = [write.output for write in writes if write.output in awaited]
        wanted = [*(x for write in own for x in write.inputs), *tokens, *values]
        provided = dict(zip(wanted, self.provide(wanted, alone)))
        own = [replace(write, inputs=tuple(provided[x] for x in write.inputs)) for write in own]
        slices = run.slices([provided[x] for x in wanted])
        fetched = slices[len(slices) - len(values) :]
        return (*run.commit(own, slices), [run.join(x, parts) for x, parts in zip(values, fetched)])


def _master(variable: Any) -> SlicedVariable:
    master = variable.get_master()
    if not isinstance(master, SlicedVariable):
        raise UserError(
            f"Variable {variable.name!r} was not made as a mesh variable. Import mtf from "
            "meshipu before building the model, and let custom getters return the variable."
        )
    return master
