"""Runs a program with NumPy. This is the definition of every op: plain, and in no hurry.

A value is one array for each device, and a whole program has one device. An instruction's place,
turn and lane say where and when it runs, so they have no bearing on what it computes.
"""

import collections
import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, assert_never

import numpy as np

from meshipu.ir import ops
from meshipu.ir.instruction import Block, Instruction, expect
from meshipu.ir.interpreter import attention, devices, kernels, random
from meshipu.ir.interpreter.arrays import Array, Slices, typed, zeros
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program, needed
from meshipu.ir.timetable import Task
from meshipu.ir.types import DType, Symbol, Value

Scope = MutableMapping[Value, Slices]

_TOKEN = np.array(True)


class Outcome(NamedTuple):
    """What a run leaves behind. All its arrays are whole.

    Attributes:
        written: The new value of each variable that was written.
        printed: The message and the arrays of each `Print`, in order.
    """

    results: list[Array]
    written: dict[Symbol, Array]
    printed: list[tuple[str, list[Array]]]


def interpret(program: Program, symbols: Mapping[Symbol, Any]) -> Outcome:
    """Runs what the results of a program need, and joins the devices' slices of them.

    Args:
        symbols: The whole array of each input and variable, the global step, and the functions
            that stand in for the host framework's. Each of those returns a list of outputs:

                Call      function(instruction, *arrays), on each device
                Native    function(*arrays), on each device, without the tokens
                Foreign   function(instruction, inputs), once, with all devices' slices

            A target's own mode is `function(old, given)`, and returns the new slice.

    Raises:
        InvalidProgram: It broke a rule that only a run can show. For example, two devices
            disagree about entries that both hold.
    """
    run = Interpreter(program, symbols)
    pairs = zip(program.results, run.slices())
    return Outcome([devices.join(own, x, run.mesh) for x, own in pairs], run.written, run.printed)


class Interpreter:
    """One run of a program. Unlike `interpret`, it shows what each device holds."""

    def __init__(self, program: Program, symbols: Mapping[Symbol, Any]) -> None:
        self._program, self._symbols = program, symbols
        self.mesh = (program.mesh or Mesh()).of_one_stage
        self.written: dict[Symbol, Array] = {}
        self.printed: list[tuple[str, list[Array]]] = []
        self._assignments: set[Symbol] = set()
        self._micro_batch = 0

    def slices(self, *arguments: Slices) -> list[Slices]:
        """Takes the slices of the program's parameters, and returns those of its results."""
        program = self._program
        shared = dict(zip(program.parameters, arguments, strict=True))
        # What depends on the micro-batch is made once for each, and kept apart.
        scopes = [collections.ChainMap({}, shared) for _ in range(program.micro_batches)]
        for instruction in needed(program.instructions, program.results):
            op, inputs = instruction.op, instruction.inputs
            if isinstance(op, ops.Accumulate):
                columns = ([self._find(x, scope) for scope in scopes] for x in inputs)
                self._step(instruction, [[*map(np.stack, zip(*x))] for x in columns], shared)
            elif isinstance(op, ops.MicroBatch) or any(x in scopes[0].maps[0] for x in inputs):
                for number, scope in enumerate(scopes):
                    self._micro_batch = number
                    self._step(instruction, [self._find(x, scope) for x in inputs], scope)
            else:
                self._step(instruction, [self._find(x, shared) for x in inputs], shared)
        return [self._find(x, shared) for x in program.results]

    def _apply(self, instruction: Instruction, inputs: list[Slices]) -> Sequence[Slices]:
        """The slices of an instruction's outputs, given those of its inputs."""
        mesh, symbols, outputs = self.mesh, self._symbols, instruction.outputs
        captures = dict(zip(instruction.inputs, inputs))

        def on_each(function: Callable[..., Sequence[Array]]) -> Sequence[Slices]:
            return [*zip(*(function(*(x[n] for x in inputs)) for n in range(mesh.size)))]

        def alone(kernel: Callable[..., Array]) -> Sequence[Slices]:
            return on_each(lambda *arrays: [kernel(instruction.op, instruction, *arrays)])

        match op := instruction.op:
            # What comes from outside.
            case ops.Input():
                return [devices.cut(symbols[op.tensor], instruction.output, mesh)]
            case ops.Read():
                return [devices.cut(symbols[v], x, mesh) for v, x in zip(op.variables, outputs)]
            case ops.Key():  # A back end also mixes in its seed, and the runs since the last step.
                return on_each(lambda: [random.fold(np.uint64(op.trains), symbols[op.step])])
            case ops.Coordinate():
                return [mesh.positions(op.axes)]
            case ops.MicroBatch():
                return on_each(lambda: [self._micro_batch])

            # What a device computes from its own slices.
            case ops.Iota():
                return on_each(lambda: [np.arange(instruction.output.size)])
            case ops.Map():
                return alone(kernels.elementwise)
            case ops.Reduce():
                return alone(kernels.reduce)
            case ops.Accumulate():
                return alone(kernels.accumulate)
            case ops.Cumsum():
                return alone(kernels.cumsum)
            case ops.Contract():
                return alone(kernels.contract)
            case ops.Convolve():
                return alone(kernels.convolve)
            case ops.Attention() | ops.AttentionGradient():
                return on_each(functools.partial(attention.attend, op, instruction))
            case ops.Lookup():
                return alone(kernels.lookup)
            case ops.SegmentSum():
                return alone(kernels.segment_sum)
            case ops.Gather():
                return alone(kernels.gather)
            case ops.Scatter():
                return alone(kernels.scatter)
            case ops.Overwrite():
                return alone(kernels.overwrite)
            case ops.TopK():
                return alone(kernels.top_k)
            case ops.CheckRange():
                return alone(kernels.check_range)
            case ops.Arrange():
                return alone(kernels.arrange)
            case ops.Reshape() | ops.Rename():
                return on_each(lambda x: [x.reshape(instruction.output.shape)])
            case ops.Window():
                return alone(kernels.window)
            case ops.Split():
                return alone(kernels.split)

            # Where devices meet.
            case ops.AllReduce():
                return devices.meet(devices.all_reduce, op, instruction, inputs, mesh)
            case ops.ReduceScatter():
                return devices.meet(devices.reduce_scatter, op, instruction, inputs, mesh)
            case ops.AllGather():
                return devices.meet(devices.all_gather, op, instruction, inputs, mesh)
            case ops.AllToAll():
                return devices.meet(devices.all_to_all, op, instruction, inputs, mesh)
            case ops.Exchange():
                return [devices.exchange(op, instruction, inputs, mesh)]

            # Effects, and the host framework's code.
            case ops.Write():
                self._write(op, instruction, inputs)
                return on_each(lambda *_: [_TOKEN])
            case ops.After():
                return inputs[: len(outputs)]
            case ops.Print():
                self.printed.append((op.message, [slices[0] for slices in inputs[1:]]))
                return inputs[:1]
            case ops.Call():
                return on_each(functools.partial(symbols[op.function], instruction))
            case ops.Foreign():
                return [*symbols[op.function](instruction, inputs)]
            case ops.Native():
                return on_each(functools.partial(self._native, op, instruction))

            # Ops with instructions inside.
            case ops.Loop() | ops.Cond() if op.apart and mesh.size > 1:
                return on_each(functools.partial(self._apart, instruction))
            case ops.Loop():
                return self._loop(op, inputs, captures)
            case ops.Cond():
                return self._call(op.if_true if _holds(inputs[0]) else op.if_false, [], captures)
            case ops.Pipeline():
                return self._pipeline(op, inputs[0], inputs[1 : 1 + len(outputs)], captures)
            case ops.Function() | ops.Fused():
                return self._call(Block((), op.body, outputs), [], captures)
            case ops.Tiled():
                return on_each(functools.partial(self._tiled, op))
            case _:
                assert_never(op)

    def _step(self, instruction: Instruction, inputs: list[Slices], scope: Scope) -> None:
        """Adds an instruction's outputs to `scope`, each rounded to its type."""
        with np.errstate(all="ignore"):  # Infinity and NaN are values like any other.
            made = self._apply(instruction, inputs)
            for x, slices in zip(instruction.outputs, made, strict=True):
                scope[x] = [typed(array, x) for array in slices]

    def _find(self, x: Value, scope: Mapping[Value, Slices]) -> Slices:
        return scope[x] if x.literal is None else [typed(x.literal, x)] * self.mesh.size

    def _call(self, block: Block, arguments: Sequence[Slices], captures: Scope) -> list[Slices]:
        scope = {**captures, **dict(zip(block.parameters, arguments, strict=True))}
        for instruction in needed(block.instructions, block.results):
            self._step(instruction, [self._find(x, scope) for x in instruction.inputs], scope)
        return [self._find(x, scope) for x in block.results]

    def _write(self, op: ops.Write, instruction: Instruction, inputs: list[Slices]) -> None:
        """Changes `written`, which no `Read` sees."""
        if op.assignment in self._assignments:
            return
        self._assignments.add(op.assignment)
        operands = zip(instruction.inputs, inputs)
        for variable, mode, by_rows in op.targets:
            values, given = zip(*(next(operands) for _ in range(1 + by_rows)))
            like = self._read_of(variable) if by_rows else values[0]
            old = devices.cut(self.written.get(variable, self._symbols[variable]), like, self.mesh)
            update = self._symbols[mode] if isinstance(mode, Symbol) else kernels.UPDATES[mode]
            update = functools.partial(kernels.update_rows, update) if by_rows else update
            new = [typed(array, like) for array in map(update, old, *given)]
            self.written[variable] = devices.join(new, like, self.mesh)

    def _read_of(self, variable: Symbol) -> Value:
        """Rows do not tell how their variable is split, but its `Read` does."""
        reads = ((x.op, x.outputs) for x in self._program.instructions)
        found = {
            v: x for op, xs in reads if isinstance(op, ops.Read) for v, x in zip(op.variables, xs)
        }
        expect(variable in found, f"{variable.name!r} is written by rows, so it needs a read.")
        return found[variable]

    def _native(self, op: ops.Native, instruction: Instruction, *arrays: Array) -> list[Array]:
        data = (array for x, array in zip(instruction.inputs, arrays) if x.dtype != DType.TOKEN)
        return [*(self._symbols[op.op](*data) if op.op else ()), _TOKEN]

    def _apart(self, instruction: Instruction, *arrays: Array) -> list[Array]:
        """Runs an instruction on one device, as if there were no others."""
        device = copy.copy(self)
        device.mesh = Mesh()
        return [array for (array,) in device._apply(instruction, [[x] for x in arrays])]

    def _loop(self, op: ops.Loop, inputs: list[Slices], captures: Scope) -> list[Slices]:
        count, tested = len(op.body.parameters), len(op.condition.parameters)
        carried = inputs[:count]
        totals = [[zeros(x)] * self.mesh.size for x in op.body.results[count:]]
        while _holds(*self._call(op.condition, carried[:tested], captures)):
            results = self._call(op.body, carried, captures)
            carried = results[:count]
            totals = [[*map(np.add, *pair)] for pair in zip(totals, results[count:])]
        return [*carried, *totals]

    def _pipeline(
        self, op: ops.Pipeline, count: Slices, carried: list[Slices], captures: Scope
    ) -> list[Slices]:
        sent: dict[tuple[Task, int], Scope] = collections.defaultdict(dict)
        for slot, number in op.timetable.work(count[0].item()):
            block, positions, sends = op.work[slot.task]
            arguments = [[np.int32(number)] * self.mesh.size, *(carried[i] for i in positions)]
            results = self._call(block, arguments, {**captures, **sent[slot.task, number]})
            for position, slices in zip(positions, results):
                carried[position] = slices
            made = dict(zip(block.results, results))
            for receiver, values in sends.items():
                sent[receiver, number].update((x, made[x]) for x in values)
        return carried

    def _tiled(self, op: ops.Tiled, *arrays: Array) -> list[Array]:
        columns = (
            [x] * op.count if cut is None else np.split(x, op.count, cut)
            for x, cut in zip(arrays, op.cuts)
        )
        tiles = [self._apart(op.tile, *parts) for parts in zip(*columns)]
        return [
            np.sum(parts, 0) if join is None else np.concatenate(parts, join)
            for parts, join in zip(zip(*tiles), op.joins)
        ]


def _holds(condition: Slices) -> bool:
    answers = {bool(x.item()) for x in condition}
    expect(len(answers) == 1, "Devices that loop or branch together disagree on the condition.")
    return answers.pop()
