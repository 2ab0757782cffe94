"""The part of a graph that lies on one mesh, from its translation to its TensorFlow ops."""

from collections.abc import Callable, Sequence
from typing import Any

from meshipu.engine.executor import Executor, Run
from meshipu.errors import UserError
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation, dims_of
from meshipu.plan.program import Instruction, Value
from meshipu.plan.rules import partition
from meshipu.plan.sharding import place
from meshipu.runtime.functions import Tensor
from meshipu.runtime.storage import Distribution, Storage
from meshipu.runtime.variables import SlicedVariable


class MeshProgram:
    """Translates and partitions operations once, and places their variables."""

    def __init__(self, graph: Any, operations: Sequence[Any], impl: MeshImpl, seed: int) -> None:
        self.impl = impl
        self.whole = Translation(graph, impl, TABLE)
        self.whole.add(operations)
        self.local = partition(self.whole.instructions, impl.plan)
        self._storages = {variable: self._place(variable, seed) for variable in self.whole.stored}
        self._executor = Executor(
            impl.plan.mesh, impl.devices, impl.transport, seed, trains=bool(self.whole.writes)
        )
        self.schedule = self._executor.schedule(self.local.instructions)
        self.run = self.new_run()
        # Planning the whole step first lets the forward pass hand on what the backward pass needs.
        writes = [self.write(op) for op in self.whole.writes]
        self.schedule.provide([x for write in writes for x in write.inputs])

    def _place(self, variable: Any, seed: int) -> Storage:
        master = variable.get_master()
        if not isinstance(master, SlicedVariable):
            raise UserError(
                f"Variable {variable.name!r} was not made as a mesh variable. Import mtf from "
                "meshipu before building the model, and let custom getters return the variable."
            )
        # Two graphs may share a variable under other names, as long as they split it alike.
        dims = tuple(
            dim._replace(name="") for dim in place(self.impl.plan, dims_of(variable)).values()
        )
        devices = tuple(self.impl.devices)
        return master.place(
            Distribution(dims, self.impl.plan.mesh, devices, variable.slice_dtype), seed
        )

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
        dims = tuple(place(self.impl.plan, dims_of(tensor)).values())
        return self.local.arrange(self.local.fetch(self.whole.values[tensor]), dims)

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
        self, run: Run, assignments: Sequence[Any], fetches: Sequence[Any]
    ) -> tuple[Any, Any, list[Tensor]]:
        """Emits one atomic step. Returns its two barriers and the fetched tensors."""
        writes = list(dict.fromkeys(map(self.write, assignments)))
        values = [self.value(x) for x in fetches]
        # A write that something waits for through `mtf.depend` is a step of the schedule already.
        awaited = {x for instruction in self.local.instructions for x in instruction.inputs}
        own = [write for write in writes if write.output not in awaited]
        tokens = [write.output for write in writes if write.output in awaited]
        slices = run.slices([*(x for write in own for x in write.inputs), *tokens, *values])
        fetched = slices[len(slices) - len(values) :]
        return (*run.commit(own, slices), [run.join(x, parts) for x, parts in zip(values, fetched)])
