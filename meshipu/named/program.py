"""The part of a graph that lies on one mesh, from its translation to its TensorFlow ops."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from meshipu.engine.executor import Executor, Run
from meshipu.errors import LayoutWarning, UserError
from meshipu.named import hosts, pipelines
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.mesh_plan import MeshPlan
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.plan.passes import Pipelining
from meshipu.plan.program import Instruction, Value
from meshipu.plan.rewrites import Rewrites
from meshipu.plan.schedule import Schedule
from meshipu.plan.traffic import Collective, traffic
from meshipu.runtime.functions import Tensor
from meshipu.runtime.storage import Distribution, Storage
from meshipu.runtime.variables import SlicedVariable


class MeshProgram(MeshPlan):
    """A plan whose variables have their places, and whose steps can be emitted."""

    def __init__(
        self, graph: Any, operations: Sequence[Any], impl: MeshImpl, seed: int, options: Pipelining
    ) -> None:
        hosts.follow_earlier(impl)
        self.impl, places = impl, impl.stage_devices
        whole = Translation(graph, impl, TABLE)
        whole.add(operations)
        # Another graph that shares a variable may have cut the model elsewhere.
        held = {v: _master(v).storage.distribution.devices for v in whole.stored}
        homes = {v: places.index(devices) for v, devices in held.items() if devices in places}
        outline = functools.partial(pipelines.outline_of, graph, operations)
        super().__init__(whole, outline, impl.plan, options, homes)
        overlaps = len(places) > 1 and options.micro_batches > 1
        if whole.writes and options.schedule != Pipelining.schedule and not overlaps:
            message = (
                f"The schedule {options.schedule!r} has no effect: it orders several micro-batches "
                "over several stages. Add a `stage` axis and micro_batches, or drop it."
            )
            warnings.warn(message, LayoutWarning, stacklevel=2)
        hosts.keep_busiest_inside(impl, self._training_traffic)
        self._storages = {v: self._place(v, self.reads[v], seed) for v in whole.stored}
        devices = [device for stage in impl.stage_devices for device in stage]
        trains = any(variable.trainable for op in whole.writes for variable in op.variables)
        self._executor = Executor(self._layout.mesh, devices, impl.transport, seed, trains)
        self.schedule = self.scheduled(self._executor.schedule)
        self.run = self.new_run()

    def _training_traffic(self) -> list[Collective]:
        plan = functools.partial(Schedule, rewrites=Rewrites())
        wanted = self.provide(self._written(), alone=False)
        return traffic(self.instructions, plan(self.instructions), wanted, plan)

    def _place(self, variable: Any, read: Instruction, seed: int) -> Storage:
        # Two graphs may share a variable under other names, as long as they split it alike.
        dims = tuple(dim._replace(name="") for dim in read.output.dims)
        devices = self.impl.stage_devices[read.place]
        distribution = Distribution(dims, self._layout.mesh, devices, variable.slice_dtype)
        return _master(variable).place(distribution, seed)

    def new_run(self, outer: Callable[[Tensor], Tensor] = lambda tensor: tensor) -> Run:
        return Run(self._executor, self.schedule, self._storages, outer)

    def traffic(self, values: Sequence[Value]) -> list[Collective]:
        wanted = self.provide(values, alone=True)
        return traffic(self.instructions, self.schedule, wanted, self._executor.schedule)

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
