"""A program on XLA's devices, and the stand-ins for one run of it."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.backends import Devices, Plan, Slices
from meshipu.backends.bridge import hosts
from meshipu.backends.bridge.calls import Calls
from meshipu.backends.bridge.devices import site_of
from meshipu.backends.bridge.sessions import Ask, Bridge
from meshipu.backends.xla.sites import Source, join, source_of
from meshipu.compat.internals import graphs
from meshipu.errors import LayoutError
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import parts_of
from meshipu.ir.program import Program, needed
from meshipu.ir.types import DType, Symbol, Value, volume
from meshipu.runtime import refusal, slicing
from meshipu.runtime.devices import LOCAL_TASK
from meshipu.runtime.functions import Tensor
from meshipu.runtime.random import RunCounter, stream_name

_HOST = f"{LOCAL_TASK}/device:CPU:0"


class _Want(NamedTuple):
    """Some results, and the instructions that they take. One may be `shown` to the graph."""

    instructions: Sequence[Instruction]
    results: Sequence[Value]
    shown: Value | None


class _Loaded(NamedTuple):
    """A step that the hosts have compiled."""

    number: int
    results: Sequence[Value]
    sources: frozenset[Source]


class Executable:
    """Compiles a step for each set of results that some run wants, when it first does."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        devices: Devices,
        symbols: Mapping[Symbol, Any],
        seed: int,
    ) -> None:
        assert program.mesh is not None, "Only a local program can run."
        if devices.transport != "auto":
            raise LayoutError("The xla back end chooses its own transport. Leave it at 'auto'.")
        self.plan, self.program, self.symbols = plan, program, symbols
        self.mesh = mesh = program.mesh.of_one_stage
        places = (devices.names[i : i + mesh.size] for i in range(0, len(devices.names), mesh.size))
        self._sites = [site_of(mesh, names) for names in places]
        self.calls = Calls(symbols)
        self.counter = functools.cache(lambda x: RunCounter(seed, stream_name(x), _HOST))
        self._steps: dict[frozenset[Value], _Loaded] = {}
        self._lock = threading.Lock()

    def start(
        self,
        outer: Callable[[Tensor], Tensor] | None = None,
        given: Mapping[Value, Slices] | None = None,
        is_last: Tensor = None,
    ) -> "Execution":
        assert not given, "Only IPU programs have parameters."
        return Execution(self, outer or (lambda tensor: tensor), is_last)

    def step_for(self, wants: Sequence[_Want]) -> _Loaded:
        results = tuple(dict.fromkeys(x for want in wants for x in want.results))
        with self._lock:
            if (key := frozenset(results)) not in self._steps:
                self._steps[key] = self._load(wants, results)
        return self._steps[key]

    def _load(self, wants: Sequence[_Want], results: tuple[Value, ...]) -> _Loaded:
        # A variable's read tells where it lies, even if it is only written.
        reads = {x: x.op for x in self.program.instructions if isinstance(x.op, ops.Read)}
        instructions = dict.fromkeys(itertools.chain(reads, *(x.instructions for x in wants)))
        program = self.program.with_instructions(instructions).with_results(results)
        variables = {v: self.symbols[v].number for op in reads.values() for v in op.variables}
        number = hosts.new_number()
        hosts.call("load", number, program, self._sites, self.calls.symbols, variables)
        weakref.finalize(self, hosts.forget, number).atexit = False
        return _Loaded(number, results, frozenset(_sources(program.instructions)))


class Execution:
    """One op, which takes a step for whatever a run has asked of it, and ops that do the asking.

    The op gives the bytes of all that is shown, and where each ask's begin. With `is_last` false it
    gives zeros, and so does not wait for the devices.
    """

    def __init__(
        self, executable: Executable, outer: Callable[[Tensor], Tensor], is_last: Tensor
    ) -> None:
        self._executable, self._outer, self._is_last = executable, outer, is_last
        self._bridge = Bridge.current()
        self._wants: list[_Want] = []
        self._inputs: dict[Source, Tensor] = {}
        self._count_training_run: Callable[[], Any] = tf.no_op
        self._steps: dict[frozenset[int], _Loaded] = {}
        self.op: Any = None
        self.gates: list[Tensor] = []

    def slices(self, request: Program) -> list[Slices]:
        return [_Result(self, request, x) for x in request.results]

    def whole(self, value: Value, slices: Slices) -> Tensor:
        assert isinstance(slices, _Result)
        number, dtype = len(self._wants), tf.as_dtype(value.dtype)
        with tf.device(_HOST):
            starts = self._ask(slices.request, [value], value)
            data = tf.slice(self.op.outputs[0], starts[number : number + 1], [_bytes(value)])
            return hosts.from_bytes(data, [dim.size for dim in value.dims], dtype)

    def commit(self, writes: Sequence[Instruction], inputs: Sequence[Slices]) -> tuple[Any, Any]:
        given = [x for x in inputs if isinstance(x, _Result)]
        others = given[sum(len(write.inputs) for write in writes) :]
        request, tokens = given[0].request, [write.output for write in writes]
        with tf.device(_HOST):
            starts = self._ask(request, [*tokens, *(x.value for x in others)], None)
            ready = graphs.no_op("ready", [starts.op])
            keys = _sources(needed(request.instructions, tokens))
            with tf.control_dependencies([ready]):
                draws = any(isinstance(x, ops.Key) and x.trains for x in keys)
                counted = [self._count_training_run()] if draws else []
            return ready, graphs.no_op("written", [ready, *counted])

    def _ask(self, request: Program, results: Sequence[Value], shown: Value | None) -> Tensor:
        instructions = needed(request.instructions, results)
        self._executable.calls.add(instructions)
        if self.op is None:
            self._make_op()
        starts = tf.identity(self.op.outputs[1], "ask")
        gates = [self._inputs[x] for x in _sources(instructions)] if self.gates else []
        self._bridge.asks[starts.op] = Ask(self, len(self._wants), gates)
        self._wants.append(_Want(instructions, results, shown))
        return starts

    def _make_op(self) -> None:
        for instruction in self._executable.program.instructions:
            source = source_of(instruction)
            # Whatever needs text has been refused.
            if source and source not in self._inputs and instruction.output.dtype != DType.STRING:
                self._inputs[source] = tf.identity(self._input(source, instruction.output), "gate")
        context = graphs.Context()
        # Only the top level of a graph can be fed. Elsewhere, a step computes all its inputs.
        if not (context.is_in_function or context.is_in_control_flow):
            self.gates = list(self._inputs.values())
        shows = tf.constant(True) if self._is_last is None else self._is_last
        inputs = [self._bridge.session, self._bridge.plan, shows, *self._inputs.values()]
        self.op = tf.py_func(self._run, inputs, [tf.uint8, tf.int64], name="xla_step")[0].op

    def _input(self, source: Source, value: Value) -> Tensor:
        symbols = self._executable.symbols
        if not isinstance(source, ops.Key):
            tensor = self._outer(symbols[source])
            is_known = symbols[source].shape.is_fully_defined()
            return tensor if is_known else tf.ensure_shape(tensor, [x.size for x in value.dims])
        key, count = self._executable.counter(source.trains).key(self._outer(symbols[source.step]))
        if source.trains:  # Such runs are counted when they write, so that no other fetch counts.
            self._count_training_run = count
            return key
        with tf.control_dependencies([count()]):
            return tf.identity(key)

    def _run(self, session: Any, plan: Any, shows: Any, *inputs: Any) -> list[np.ndarray]:
        asked = self._bridge.asked(plan, self) or frozenset(range(len(self._wants)))
        if asked not in self._steps:
            self._steps[asked] = self._executable.step_for([self._wants[i] for i in sorted(asked)])
        step = self._steps[asked]
        feeds = {source: x for source, x in zip(self._inputs, inputs) if source in step.sources}
        shown = {i: x for i in asked if (x := self._wants[i].shown)}
        wanted = [step.results.index(x) for x in shown.values()] if shows else []
        with refusal.passing_on("StrayIndex: "):
            answers = hosts.call("run", int(session), step.number, feeds, wanted)
        starts, end = np.zeros(len(self._wants), np.int64), 0
        for number, x in shown.items():
            starts[number], end = end, end + _bytes(x) + -_bytes(x) % 64
        data = np.zeros(end, np.uint8)
        for parts in answers:
            for (number, x), own in zip(shown.items(), parts):
                run = data[starts[number] : starts[number] + _bytes(x)].view(x.dtype.value)
                join(x, own, run.reshape([dim.size for dim in x.dims]))
        return [data, starts]


class _Result(Sequence[Tensor]):
    """A result that no op stands for yet. Its slices, if they are wanted, come from the whole."""

    def __init__(self, execution: Execution, request: Program, value: Value) -> None:
        self._execution, self.request, self.value = execution, request, value

    @functools.cached_property
    def _slices(self) -> list[Tensor]:
        assert self.request.mesh is not None
        whole, dims = self._execution.whole(self.value, self), self.value.dims
        return [slicing.cut(whole, dims, x) for x in parts_of(dims, self.request.mesh.of_one_stage)]

    def __getitem__(self, position: Any) -> Any:
        return self._slices[position]

    def __len__(self) -> int:
        return len(self._slices)


def _sources(instructions: Sequence[Instruction]) -> Iterator[Source]:
    return filter(None, map(source_of, instructions))


def _bytes(x: Value) -> int:
    return volume(x.dims) * x.dtype.bytes
