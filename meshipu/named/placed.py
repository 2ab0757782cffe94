"""The part of a graph that lies on one mesh, from its translation to its TensorFlow ops."""

import warnings
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends import Devices, Execution
from meshipu.cost.traffic import Collective
from meshipu.errors import LayoutWarning, UserError
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.named import hosts
from meshipu.named.compiled import Compiled
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.passes.options import Context, Options
from meshipu.runtime import control_flow
from meshipu.runtime.functions import Slices, Tensor
from meshipu.runtime.storage import Distribution, Storage
from meshipu.runtime.variables import SlicedVariable


class PlacedProgram:
    """A compiled program whose variables have their devices.

    Attributes:
        execution: The run that exported tensors and lowered assignments share.
    """

    def __init__(
        self, graph: Any, operations: Sequence[Any], impl: MeshImpl, seed: int, options: Options
    ) -> None:
        hosts.follow_earlier(impl)
        self.impl, places = impl, impl.stage_devices
        translation = Translation(graph, operations, impl, TABLE)
        self.whole = whole = translation.finish(list(translation.values))
        # Another graph that shares a variable may have cut the model elsewhere.
        held = {x: _master(v).storage.distribution.devices for v, x in whole.variables.items()}
        homes = {x: places.index(devices) for x, devices in held.items() if devices in places}
        self.compiled = compiled = Compiled(whole, Context(impl.plan, options, homes), impl.backend)
        overlaps = len(places) > 1 and options.micro_batches > 1
        if whole.assignments and options.schedule != Options.schedule and not overlaps:
            message = (
                f"The schedule {options.schedule!r} has no effect: it orders several micro-batches "
                "over several stages. Add a `stage` axis and micro_batches, or drop it."
            )
            warnings.warn(message, LayoutWarning, stacklevel=2)
        training = compiled.training()
        hosts.keep_busiest_inside(impl, lambda: impl.backend.plan(compiled.local).traffic(training))
        storages = {x: self._place(v, compiled.reads[v], seed) for v, x in whole.variables.items()}
        devices = Devices([x for stage in impl.stage_devices for x in stage], impl.transport)
        trains = any(variable.trainable for op in whole.assignments for variable in op.variables)
        symbols = {**whole.symbols, **storages}
        self.executable = impl.backend.load(compiled.local, devices, symbols, seed, trains)
        self.executable.plan.prepare(training)
        self.execution = self.executable.start()

    @property
    def draws(self) -> bool:
        """Whether it has random numbers."""
        return any(isinstance(x.op, ops.Key) for x in self.whole.program.instructions)

    def traffic(self, assignments: Sequence[Any], tensors: Sequence[Any]) -> list[Collective]:
        request = self.compiled.request(assignments, tensors, alone=True)
        return self.executable.plan.traffic(request.program)

    def slices(self, tensor: Any) -> Slices:
        """Those of an mtf tensor, as the rules lay it out."""
        request = self.compiled.request([], [tensor], alone=False)
        (slices,) = self.execution.slices(request.program)
        for each in slices:
            each.set_shape(request.fetched[0].shape)
        return slices

    def export(self, tensors: Sequence[Any]) -> list[Tensor]:
        request = self.compiled.request([], tensors, alone=False)
        slices = self.execution.slices(request.program)
        return list(map(self.execution.whole, request.fetched, slices))

    def step(
        self,
        execution: Execution,
        assignments: Sequence[Any],
        fetches: Sequence[Any],
        alone: bool,
        extras: Sequence[Any] = (),
        due: Tensor = None,
    ) -> tuple[Any, Any, list[Tensor]]:
        """Emits one atomic step. Returns its two barriers and the fetched tensors.

        Those end with the `extras`, whose own work lies in a branch, taken if they are `due`.
        """
        program, writes, fetched = self.compiled.request(assignments, [*fetches, *extras], alone)
        later = fetched[len(fetches) :]
        slices = execution.slices(program.with_results(program.results[: -len(later) or None]))
        barriers = execution.commit(writes, slices)
        values = list(map(execution.whole, fetched, slices[len(slices) - len(fetches) :]))

        def compute() -> list[Tensor]:
            return list(map(execution.whole, later, execution.slices(program.with_results(later))))

        def skip() -> list[Tensor]:
            return [tf.zeros(x.shape.to_integer_list, x.dtype) for x in extras]

        return *barriers, values + (control_flow.cond(due, compute, skip) if extras else [])

    def _place(self, variable: Any, read: Instruction, seed: int) -> Storage:
        # Two graphs may share a variable under other names, as long as they split it alike.
        dims = tuple(dim._replace(name="") for dim in read.output.dims)
        mesh, devices = self.impl.plan.mesh.of_one_stage, self.impl.stage_devices[read.place]
        kind = self.impl.backend.storage
        distribution = Distribution(dims, mesh, devices, variable.slice_dtype, kind)
        return _master(variable).place(distribution, seed)


def _master(variable: Any) -> SlicedVariable:
    master = variable.get_master()
    if not isinstance(master, SlicedVariable):
        raise UserError(
            f"Variable {variable.name!r} was not made as a mesh variable. Import mtf from "
            "meshipu before building the model, and let custom getters return the variable."
        )
    return master
