"""The one executor: places the steps of a schedule on the devices of a mesh."""

import collections
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.kernels import has_onednn
from meshipu.compat.variables import read_all
from meshipu.engine.control import emit_cond, emit_loop, flatten
from meshipu.engine.kernels import constant
from meshipu.engine.pipeline import emit_pipeline
from meshipu.engine.products import Products
from meshipu.engine.stages import Stages, data, scope_name
from meshipu.engine.writes import writer
from meshipu.plan.layout import Mesh
from meshipu.plan.program import COLLECTIVES, Block, Instruction, Value
from meshipu.plan.rewrites import Rewrites, enabled, usable_cores
from meshipu.plan.row_writes import Rows
from meshipu.plan.schedule import Port, Schedule, Step, steps_for
from meshipu.runtime import slicing
from meshipu.runtime.collectives import Collectives, Transport
from meshipu.runtime.control_flow import barrier
from meshipu.runtime.devices import is_remote, task_of
from meshipu.runtime.functions import Slices, Tensor, spec
from meshipu.runtime.random import RunCounter
from meshipu.runtime.storage import Storage

# A call takes as long as dozens of small ops. So a stage of plain ops is copied into the graph if
# all devices' copies together have no more than this many, which are quickly built.
_FEW_OPS = 256


class Executor:
    """What all runs of programs on one mesh share: devices, traced stages and random state.

    `devices` holds those of one copy of the mesh, or of several *places* one after another. Only
    a program that `trains` names oneDNN's kernels. Any other may be exported, to be served by
    a TensorFlow that lacks them.
    """

    def __init__(
        self, mesh: Mesh, devices: Sequence[str], transport: Transport, seed: int, trains: bool
    ) -> None:
        self.mesh, self.devices, self._seed = mesh, devices, seed
        self.places = [devices[i : i + mesh.size] for i in range(0, len(devices), mesh.size)]
        self._rewrites = _rewrites_for(mesh, devices)
        on_cpus = enabled() and all(":CPU:" in device for device in devices)
        self.stages = Stages(
            Products(on_cpus and self._rewrites.fuse, on_cpus and trains and has_onednn())
        )
        self.collectives = [Collectives(mesh, place, transport) for place in self.places]
        self._writers = functools.cache(writer)
        self._counters: dict[str, RunCounter] = {}

    def schedule(self, program: Sequence[Instruction]) -> Schedule:
        return Schedule(program, self._rewrites)

    def counter(self, purpose: str) -> RunCounter:
        if purpose not in self._counters:
            self._counters[purpose] = RunCounter(self._seed, purpose, self.devices[0])
        return self._counters[purpose]

    def member(self, number: int) -> "Executor":
        """An executor for one device of each place, for programs that have no collectives."""
        member = copy.copy(self)
        member.mesh, member.collectives = Mesh(), []
        member.places = [place[number : number + 1] for place in self.places]
        return member

    def write(
        self, number: int, updates: Sequence[tuple[Storage, Any, Sequence[Slices]]]
    ) -> Sequence[Tensor]:
        """Applies the updates, each a storage, a mode and inputs, to one device's own slices.

        Each storage is written at its own place.
        """
        by_device = collections.defaultdict(list)
        for update in updates:
            if number in update[0].owners:
                by_device[update[0].distribution.devices[number]].append(update)
        done: list[Tensor] = []
        for device, own in by_device.items():
            targets = tuple((storage, mode) for storage, mode, _ in own)
            handles = [storage.handles[number] for storage in dict.fromkeys(s for s, _ in targets)]
            values = [slices[number] for _, _, inputs in own for slices in inputs]
            done += self._writers(targets)(device, [*handles, *values])
        return done


def _rewrites_for(mesh: Mesh, devices: Sequence[str]) -> Rewrites:
    cpus = [device for device in set(devices) if ":CPU:" in device]
    if not cpus:
        return Rewrites.for_accelerators()
    crowd = max(collections.Counter(map(task_of, cpus)).values())
    rewrites = Rewrites.for_cpus(crowd, mesh.size, usable_cores())
    # A worker's kernels keep their threads.
    return rewrites._replace(lanes=1) if any(map(is_remote, cpus)) else rewrites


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
            own = iter([next(remaining) for _ in write.inputs])
            for variable, mode in write.attrs["targets"]:
                taken = [next(own) for _ in range(2 if isinstance(mode, Rows) else 1)]
                updates.append((self._storages[variable], mode, taken))
        # One op on each device reads everything, so waiting for one of its results is enough.
        firsts = [Port(self._schedule.reads, own[0]) for own in self._reads_by_place().values()]
        reads = self._emit(firsts) if updates else []
        ready = barrier([*inputs, *reads], "ready")
        with tf.control_dependencies([ready] if ready else []):
            done = [
                self._executor.write(number, updates) for number in range(self._executor.mesh.size)
            ]
            counted = [self._count_training_run()] if self._draws_for(writes) else []
        return ready, barrier([[ready], *done, counted], "written")

    def _reads_by_place(self) -> dict[tuple[str, ...], list[int]]:
        """The positions of the variables that each group of devices holds."""
        positions = collections.defaultdict(list)
        for position, variable in enumerate(self._schedule.reads.instruction.attrs["variables"]):
            positions[self._storages[variable].distribution.devices].append(position)
        return positions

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
                        emit = self._executor.collectives[instruction.place].emit
                    else:
                        emit = getattr(self, f"_emit_{instruction.kind}")
                    self._results[step] = emit(instruction, inputs)
        return [self._lookup(port) for port in ports]

    def _lookup(self, feed: Port | Value) -> Slices:
        if isinstance(feed, Port):
            return self._results[feed.step][feed.output]
        return self._given[feed] if feed.literal is None else self._everywhere(constant(feed))

    def _everywhere(self, tensor: Tensor) -> Slices:
        return [tensor] * self._executor.mesh.size

    def _emit_stage(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        stages, body = self._executor.stages, instruction.attrs["body"]
        given = dict(zip(instruction.inputs, inputs))
        arguments = [given.pop(x) for x in data(instruction.inputs)]
        function = None
        is_short = len(body) * self._executor.mesh.size <= _FEW_OPS
        if not is_short or any(member.kind != "op" for member in body):
            function = stages.compute(instruction)
            arguments += [self._everywhere(self._outer(tensor)) for tensor in function.captures]
        results = []
        for number, device in enumerate(self._executor.places[instruction.place]):
            own = [slices[number] for slices in arguments]
            with tf.control_dependencies([tokens[number] for tokens in given.values()]):
                if function:
                    results.append(function(device, own))
                else:
                    with tf.device(device):
                        results.append(stages.evaluate(instruction, own, device))
        slices = list(zip(*results))
        made = dict(zip(data(instruction.outputs), slices))
        return [made.get(x) or slices[-1] for x in instruction.outputs]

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
        slices: dict[int, Slices] = {}
        for devices, positions in self._reads_by_place().items():
            own = [storages[position] for position in positions]
            values = [
                read_all([x.handles[number] for x in own], [x.dtype for x in own], device)
                for number, device in enumerate(devices)
            ]
            slices.update(zip(positions, zip(*values)))
        return [slices[position] for position in range(len(storages))]

    def _emit_write(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        with tf.control_dependencies([self.commit([instruction], inputs)[1]]):
            return [self._everywhere(tf.constant(True))]

    def _emit_after(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        """Passes on as many inputs as there are outputs, once the other inputs exist."""
        count, copies = len(instruction.outputs), []
        with tf.control_dependencies([barrier(inputs[count:], "after")]):
            for device, *own in zip(self._executor.places[instruction.place], *inputs[:count]):
                with tf.device(device):
                    copies.append([tf.identity(tensor) for tensor in own])
        return list(zip(*copies))

    def _emit_check(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        """Devices that were handed the same slice share its check."""
        enforce = functools.cache(lambda x: instruction.attrs["allowed"].enforce(x.deref()))
        return [[enforce(x.ref()) for x in inputs[0]]]

    def _emit_print(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        attrs, shown = instruction.attrs, [slices[0] for slices in inputs[1:]]
        printed = tf.Print(0, shown, attrs["message"], **dict(attrs["options"]))
        return self._emit_after(instruction, [inputs[0], [printed]])

    def _emit_foreign(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        for value, slices in zip(instruction.inputs, inputs):
            for tensor in slices:
                tensor.set_shape(spec(value).shape)
        outputs = instruction.attrs["function"](instruction, inputs)
        return [[self._outer(tensor) for tensor in slices] for slices in outputs]

    def _emit_loop(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        return self._control(emit_loop, instruction, inputs)

    def _emit_cond(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        return self._control(emit_cond, instruction, inputs)

    def _emit_pipeline(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        evaluate = functools.partial(self._evaluate, self._executor)
        return emit_pipeline(instruction, inputs, evaluate, self._executor.places)

    def _control(
        self, emit: Callable[..., list[Slices]], instruction: Instruction, inputs: list[Slices]
    ) -> list[Slices]:
        """The first device decides for all, unless the devices never meet and go `apart`."""
        if not instruction.attrs.get("apart"):
            return emit(instruction, inputs, functools.partial(self._evaluate, self._executor))
        results = [
            emit(
                instruction,
                [slices[number : number + 1] for slices in inputs],
                functools.partial(self._evaluate, self._executor.member(number)),
            )
            for number in range(self._executor.mesh.size)
        ]
        return [flatten(parts) for parts in zip(*results)]

    def _evaluate(
        self, executor: Executor, block: Block, given: Mapping[Value, Slices]
    ) -> list[Slices]:
        schedule = executor.schedule(block.instructions)
        return Run(executor, schedule, {}, self._outer, given).slices(block.results)
