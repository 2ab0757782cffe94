"""The one executor: places the steps of a schedule on the devices of a mesh."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.kernels import has_onednn
from meshipu.compat.variables import read_all
from meshipu.engine.kernels import constant
from meshipu.engine.stages import Stages, scope_name
from meshipu.plan.layout import Mesh
from meshipu.plan.program import COLLECTIVES, Block, Instruction, Value
from meshipu.plan.schedule import Port, Schedule, Step, steps_for
from meshipu.runtime import slicing
from meshipu.runtime.collectives import Collectives, Transport
from meshipu.runtime.functions import DeviceFunction, Slices, Tensor
from meshipu.runtime.random import RunCounter
from meshipu.runtime.storage import Storage


class Executor:
    """What all runs of programs on one mesh share: devices, traced stages and random state.

    Only a program that `trains` names oneDNN's kernels. Any other may be exported, to be served
    by a TensorFlow that lacks them.
    """

    def __init__(
        self, mesh: Mesh, devices: Sequence[str], transport: Transport, seed: int, trains: bool
    ) -> None:
        self.mesh, self.devices, self._seed = mesh, devices, seed
        cpus = {device for device in devices if ":CPU:" in device}
        self.stages = Stages(onednn=trains and cpus == set(devices) and has_onednn())
        self.collectives = Collectives(mesh, devices, transport)
        self._counters: dict[str, RunCounter] = {}
        # Each device compiles for itself. Far more CPU devices than cores only imitate a mesh,
        # and would spend longer compiling than they could gain.
        self._compile_blocks = len(cpus) <= max(4, os.cpu_count() or 1)

    def schedule(self, program: Sequence[Instruction]) -> Schedule:
        return Schedule(program, self._compile_blocks)

    def counter(self, purpose: str) -> RunCounter:
        if purpose not in self._counters:
            self._counters[purpose] = RunCounter(self._seed, purpose, self.devices[0])
        return self._counters[purpose]

    def call(self, function: DeviceFunction, arguments: Sequence[Slices]) -> list[Slices]:
        """Calls a function on every device, and returns the slices of each of its results."""
        results = [
            function(device, [slices[number] for slices in arguments])
            for number, device in enumerate(self.devices)
        ]
        return list(zip(*results))

    def write(
        self, number: int, updates: Sequence[tuple[Storage, Any, Slices]]
    ) -> Sequence[Tensor]:
        """Applies the updates, each a storage, a mode and values, to one device's own slices."""
        own = [update for update in updates if number in update[0].owners]
        if not own:
            return []
        targets = tuple((storage, mode) for storage, mode, _ in own)
        handles = [storage.handles[number] for storage in dict.fromkeys(s for s, _ in targets)]
        values = [slices[number] for _, _, slices in own]
        return self.stages.write(targets)(self.devices[number], [*handles, *values])


class Run:
    """One execution of a schedule. It emits each step at most once, when it is first needed.

    Args:
        executor: The mesh to run on.
        schedule: The program.
        storages: The slices of each variable that the program names.
        outer: Gives the tensor to use here in place of one from the surrounding graph.
        given: The slices of the values that the program takes from an enclosing loop.
    """

    def __init__(
        self,
        executor: Executor,
        schedule: Schedule,
        storages: Mapping[Any, Storage],
        outer: Callable[[Tensor], Tensor],
        given: Mapping[Value, Slices] | None = None,
    ) -> None:
        self._executor, self._schedule, self._storages = executor, schedule, storages
        self._outer, self._given = outer, dict(given or {})
        self._results: dict[Step, Sequence[Slices]] = {}
        self._count_training_run: Callable[[], Any] = tf.no_op

    def slices(self, values: Sequence[Value]) -> list[Slices]:
        """Emits all that `values` need, and returns their slices."""
        return self._emit(self._schedule.provide(values))

    def join(self, value: Value, slices: Slices) -> Tensor:
        """The whole tensor. Of the copies of a slice, the first device's is used."""
        parts = slicing.parts_of(value.dims, self._executor.mesh)
        return slicing.join(dict(reversed(list(zip(parts, slices)))), value.dims)

    def commit(self, writes: Sequence[Instruction], inputs: Sequence[Slices]) -> tuple[Any, Any]:
        """Carries out `write` instructions as one: nothing is written until all is ready.

        Args:
            writes: The instructions.
            inputs: The slices of all their inputs, in order, then of anything else to wait for.

        Returns:
            The op that the writes wait for, and the op that waits for them.
        """
        remaining, updates = iter(inputs), []
        for write in writes:
            own = [next(remaining) for _ in write.inputs]
            for (variable, mode), slices in zip(write.attrs["targets"], own):
                updates.append((self._storages[variable], mode, slices))
        # One op on each device reads everything, so waiting for one of its results is enough.
        reads = self._emit([Port(self._schedule.reads, 0)]) if updates else []
        ready = _barrier([*inputs, *reads], "ready")
        with tf.control_dependencies([ready] if ready else []):
            done = [
                self._executor.write(number, updates) for number in range(self._executor.mesh.size)
            ]
            counted = [self._count_training_run()] if self._draws_for(writes) else []
        return ready, _barrier([[ready], *done, counted], "written")

    def _draws_for(self, writes: Sequence[Instruction]) -> bool:
        """Whether the writes depend on training's random numbers."""
        steps = steps_for(self._schedule.provide([x for write in writes for x in write.inputs]))
        return any(step.instruction.attrs.get("purpose") == "training" for step in steps)

    def _emit(self, ports: Sequence[Port | Value]) -> list[Slices]:
        for step in steps_for(ports):
            if step not in self._results:
                instruction, inputs = step.instruction, [self._lookup(feed) for feed in step.feeds]
                with tf.name_scope(scope_name(instruction)):
                    if instruction.kind in COLLECTIVES:
                        self._results[step] = self._executor.collectives.emit(instruction, inputs)
                    else:
                        self._results[step] = getattr(self, f"_emit_{instruction.kind}")(
                            instruction, inputs
                        )
        return [self._lookup(port) for port in ports]

    def _lookup(self, feed: Port | Value) -> Slices:
        if isinstance(feed, Port):
            return self._results[feed.step][feed.output]
        return self._given[feed] if feed.literal is None else self._everywhere(constant(feed))

    def _everywhere(self, tensor: Tensor) -> Slices:
        return [tensor] * self._executor.mesh.size

    def _emit_stage(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        function = self._executor.stages.compute(instruction)
        captures = [self._everywhere(self._outer(tensor)) for tensor in function.captures]
        return self._executor.call(function, [*inputs, *captures])

    def _emit_input(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        dims, whole = instruction.output.dims, self._outer(instruction.attrs["tensor"])
        shape = [dim.size for dim in dims]
        if not instruction.attrs["tensor"].shape.is_fully_defined():
            whole = tf.ensure_shape(whole, shape)
        parts = slicing.parts_of(dims, self._executor.mesh)
        slices = {part: slicing.cut(whole, dims, part) for part in dict.fromkeys(parts)}
        return [[slices[part] for part in parts]]

    def _emit_coordinate(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        mesh, axis = self._executor.mesh, instruction.attrs["axis"]
        numbers = [tf.constant(number) for number in range(mesh.sizes[axis])]
        return [[numbers[position[axis]] for position in mesh.coordinates]]

    def _emit_key(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        """Training runs are counted when they write, so that no other fetch disturbs them."""
        purpose, step = instruction.attrs["purpose"], instruction.attrs["step"]
        key, count = self._executor.counter(purpose).key(self._outer(step))
        if purpose == "training":
            self._count_training_run = count
        else:
            with tf.control_dependencies([count()]):
                key = tf.identity(key)
        return [self._everywhere(key)]

    def _emit_read(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        storages = [self._storages[variable] for variable in instruction.attrs["variables"]]
        dtypes = [storage.dtype for storage in storages]
        values = [
            read_all([storage.handles[number] for storage in storages], dtypes, device)
            for number, device in enumerate(self._executor.devices)
        ]
        return list(zip(*values))

    def _emit_write(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        with tf.control_dependencies([self.commit([instruction], inputs)[1]]):
            return [self._everywhere(tf.constant(True))]

    def _emit_after(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        with tf.control_dependencies([_barrier(inputs[1:], "after")]):
            return [self._copies(inputs[0])]

    def _emit_print(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        attrs, shown = instruction.attrs, [slices[0] for slices in inputs[1:]]
        printed = tf.Print(0, shown, attrs["message"], **dict(attrs["options"]))
        return self._emit_after(instruction, [inputs[0], [printed]])

    def _emit_foreign(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        for value, slices in zip(instruction.inputs, inputs):
            for tensor in slices:
                tensor.set_shape(value.shape)
        outputs = instruction.attrs["function"](instruction, inputs)
        return [[self._outer(tensor) for tensor in slices] for slices in outputs]

    def _emit_loop(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        """One loop for all devices: a loop of its own on each would hang at a collective."""
        condition, body = instruction.attrs["condition"], instruction.attrs["body"]
        count, size = len(body.parameters), self._executor.mesh.size
        captures = dict(zip(instruction.inputs[count:], inputs[count:]))

        def evaluate(block: Block, flat: Sequence[Tensor]) -> list[Slices]:
            given = {**captures, **dict(zip(block.parameters, _regroup(flat, size)))}
            schedule = self._executor.schedule(block.instructions)
            return Run(self._executor, schedule, {}, self._outer, given).slices(block.results)

        initial = [tensor for slices in inputs[:count] for tensor in slices]
        final = tf.while_loop(
            lambda *flat: tf.reshape(evaluate(condition, flat)[0][0], []),
            lambda *flat: [tensor for slices in evaluate(body, flat) for tensor in slices],
            initial,
            shape_invariants=[tf.TensorShape(None)] * len(initial),
            return_same_structure=True,
            **{**dict(instruction.attrs["options"]), "parallel_iterations": 1},
        )
        return _regroup(final, size)

    def _copies(self, slices: Slices) -> Slices:
        copies = []
        for device, tensor in zip(self._executor.devices, slices):
            with tf.device(device):
                copies.append(tf.identity(tensor))
        return copies


def _regroup(flat: Sequence[Tensor], size: int) -> list[Slices]:
    return [flat[start : start + size] for start in range(0, len(flat), size)]


def _barrier(groups: Iterable[Iterable[Any]], name: str) -> Any:
    """An op that runs once all the tensors and ops in `groups` have."""
    if tf.executing_eagerly():
        return None
    members = (x if isinstance(x, tf.Operation) else x.op for group in groups for x in group)
    with tf.control_dependencies(list(dict.fromkeys(members))):
        return tf.no_op(name)
