"""Translates a pipeline: sorts the ops of one micro-batch into forward and backward tasks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.tags import forward_op
from meshipu.ipu._core import system
from meshipu.ipu._core.markers import Given, Pipeline, meaning_of
from meshipu.ipu._core.program import is_made_in, needed_ops, own_ops, sources
from meshipu.ipu._translation.blocks import Made, absorb, initial_value
from meshipu.ipu._translation.scope import Scope, value_like
from meshipu.ir import timetable
from meshipu.ir.types import DType, Value, new_token
from meshipu.passes.pipeline.assembly import Carried, pipeline
from meshipu.runtime.functions import Tensor

if TYPE_CHECKING:
    from meshipu.ipu._translation.translation import Translation


def add_pipeline(
    t: "Translation", scope: Scope, traced: Pipeline, waits: list[Value], wanted: Sequence[Tensor]
) -> Made:
    """Adds the pipeline to `scope`, with the last value of each `wanted` tensor that it makes."""
    loop = traced.loop
    table = timetable.build(traced.schedule, traced.shards, traced.training)
    kept = {(x.op, x.value_index): x for x in wanted if is_made_in(x.op, loop.region)}
    nexts = [state.next for state in loop.states]
    for state in loop.states:
        kept.pop((state.value.op, 0), None)
        kept.pop((state.next.op, state.next.value_index), None)
    last = [x for x in kept.values() if x.op.type != "Const"]
    all_ops = needed_ops([*nexts, *last, *loop.effects], loop.region)
    positions, ops = _positions(all_ops, traced, len(table.tasks)), own_ops(all_ops)

    gate, done = new_token(), new_token()
    inner, index = Scope(gate, scope), Value((), DType.INT32)
    inner.counters = (*scope.counters, index)
    t.uniform.add(index)
    befores = [value_like(state.value) for state in loop.states]
    inner.bind([loop.index, *(state.value for state in loop.states)], [index, *befores])
    tasks, ends = {}, []
    for position, task in enumerate(table.tasks):
        inner.instructions, inner.effects = [], []
        inner.gate, inner.place = gate, traced.shards[task[0]]
        own = [op for op in ops if positions[op] == position]
        for op in own:
            t.add(inner, op, inner.place, (), follow_inputs=False)
        effects = t.tokens(inner, set(loop.effects).intersection(own))
        ends.append(inner.join([*inner.effects, *effects], new_token()))
        tasks[task] = inner.instructions

    scope.join([*waits, *absorb(scope, [inner], done)], gate)
    carried = [
        Carried(initial_value(t, scope, state), before, t.value(inner, state.next))
        for state, before in zip(loop.states, befores)
    ]
    for x in last:
        nothing = t.compute(scope, lambda x=x: [tf.zeros([0], x.dtype)], [], _shapeless(x))
        carried.append(Carried(nothing, _shapeless(x), t.value(inner, x)))
    carried += [Carried(gate, new_token(), end) for end in ends]
    count = t.agreed(scope, t.value(scope, loop.count), "pipeline")
    made = pipeline(table, count, index, tasks, carried, system.current().allow_recompute)
    scope.instructions.append(made)
    scope.meets = True
    t.places.update(
        (x, t.places[c.after]) for x, c in zip(made.outputs, carried) if c.after in t.places
    )
    scope.join(made.outputs[-len(ends) :], done)
    scope.tokens.update(dict.fromkeys(all_ops, (done,)))
    scope.bind([*nexts, *last], made.outputs[: -len(ends)])
    return made.outputs[: len(nexts)], [done]


def _shapeless(x: Tensor) -> Value:
    return Value((), DType.named(x.dtype.name), static=False)


def _positions(ops: Sequence[Any], traced: Pipeline, tasks: int) -> dict[Any, int]:
    """Each op's task, as a position in the order F0, F1, ..., B1, B0.

    A gradient goes with the stage of its forward op. An op that belongs to no stage comes as soon
    as its inputs exist, or, if it has none from a task, as late as those who need it allow.
    """

    def stage_of(op: Any) -> int | None:
        return next((s for s, region in enumerate(traced.stages) if op in region), None)

    positions: dict[Any, int] = {}
    for op in ops:
        options = [positions[source] for source in sources(op) if source in positions]
        forward = forward_op(op)
        if (stage := stage_of(op)) is not None:
            options.append(stage)
        elif forward is not None and (stage := stage_of(forward)) is not None:
            options.append(tasks - 1 - stage)
        if options and op.type != "Const" and meaning_of(op) != Given("parameter"):
            positions[op] = max(options)
    latest: dict[Any, int] = {}
    for op in reversed(ops):
        position = positions.setdefault(op, latest.get(op, len(traced.stages) - 1))
        for source in sources(op):
            latest[source] = min(position, latest.get(source, position))
    return positions
