"""Translates a program's TensorFlow ops into a local program, for one replica."""

import functools
import itertools
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.compat.internals.tags import attribute
from meshipu.errors import UserError
from meshipu.ipu._core import indices, markers, randomness
from meshipu.ipu._core.placement import AXIS, Placement, shard_of
from meshipu.ipu._core.program import (
    FUNCTIONAL,
    READS,
    Program,
    awaited_by,
    is_made_in,
    must_be_opened,
    needed_ops,
    own_ops,
    sources,
)
from meshipu.ipu._core.replicas import Variables
from meshipu.ipu._translation import blocks, host, shortcuts, stages
from meshipu.ipu._translation.inputs import Inputs
from meshipu.ipu._translation.scope import Scope, value_like
from meshipu.ir import ops as ir_ops
from meshipu.ir import program as ir_program
from meshipu.ir.instruction import free_values
from meshipu.ir.program import needed
from meshipu.ir.symbols import SymbolTable
from meshipu.ir.types import Dim, DType, Value, new_token
from meshipu.runtime import gpus
from meshipu.runtime.functions import Slices, Tensor

# An op's result that is a resource is the one that came in at the same position.
_PASS_RESOURCES = frozenset({"Identity", "IdentityN", "While"})


class Translation:
    """One program's instructions.

    Attributes:
        local: What each replica runs. Its results are the program's, then a token for its end.
        symbols: The TensorFlow ops and the functions that it names.
        places: The shard on which each value is made, unless any could make it.
        uniform: The values that are known to be the same on all replicas.
    """

    def __init__(self, program: Program, placement: Placement, variables: Variables) -> None:
        self.program, self.replicas, self._shards = (
            program,
            placement.replicas,
            len(placement.shards),
        )
        self._placement, self._devices = placement, placement.devices
        self._on_gpus = gpus.is_gpu(self._devices[0])
        self._inputs = Inputs(program, placement, variables)
        self.symbols = SymbolTable()
        self.uniform: set[Value] = set()
        self.places: dict[Value, int] = {}
        self._random_ops = itertools.count()
        scope = Scope(self._inputs.start)
        results, end = self.translate(scope, program.region, program.results, program.effects)
        instructions = tuple(needed(scope.instructions, [*results, end]))
        parameters = tuple(free_values(instructions, [*results, end]))
        self.local = ir_program.Program(instructions, (*results, end), parameters, placement.mesh)

    def given(self) -> dict[Value, Slices]:
        """Emits the slices of all that the instructions take from outside."""
        return self._inputs.emit(self.local.parameters)

    def translate(
        self,
        scope: Scope,
        region: Container[Any],
        results: Sequence[Tensor],
        effects: Sequence[Any],
    ) -> tuple[list[Value], Value]:
        """Adds what some tensors and ops need to `scope`. Returns the values, and a last token."""
        ops = own_ops(needed_ops([*results, *effects], region))
        wanted = [*results, *(x for op in ops for x in op.inputs)]
        for op, hint in zip(ops, _hints(ops, scope.place)):
            self.add(scope, op, hint, wanted)
        end = scope.join([*scope.effects, *self.tokens(scope, effects)])
        return [self.value(scope, x) for x in results], end

    def value(self, scope: Scope, tensor: Tensor) -> Value:
        if (tensor.op, tensor.value_index) in scope.values:
            return scope.values[tensor.op, tensor.value_index]
        # A constant from outside may be fed, so its value is not taken for granted.
        is_inside = tensor.op in self.program.region or tensor.graph.building_function
        if tensor.op.type == "Const" and is_inside:
            return self.literal(tf.make_ndarray(tensor.op.get_attr("value")), tensor)
        if is_made_in(tensor.op, self.program.region) or tensor.graph.building_function:
            raise _leak(tensor)
        value = self._inputs.capture(tensor)
        self.uniform.add(value)
        return value

    def literal(self, number: Any, like: Any = None) -> Value:
        value = replace(
            Value((), DType.INT32) if like is None else value_like(like), literal=number
        )
        self.uniform.add(value)
        return value

    def tokens(self, scope: Scope, ops: Iterable[Any]) -> list[Value]:
        """What to wait for in place of some ops. The whole program waits for those from outside."""
        waits: list[Value] = []
        for op in ops:
            if op in scope.tokens:
                waits += scope.tokens[op]
            elif is_made_in(op, self.program.region):
                raise _leak(op)
            elif not op.graph.building_function and op not in self.program.region:
                self._inputs.awaited.append(op)
        return waits

    def compute(
        self,
        scope: Scope,
        build: Callable[..., list[Tensor]],
        inputs: Sequence[Value],
        result: Value,
    ) -> Value:
        """Adds an instruction that is none of the user's ops."""
        scope.add(self._native(build), [*inputs, scope.gate], [result, new_token()])
        if self.uniform.issuperset(inputs):
            self.uniform.add(result)
        return result

    def agreed(self, scope: Scope, x: Value, origin: str) -> Value:
        """`x`, once it is checked to be the same on all replicas."""
        if self.replicas == 1 or x in self.uniform or x.literal is not None:
            return x
        function = functools.partial(host.require_agreement, origin)
        return scope.add(self._foreign(function), [x], [x.twin()])[0]

    def add(
        self, scope: Scope, op: Any, hint: int, wanted: Sequence[Tensor], follow_inputs: bool = True
    ) -> None:
        """Translates one op.

        Args:
            scope: The block that it belongs to.
            op: The op.
            hint: Its shard, if nothing else decides that.
            wanted: The tensors that the block uses.
            follow_inputs: Whether the shard of its inputs counts for more than the hint.
        """
        meaning = markers.meaning_of(op)
        inside = markers.region_of(op) or ()
        waits = self.tokens(scope, (x for x in awaited_by(op) if x not in inside))
        if meaning == markers.Given("parameter") or (op.type == "Const" and not waits):
            scope.tokens[op] = waits
            return
        if isinstance(meaning, markers.Loop):
            outputs, done = blocks.add_loop(self, scope, meaning, waits, op.name)
        elif isinstance(meaning, markers.Pipeline):
            outputs, done = stages.add_pipeline(self, scope, meaning, waits, wanted)
        else:
            inputs = [self.value(scope, x) for x in op.inputs]
            outer, scope.place = scope.place, self._place(op, inputs, hint, follow_inputs)
            self._check_indices(scope, op, inputs)
            outputs, done = self._add_op(scope, op, inputs, waits)
            self.places.update((x, scope.place) for x in outputs if x not in self.uniform)
            scope.place = outer
        scope.bind(op.outputs, outputs)
        scope.tokens[op] = done

    def _check_indices(self, scope: Scope, op: Any, inputs: list[Value]) -> None:
        """Gives the op, and those after it, indices that have been checked."""
        # On one CPU device, a kernel's own error always gets through.
        is_alone = self._devices[1:] == [] and ":CPU:" in self._devices[0]
        if (op.type == "OneHot" or not is_alone) and (bounds := indices.bounds_of(op)):
            x, function = inputs[bounds.position], functools.partial(indices.check, op.name, bounds)
            checked = scope.add(self._foreign(function), [x, scope.gate], [x.twin()])[0]
            if x in self.uniform:
                self.uniform.add(checked)
            inputs[bounds.position] = checked
            scope.bind([op.inputs[bounds.position]], [checked])

    def _add_op(
        self, scope: Scope, op: Any, inputs: list[Value], waits: list[Value]
    ) -> tuple[Sequence[Value], Sequence[Value]]:
        """Returns the op's outputs, and what those who depend on the op wait for."""
        meaning, outputs = markers.meaning_of(op), [value_like(x) for x in op.outputs]
        if op.type in FUNCTIONAL and (must_be_opened(op) or self._may_need_host(op)):
            return blocks.add_functional(self, scope, op, inputs, waits)
        if op.type == "NoOp":
            return [], waits
        if op.type == "Identity" and op.outputs[0].dtype == tf.resource:
            return inputs, waits
        if isinstance(meaning, markers.Given):
            known = {"replica": self._inputs.replica, "replicas": self.literal(self.replicas)}
            return [known.get(meaning.name) or self._next_key(scope)], waits
        if isinstance(meaning, markers.Collective):
            result = self._collective(scope, meaning, inputs[0], outputs[0], waits, op.name)
            return [result], [scope.join([result])]

        token, touched = new_token(), self._touched(op, inputs)
        waits = list(dict.fromkeys([scope.gate, *waits, *scope.order(touched, token)]))
        native = functools.partial(
            self._native, stateful=bool(touched), keep=meaning == markers.Keep()
        )
        kind: ir_ops.AnyOp
        if isinstance(meaning, markers.Feed):
            kind = self._foreign(functools.partial(host.transfer, meaning))
            scope.meets, scope.gate = True, token if meaning.gates else scope.gate
        elif randomness.is_random(op):
            inputs = [self._next_key(scope), *inputs]
            kind = native(functools.partial(randomness.redraw, op))
        elif self._runs_on_host(op, inputs, scope.place):
            devices = self._placement.shards[scope.place]
            kind = self._foreign(functools.partial(host.run_op, op, devices))
        else:
            kind = native(shortcuts.for_op(op, self._on_gpus))
            if not touched and self.uniform.issuperset(inputs):
                self.uniform.update(outputs)
        scope.add(kind, [*inputs, *waits], [*outputs, token], op.name)
        if op.type in _PASS_RESOURCES:
            outputs = [x if x.dtype == DType.RESOURCE else y for x, y in zip(inputs, outputs)]
        return outputs, [token]

    def _collective(
        self,
        scope: Scope,
        collective: markers.Collective,
        x: Value,
        result: Value,
        waits: list[Value],
        origin: str,
    ) -> Value:
        size = collective.group_size or self.replicas
        if self.replicas % size:
            raise UserError(
                f"{origin!r} works on groups of {size} replicas, but the program has "
                f"{self.replicas}. Use a group size that divides that, or configure more IPUs."
            )
        offered = x.twin()
        if collective.gathers:
            offered = Value((Dim(AXIS, size, (AXIS,), size), *x.dims[1:]), x.dtype, static=x.static)
        if waits or size == 1 or collective.gathers:
            x = scope.add(self._native(_identity), [x, *waits], [offered, new_token()])[0]
        if size == 1:
            return x
        scope.meets = True
        gather = ir_ops.AllGather((AXIS,), group_size=size)
        total = ir_ops.AllReduce((AXIS,), ir_ops.Reduction.SUM, group_size=size)
        scope.add(gather if collective.gathers else total, [x], [result], origin)
        if size == self.replicas:
            self.uniform.add(result)
        return result

    def _native(self, op: Any, stateful: bool = False, keep: bool = False) -> ir_ops.Native:
        """Runs a TensorFlow op, or a function that makes ops."""
        return ir_ops.Native(self.symbols.add(getattr(op, "type", "ops"), op, op), stateful, keep)

    def _foreign(self, function: Callable[..., Any]) -> ir_ops.Foreign:
        return ir_ops.Foreign(self.symbols.add("host", function))

    def _next_key(self, scope: Scope) -> Value:
        counters = list(scope.counters)
        if self.program.first_iteration is not None:
            first = self.value(scope, self.program.first_iteration)
            counters[:1] = [
                self.compute(scope, _total, [first, *counters[:1]], Value((), DType.INT64))
            ]
        build = functools.partial(randomness.derive, next(self._random_ops))
        return self.compute(scope, build, [self._inputs.key, *counters], Value((), DType.UINT64))

    def _place(self, op: Any, inputs: Sequence[Value], hint: int, follow_inputs: bool) -> int:
        """An op runs where its variable lives, else on its own shard, else with its inputs."""
        homes = [] if op.type in FUNCTIONAL else map(self._inputs.home, inputs)
        options = [*homes, shard_of(op)]
        if follow_inputs:
            options += [self.places.get(x) for x in sorted(inputs, key=lambda x: -x.size)]
        return next((k for k in options if k is not None and k < self._shards), hint)

    def _touched(self, op: Any, inputs: Sequence[Value]) -> dict[Hashable, bool]:
        meaning = markers.meaning_of(op)
        if isinstance(meaning, markers.Feed):
            return {inputs[0] if meaning.queue is None else meaning.queue: True}
        if op.type in FUNCTIONAL or op.type in READS or op.type in _PASS_RESOURCES:
            return {x: False for x in inputs if x.dtype == DType.RESOURCE}
        resources: dict[Hashable, bool] = {x: True for x in inputs if x.dtype == DType.RESOURCE}
        if resources or randomness.is_random(op) or not graphs.is_stateful(op):
            return resources
        return {host: op.type not in host.CHECKS}

    def _runs_on_host(self, op: Any, inputs: Sequence[Value], place: int) -> bool:
        """A function runs on one device, and an error in it may show as a cancelled run."""
        at_hand = [self._inputs.claim(x, place) for x in inputs if x.dtype == DType.RESOURCE]
        is_asked = attribute(op, host.ATTRIBUTE) is not None
        is_unfit = self._on_gpus and shortcuts.for_op(op, True) is op and not gpus.suits(op)
        return is_asked or op.type in host.OP_TYPES or not all(at_hand) or is_unfit

    def _may_need_host(self, op: Any) -> bool:
        """Whether some of the ops or variables in a loop, branch or call may not be on its GPU."""
        takes_resource = any(x.dtype == tf.resource for x in op.inputs)
        return self._on_gpus and (takes_resource or not gpus.suits(op))


def _hints(ops: Sequence[Any], default: int) -> list[int]:
    """For each op, the shard of the first tagged op that needs it."""
    hints: dict[Any, int] = {}
    for op in reversed(ops):
        shard = shard_of(op)
        if (shard := hints.get(op) if shard is None else shard) is not None:
            hints.update(dict.fromkeys(sources(op), shard))
    return [hints.get(op, default) for op in ops]


def _leak(x: Any) -> UserError:
    return UserError(
        f"{x.name!r} is made inside a loop's body and used after the loop. Return it from the "
        "body, or send it through an outfeed queue."
    )


def _identity(x: Tensor) -> list[Tensor]:
    return [tf.identity(x)]


def _total(*numbers: Tensor) -> list[Tensor]:
    return [tf.add_n([tf.cast(number, tf.int64) for number in numbers])]
