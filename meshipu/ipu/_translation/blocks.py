"""Translates loops, branches and calls: those of `ipu.loops`, and TensorFlow's own."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import control_flow
from meshipu.ipu._core.markers import Loop, State
from meshipu.ipu._translation.scope import Scope, value_like
from meshipu.ir import ops as ir_ops
from meshipu.ir.instruction import Block
from meshipu.ir.types import DType, Value, new_token
from meshipu.runtime.functions import Tensor

if TYPE_CHECKING:
    from meshipu.ipu._translation.translation import Translation

# An instruction's outputs, and the tokens for its end.
Made = tuple[Sequence[Value], Sequence[Value]]
# Fills a scope, given the values of a block's parameters. Returns its results and its last token.
Fill = Callable[[Scope, Sequence[Value]], tuple[Sequence[Value], Value]]


def add_loop(t: "Translation", scope: Scope, loop: Loop, waits: list[Value], origin: str) -> Made:
    count = None if loop.count is None else t.value(scope, loop.count)
    variables = [loop.index, *(state.value for state in loop.states)]

    def condition(inner: Scope, parameters: Sequence[Value]) -> tuple[Sequence[Value], Value]:
        inner.bind(variables, parameters)
        if count is None:
            return t.translate(inner, loop.region, [loop.condition], [])
        return [t.compute(inner, _less, [parameters[0], count], Value((), DType.BOOL))], inner.gate

    def body(inner: Scope, parameters: Sequence[Value]) -> tuple[Sequence[Value], Value]:
        inner.bind(variables, parameters)
        results, end = t.translate(inner, loop.region, [s.next for s in loop.states], loop.effects)
        return [t.compute(inner, _increment, parameters[:1], Value((), DType.INT32)), *results], end

    initial = [t.literal(0), *(initial_value(t, scope, state) for state in loop.states)]
    parameters = [value_like(x) for x in variables]
    outputs, done = _emit_loop(t, scope, initial, parameters, condition, body, waits, origin)
    return outputs[1:], done


def initial_value(t: "Translation", scope: Scope, state: State) -> Value:
    if state.initial is not None:
        return t.value(scope, state.initial)
    shape, dtype = state.value.shape, state.value.dtype
    return t.compute(scope, lambda: [tf.zeros(shape, dtype)], [], value_like(state.value))


def add_functional(
    t: "Translation", scope: Scope, op: Any, inputs: list[Value], waits: list[Value]
) -> Made:
    """Opens an `If`, `Case`, `While` or function call."""
    graphs = control_flow.inner_graphs(op)
    if op.type in control_flow.LOOPS:
        return _add_while(t, scope, op, inputs, waits)
    if op.type in control_flow.CALLS:
        gate, scope.gate = scope.gate, scope.join(waits)
        outputs, end = _inline(t, graphs[0], scope, inputs)
        scope.gate = gate
        return outputs, [end]
    selector, *arguments = inputs

    def branches(first: int, inner: Scope, _: Sequence[Value]) -> tuple[Sequence[Value], Value]:
        """The branches from `first` on. An index that is out of range takes the last."""
        if first == len(graphs) - 1:
            return _inline(t, graphs[first], inner, arguments)
        test = _truth if op.type.endswith("If") else functools.partial(_equals, first)
        chosen = t.compute(inner, test, [selector], Value((), DType.BOOL))
        fills = (
            lambda branch, _: _inline(t, graphs[first], branch, arguments),
            functools.partial(branches, first + 1),
        )
        outputs = [value_like(x) for x in op.outputs]
        return outputs, _emit_cond(t, inner, chosen, fills, outputs, waits, op.name)

    outputs, end = branches(0, scope, ())
    return outputs, [end]


def _inline(
    t: "Translation", graph: Any, scope: Scope, arguments: Sequence[Value]
) -> tuple[Sequence[Value], Value]:
    scope.bind(graph.inputs, arguments)
    return t.translate(scope, set(graph.get_operations()), graph.outputs, graph.control_outputs)


def _add_while(
    t: "Translation", scope: Scope, op: Any, inputs: list[Value], waits: list[Value]
) -> Made:
    """TensorFlow carries all that a loop captures, and counts its iterations in the first input."""
    condition_graph, body_graph = control_flow.inner_graphs(op)
    pairs = enumerate(zip(body_graph.inputs, body_graph.outputs))
    varying = [i for i, (before, after) in pairs if _before_identities(after) is not before]

    def spread(values: Sequence[Value]) -> list[Value]:
        by_position = dict(zip(varying, values))
        return [by_position.get(i, x) for i, x in enumerate(inputs)]

    def condition(inner: Scope, parameters: Sequence[Value]) -> tuple[Sequence[Value], Value]:
        return _inline(t, condition_graph, inner, spread(parameters))

    def body(inner: Scope, parameters: Sequence[Value]) -> tuple[Sequence[Value], Value]:
        results, end = _inline(t, body_graph, inner, spread(parameters))
        return [results[i] for i in varying], end

    initial = [inputs[i] for i in varying]
    parameters = [value_like(body_graph.inputs[i]) for i in varying]
    outputs, done = _emit_loop(t, scope, initial, parameters, condition, body, waits, op.name)
    return spread(outputs), done


def _before_identities(tensor: Tensor) -> Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _emit_loop(
    t: "Translation",
    scope: Scope,
    initial: Sequence[Value],
    parameters: Sequence[Value],
    condition: Fill,
    body: Fill,
    waits: list[Value],
    origin: str,
) -> Made:
    """The first parameter counts the iterations. A token is carried too, so they never overlap."""
    gate, done = new_token(), new_token()
    t.uniform.add(parameters[0])
    testing, working = Scope(gate, scope, scope.place), Scope(gate, scope, scope.place)
    testing.counters = working.counters = (*scope.counters, parameters[0])
    (go_on,), _ = condition(testing, parameters)
    results, end = body(working, parameters)
    meets = testing.meets or working.meets
    test = testing.close(
        [*parameters, gate], [t.agreed(testing, go_on, origin) if meets else go_on]
    )
    op = ir_ops.Loop(test, working.close([*parameters, gate], [*results, end]), apart=not meets)
    start = scope.join([*waits, *absorb(scope, [testing, working], done)])
    outputs = [x.twin() for x in parameters]
    scope.add(op, [*initial, start, *_captures(op.blocks)], [*outputs, done], origin)
    return outputs, [done]


def _emit_cond(
    t: "Translation",
    scope: Scope,
    chosen: Value,
    fills: Sequence[Fill],
    outputs: Sequence[Value],
    waits: list[Value],
    origin: str,
) -> Value:
    gate, done = new_token(), new_token()
    inner = [Scope(gate, scope, scope.place) for _ in fills]
    blocks = []
    for branch, fill in zip(inner, fills):
        results, end = fill(branch, ())
        blocks.append(branch.close([], [*results, end]))
    meets = any(branch.meets for branch in inner)
    scope.join([*waits, *absorb(scope, inner, done)], gate)
    inputs = [t.agreed(scope, chosen, origin) if meets else chosen, *_captures(blocks)]
    scope.add(ir_ops.Cond(blocks[0], blocks[1], apart=not meets), inputs, [*outputs, done], origin)
    return done


def absorb(scope: Scope, inner: Sequence[Scope], done: Value) -> list[Value]:
    """Counts the effects of some inner blocks as one of `scope`. Returns what that waits for."""
    scope.meets |= any(block.meets for block in inner)
    resources = dict.fromkeys(resource for block in inner for resource in block.touched)
    touched = {x: any(block.touched.get(x) for block in inner) for x in resources}
    return scope.order(touched, done)


def _captures(blocks: Iterable[Block]) -> list[Value]:
    return list(dict.fromkeys(x for block in blocks for x in block.captures()))


def _less(x: Tensor, y: Tensor) -> list[Tensor]:
    return [tf.less(x, y)]


def _increment(x: Tensor) -> list[Tensor]:
    return [x + 1]


def _truth(x: Tensor) -> list[Tensor]:
    return [tf.reshape(tf.cast(x, tf.bool), [])]


def _equals(number: int, x: Tensor) -> list[Tensor]:
    return [tf.equal(x, number)]
