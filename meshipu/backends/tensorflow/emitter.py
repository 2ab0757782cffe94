"""One run of a program: adds the ops of its steps to the graph, for every device."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, assert_never

import tensorflow.compat.v1 as tf

from meshipu.backends.tensorflow.collectives import Collectives
from meshipu.backends.tensorflow.control import emit_cond, emit_loop, flatten
from meshipu.backends.tensorflow.functions import Functions, data, scope_name
from meshipu.backends.tensorflow.kernels import constant
from meshipu.backends.tensorflow.pipeline import emit_pipeline
from meshipu.backends.tensorflow.printing import emit_print
from meshipu.backends.tensorflow.schedule import Port, Schedule, Step, steps_for
from meshipu.backends.tensorflow.writes import Update
from meshipu.compat.internals.variables import read_all
from meshipu.ir import ops
from meshipu.ir.instruction import Block, Instruction, InvalidProgram
from meshipu.ir.layout import Mesh, parts_of
from meshipu.ir.program import Program
from meshipu.ir.types import Symbol, Value
from meshipu.runtime import gpus, refusal, slicing
from meshipu.runtime.control_flow import barrier
from meshipu.runtime.functions import DeviceFunction, Slices, Tensor, spec
from meshipu.runtime.random import RunCounter

# A call takes as long as dozens of small ops. So a function of TensorFlow's own ops is copied into
# the graph if all devices' copies together have no more than this many, which are quickly built.
_FEW_OPS = 256


class Machine(NamedTuple):
    """The devices of a program, and what its runs share.

    Attributes:
        places: The devices of each copy of the mesh, with its `collectives` at the same position.
        writer: Gives the function that carries out some updates.
        counter: Gives the source of training's random keys, or of the others.
    """

    mesh: Mesh
    places: Sequence[Sequence[str]]
    symbols: Mapping[Symbol, Any]
    functions: Functions
    collectives: Sequence[Collectives]
    writer: Callable[[tuple[Update, ...]], DeviceFunction]
    counter: Callable[[bool], RunCounter]

    def member(self, number: int) -> "Machine":
        """One device of each place, for a block that has no collectives."""
        places = [place[number : number + 1] for place in self.places]
        return self._replace(mesh=Mesh(), places=places, collectives=())


class Emitter:
    """An `Execution`. It emits each step at most once, when that is first needed."""

    def __init__(
        self,
        machine: Machine,
        schedule: Schedule,
        outer: Callable[[Tensor], Tensor],
        given: Mapping[Value, Slices],
    ) -> None:
        self._machine, self._schedule, self._symbols = machine, schedule, machine.symbols
        self._outer, self._given = outer, given
        self._results: dict[Step, Sequence[Slices]] = {}
        self._count_training_run: Callable[[], Any] = tf.no_op
        self._shared_bytes = collections.Counter[int]()

    def slices(self, request: Program) -> list[Slices]:
        return self._emit(self._schedule.provide(request))

    def whole(self, value: Value, slices: Slices) -> Tensor:
        """Of the copies of a slice, the first device's is used."""
        parts = parts_of(value.dims, self._machine.mesh)
        return slicing.join(dict(reversed(list(zip(parts, slices)))), value.dims)

    def commit(self, writes: Sequence[Instruction], inputs: Sequence[Slices]) -> tuple[Any, Any]:
        remaining, updates = iter(inputs), []
        for write in writes:
            assert isinstance(write.op, ops.Write)
            for variable, mode, by_rows in write.op.targets:
                how = self._symbols[mode] if isinstance(mode, Symbol) else mode
                taken = [next(remaining) for _ in range(1 + by_rows)]
                updates.append((Update(self._symbols[variable], how, by_rows), taken))
        # One op on each device reads everything, so waiting for one of its results is enough.
        firsts = [Port(self._schedule.reads, own[0]) for own in self._reads_by_place().values()]
        reads = self._emit(firsts) if updates else []
        ready = barrier([*inputs, *reads], "ready")
        with tf.control_dependencies([ready] if ready else []):
            done = [self._write(number, updates) for number in range(self._machine.mesh.size)]
            counted = [self._count_training_run()] if self._draws_for(writes) else []
        return ready, barrier([[ready], *done, counted], "written")

    def _write(self, number: int, updates: Sequence[tuple[Update, list[Slices]]]) -> list[Tensor]:
        """Applies the updates to one device's own slices, each at its variable's place."""
        by_device = collections.defaultdict(list)
        for update, inputs in updates:
            if number in update.storage.owners:
                by_device[update.storage.distribution.devices[number]].append((update, inputs))
        done: list[Tensor] = []
        for device, own in by_device.items():
            targets = tuple(update for update, _ in own)
            handles = [x.handles[number] for x in dict.fromkeys(y.storage for y in targets)]
            values = [slices[number] for _, inputs in own for slices in inputs]
            done += self._machine.writer(targets)(device, [*handles, *values])
        return done

    def _reads_by_place(self) -> dict[tuple[str, ...], list[int]]:
        """The positions of the variables that each group of devices holds.

        One op's variables must share a device, so those that a GPU leaves to its host go apart.
        """
        positions = collections.defaultdict(list)
        for position, variable in enumerate(self._schedule.variables):
            storage = self._symbols[variable]
            positions[gpus.holders(storage.distribution.devices, storage.dtype)].append(position)
        return positions

    def _draws_for(self, writes: Sequence[Instruction]) -> bool:
        """Whether the writes depend on training's random numbers."""
        steps = steps_for(self._schedule.ports(x for write in writes for x in write.inputs))
        return any(isinstance(x.instruction.op, ops.Key) and x.instruction.op.trains for x in steps)

    def _emit(self, ports: Sequence[Port | Value]) -> list[Slices]:
        for step in steps_for(ports):
            if step not in self._results:
                inputs = [self._lookup(feed) for feed in step.feeds]
                with tf.name_scope(scope_name(step.instruction)):
                    self._results[step] = self._step(step.instruction, inputs)
        return [self._lookup(port) for port in ports]

    def _step(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        op, machine = instruction.op, self._machine
        if isinstance(op, ops.AnyAbstract | ops.AnyKernel):
            raise InvalidProgram(f"A {op.name} is no step.")
        if isinstance(op, ops.AnyCollective):
            return machine.collectives[instruction.place].emit(instruction, op, inputs)
        match op:
            case ops.Function():
                return self._function(instruction, op, inputs)
            case ops.Input():
                return [self._input(instruction.output, self._symbols[op.tensor])]
            case ops.Read():
                return self._read()
            case ops.Coordinate():
                numbers = [tf.constant(number) for number in range(machine.mesh.count(op.axes))]
                return [[numbers[position] for position in machine.mesh.positions(op.axes)]]
            case ops.Key():
                return [self._key(op)]
            case ops.Write():
                with tf.control_dependencies([self.commit([instruction], inputs)[1]]):
                    return [self._everywhere(tf.constant(True))]
            case ops.After():
                return self._after(instruction, self._brought_in(instruction, inputs))
            case ops.CheckRange():
                # Devices that were handed the same slice share its check.
                enforce = functools.cache(lambda x: refusal.enforce(op, x.deref()))
                return [[enforce(x.ref()) for x in inputs[0]]]
            case ops.Print():
                shown = [slices[0] for slices in inputs[1:]]
                printed = emit_print(op, instruction, shown, **self._options(op.options))
                return self._after(instruction, [inputs[0], [printed]])
            case ops.Foreign():
                return self._foreign(instruction, self._symbols[op.function], inputs)
            case ops.Loop():
                emit = functools.partial(emit_loop, op, self._options(op.options), instruction)
                return self._control(emit, op.apart, inputs)
            case ops.Cond():
                return self._control(
                    functools.partial(emit_cond, op, instruction), op.apart, inputs
                )
            case ops.Pipeline():
                evaluate = functools.partial(self._evaluate, machine)
                return emit_pipeline(op, instruction, inputs, evaluate, machine.places)
            case ops.Call() | ops.Fused() | ops.Native() | ops.Tiled():
                raise InvalidProgram(f"A {op.name} belongs in a function.")
            case ops.Attention() | ops.AttentionGradient():
                raise InvalidProgram(f"An {op.name} is the XLA back end's.")
            case _:
                assert_never(op)

    def _lookup(self, feed: Port | Value) -> Slices:
        if isinstance(feed, Port):
            return self._results[feed.step][feed.output]
        return self._given[feed] if feed.literal is None else self._everywhere(constant(feed))

    def _everywhere(self, tensor: Tensor) -> Slices:
        return [tensor] * self._machine.mesh.size

    def _options(self, symbol: Symbol | None) -> Mapping[str, Any]:
        return self._symbols[symbol] if symbol else {}

    def _function(
        self, instruction: Instruction, op: ops.Function, inputs: list[Slices]
    ) -> list[Slices]:
        functions, given = self._machine.functions, dict(zip(instruction.inputs, inputs))
        arguments = [given.pop(x) for x in data(instruction.inputs)]
        function = None
        is_short = len(op.body) * self._machine.mesh.size <= _FEW_OPS
        if not (is_short and all(isinstance(member.op, ops.Native) for member in op.body)):
            function = functions.of(instruction)
            arguments += [self._everywhere(self._outer(tensor)) for tensor in function.captures]
        devices, results = self._machine.places[instruction.place], {}
        for number, team in self._teams(instruction):
            device, own = devices[number], [slices[number] for slices in arguments]
            with tf.control_dependencies([tokens[number] for tokens in given.values()]):
                if function:
                    outputs = function(device, own)
                else:
                    with tf.device(device):
                        outputs = functions.evaluate(instruction, own, device)
            results.update(dict.fromkeys(team, outputs))
        slices = list(zip(*(results[number] for number in range(len(devices)))))
        made = dict(zip(data(instruction.outputs), slices))
        return [made.get(x) or slices[-1] for x in instruction.outputs]

    def _teams(self, step: Instruction) -> list[tuple[int, list[int]]]:
        """Each device that computes a step, with those that get its results."""
        if not (axes := self._schedule.repeats.shared_along(step)):
            return [(number, [number]) for number in range(self._machine.mesh.size)]
        teams = []
        for team in self._machine.collectives[step.place].sites(axes):
            least_busy = min(team, key=self._shared_bytes.__getitem__)
            self._shared_bytes[least_busy] += sum(x.bytes for x in step.outputs)
            teams.append((least_busy, team))
        return teams

    def _input(self, value: Value, tensor: Tensor) -> Slices:
        dims, whole = value.dims, self._outer(tensor)
        if not tensor.shape.is_fully_defined():
            whole = tf.ensure_shape(whole, [dim.size for dim in dims])
        parts = parts_of(dims, self._machine.mesh)
        slices = {part: slicing.cut(whole, dims, part) for part in dict.fromkeys(parts)}
        return [slices[part] for part in parts]

    def _key(self, op: ops.Key) -> Slices:
        """Training runs are counted when they write, so that no other fetch disturbs them."""
        key, count = self._machine.counter(op.trains).key(self._outer(self._symbols[op.step]))
        if op.trains:
            self._count_training_run = count
        else:
            with tf.control_dependencies([count()]):
                key = tf.identity(key)
        return self._everywhere(key)

    def _read(self) -> list[Slices]:
        storages = [self._symbols[variable] for variable in self._schedule.variables]
        slices: dict[int, Slices] = {}
        for devices, positions in self._reads_by_place().items():
            own = [storages[position] for position in positions]
            values = [
                read_all([x.handles[number] for x in own], [x.dtype for x in own], device)
                for number, device in enumerate(devices)
            ]
            slices.update(zip(positions, zip(*values)))
        return [slices[position] for position in range(len(storages))]

    def _brought_in(self, after: Instruction, inputs: list[Slices]) -> list[Slices]:
        """In a loop or a branch, TensorFlow drops a wait for an outer op, so this copies those."""

        def copy(tensor: Tensor) -> Tensor:
            with tf.device(tensor.device):
                return tf.identity(tensor)

        return [
            list(map(copy, slices)) if at >= len(after.outputs) and x in self._given else slices
            for at, (x, slices) in enumerate(zip(after.inputs, inputs))
        ]

    def _after(self, instruction: Instruction, inputs: list[Slices]) -> list[Slices]:
        count, copies = len(instruction.outputs), []
        with tf.control_dependencies([barrier(inputs[count:], "after")]):
            for device, *own in zip(self._machine.places[instruction.place], *inputs[:count]):
                with tf.device(device):
                    copies.append([tf.identity(tensor) for tensor in own])
        return list(zip(*copies))

    def _foreign(
        self, instruction: Instruction, function: Any, inputs: list[Slices]
    ) -> list[Slices]:
        for value, slices in zip(instruction.inputs, inputs):
            for tensor in slices:
                tensor.set_shape(spec(value).shape)
        return [list(map(self._outer, slices)) for slices in function(instruction, inputs)]

    def _control(
        self, emit: Callable[..., list[Slices]], apart: bool, inputs: list[Slices]
    ) -> list[Slices]:
        """The first device decides for all, unless the devices never meet and go `apart`."""
        if not apart:
            return emit(inputs, functools.partial(self._evaluate, self._machine))
        results = [
            emit(
                [slices[number : number + 1] for slices in inputs],
                functools.partial(self._evaluate, self._machine.member(number)),
            )
            for number in range(self._machine.mesh.size)
        ]
        return [flatten(parts) for parts in zip(*results)]

    def _evaluate(
        self, machine: Machine, block: Block, given: Mapping[Value, Slices]
    ) -> list[Slices]:
        schedule = self._schedule.inside(block)
        return Emitter(machine, schedule, self._outer, given).slices(schedule.program)
