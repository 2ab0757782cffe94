"""Assignments, loops, and other operations that are more than their result."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import LayoutError, UserError
from meshipu.history import why_unlike
from meshipu.ir import ops
from meshipu.ir.builder import close
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType, Symbol, Value, new_token, without
from meshipu.named.graph import all_operations
from meshipu.named.translation import Translation, dims_of, dtype_of
from meshipu.runtime.functions import Slices

_MODES = {
    mtf.assign_slice: ops.Mode.SET,
    mtf.assign_add_slice: ops.Mode.ADD,
    mtf.assign_sub_slice: ops.Mode.SUB,
}


def assign(t: Translation, op: Any) -> Sequence[Value]:
    """Inside a loop an assignment takes effect through `mtf.depend`."""
    if not t.counters:
        modes = [
            _MODES.get(op.assign_fn) or t.symbols.add(op.name, functools.partial(op.assign_fn, v))
            for v in op.variables
        ]
        t.writes[op] = _write(t, op, op.variables, modes, _assigned(t, op))
    return []


def _assigned(t: Translation, op: Any) -> list[Value]:
    values = []
    for variable, x in zip(op.variables, op.inputs):
        dims = dims_of(variable)
        value = t.value(x)
        if without(dims_of(x), dims):
            if x.shape.to_integer_list != variable.shape.to_integer_list:
                raise UserError(
                    f"Operation {op.name!r} assigns {x.shape} to {variable.name!r}, "
                    f"which is {variable.shape}.{why_unlike(x, variable.shape)}"
                )
            value = t.regroup(value, dims_of(x), dims)
        values.append(t.arrange(t.cast(value, dtype_of(variable.slice_dtype)), dims))
    return values


def _write(
    t: Translation, op: Any, variables: Sequence[Any], modes: Sequence[Any], inputs: Sequence[Value]
) -> Value:
    targets = tuple(ops.Target(t.variables[v], mode) for v, mode in zip(variables, modes))
    return t.effect(ops.Write(t.symbols.add(op.name, op), targets), inputs, [new_token()])[0]


def depend(t: Translation, op: Any) -> Sequence[Value]:
    """Later calls of `mtf.read_variable` see the assignments that were depended on."""
    awaited = []
    for dependency in op._dependencies:
        if isinstance(dependency, mtf.Assign):
            _follow(t, dependency)
            awaited += [t.writes[dependency]] if dependency in t.writes else []
        else:
            awaited += [t.value(x) for x in getattr(dependency, "outputs", [dependency])]
    (x,) = t.operands(op)
    return t.effect(ops.After(), [x, *awaited], [Value(x.dims, x.dtype)])


def _follow(t: Translation, assignment: Any) -> None:
    if assignment in t.followed:
        return
    t.followed.add(assignment)
    mode = _MODES.get(assignment.assign_fn)
    if mode is None and t.counters:
        raise UserError(f"Assignment {assignment.name!r} is in a loop, so it takes no assign_fn.")
    for variable, value in zip(assignment.variables, _assigned(t, assignment)):
        if mode in (ops.Mode.ADD, ops.Mode.SUB):
            value = t.map(Fn.ADD if mode == ops.Mode.ADD else Fn.SUB, t.current[variable], value)
        if mode is not None:
            t.current[variable] = t.arrange(value, dims_of(variable))


def while_loop(t: Translation, op: Any) -> Sequence[Value]:
    """Carries an iteration count, the user's values, and the variables that the body assigns."""
    depends = [other for other in all_operations(op._body_ops) if isinstance(other, mtf.Depend)]
    assignments = [a for d in depends for a in d._dependencies if isinstance(a, mtf.Assign)]
    _refuse_lost_effects(op, assignments)
    summaries = [
        x for x in all_operations(op._body_ops) if isinstance(x, mtf.ScalarSummaryOperation)
    ]
    variables = list(dict.fromkeys(v for a in assignments for v in a.variables))
    carried = len(op.inputs)
    initial = [
        t.literal(0, DType.INT64),
        *map(t.full, op.inputs),
        *(t.current[v] for v in variables),
    ]

    def block(inputs: Sequence[Any], operations: Sequence[Any], results: Any) -> Any:
        parameters = [Value(x.dims, x.dtype) for x in initial]
        t.values.update(zip(inputs, parameters[1:]))
        t.current.update(zip(variables, parameters[1 + carried :]))
        t.counters.append(parameters[0])
        with t.inside_loop(parameters) as scope:
            t.add(operations)
            t.origin = t.origin_of(op)
            first, *others = results()
            prints = [
                t.value(x.outputs[0]) for x in operations if isinstance(x, mtf.PrintOperation)
            ]
            if prints:  # Nothing outside can ask for them, so they run even if they are unused.
                (first,) = t.effect(ops.After(), [first, *prints], [first.twin()])
            closed = close(scope, parameters, [first, *others])
        t.counters.pop()
        for x in (*inputs, *(x for inner in operations for x in inner.outputs)):
            t.values.pop(x, None)
        return closed

    def next_values() -> list[Value]:
        for before, after in zip(op.inputs, op._body_outputs):
            if before.dtype != after.dtype:
                raise UserError(
                    f"Loop {op.name!r} starts a value as {before.dtype.name} "
                    f"but continues it as {after.dtype.name}."
                )
        results = [t.full(x) for x in op._body_outputs]
        terms = [t.cast(x, x.dtype.accumulator) for x in results[carried:]]
        terms += [x for inner in summaries for x in t.tallies[inner]]
        count = t.map(Fn.ADD, t.counters[-1], 1)
        return [count, *results[:carried], *(t.current[v] for v in variables), *terms]

    condition = block(op._cond_inputs, op._cond_ops, lambda: [t.value(op._cond_output)])
    body = block(op._body_inputs, op._body_ops, next_values)
    options = {name: x for name, x in op._tf_kwargs.items() if name != "back_prop"}
    _, *outputs = t.loop(initial, condition, body, _options(t, op, options))
    finals, totals = (
        outputs[carried : carried + len(variables)],
        outputs[carried + len(variables) :],
    )
    tallies = totals[len(op.outputs) - carried :]
    for inner, total, times in zip(summaries, tallies[::2], tallies[1::2], strict=True):
        t.tallies[inner] = total, times
        if not t.counters:
            (x,) = inner.outputs
            t.summaries[inner.name] = mean = mtf.Tensor(inner, x.shape, tf.as_dtype(total.dtype))
            t.values[mean] = t.map(Fn.DIVIDE, total, times)
    results = [
        *outputs[:carried],
        *(t.cast(x, dtype_of(y.dtype)) for x, y in zip(totals, op.outputs[carried:])),
    ]
    t.current.update(zip(variables, finals))
    if not variables or t.counters:
        return results
    token = _write(t, op, variables, [ops.Mode.SET] * len(variables), finals)
    return [t.effect(ops.After(), [x, token], [Value(x.dims, x.dtype)])[0] for x in results]


def _refuse_lost_effects(loop: Any, awaited: Sequence[Any]) -> None:
    for op in all_operations(loop._cond_ops):
        if isinstance(op, mtf.Assign | mtf.ScalarSummaryOperation):
            raise UserError(
                f"Operation {op.name!r} lies in the condition of loop {loop.name!r}, where it "
                "would have no effect. Move it to the loop's body."
            )
    for op in all_operations(loop._body_ops):
        if isinstance(op, mtf.Assign) and op not in awaited:
            raise UserError(
                f"Assignment {op.name!r} to {op.variables[0].name!r} lies in loop {loop.name!r}, "
                "and nothing would carry it out. Have one of the body's results wait for it, with "
                "mtf.depend(result, [assignment]), or assign after the loop."
            )


def summary(t: Translation, op: Any) -> Value:
    """Inside a loop it gives the mean over the iterations."""
    (x,) = t.operands(op)
    if t.counters:
        dtype = DType.FLOAT64 if x.dtype == DType.FLOAT64 else DType.FLOAT32
        t.tallies[op] = t.cast(x, dtype), t.literal(1, dtype)
    else:
        t.summaries[op.name] = op.outputs[0]
    return x


def print_values(t: Translation, op: Any) -> Sequence[Value]:
    (x,), printing = t.operands(op), ops.Print(op._message, _options(t, op, op._kwargs))
    inputs = [x, *map(t.full, op._data)]
    return t.effect(printing, inputs, [Value(x.dims, x.dtype)])


def _options(t: Translation, op: Any, options: Mapping[str, Any]) -> Symbol | None:
    return t.symbols.add(op.name, options) if options else None


def self_lowering(t: Translation, op: Any) -> Sequence[Value]:
    """An operation that the table lacks lowers itself, with stock's slice-by-slice calls."""
    if type(op).lower is mtf.Operation.lower:
        raise UserError(f"Operation {op.name!r} is a {type(op).__name__}, which has no `lower`.")

    def lower(instruction: Instruction, inputs: Sequence[Slices]) -> list[Slices]:
        dims = [dim for x in instruction.values for dim in x.dims]
        for dim in dims:
            if dim.padded:
                raise LayoutError(
                    f"Operation {op.name!r} lowers itself, so it needs even splits, but axis "
                    f"{dim.axes[0]!r} ({dim.parts}) does not divide {dim.name!r} ({dim.size})."
                ).at(instruction.origin.line)
        impl = t.impl.part(instruction.place, whole={x.name for x in dims if not x.axes})
        lowering = mtf.Lowering(mtf.Graph(), {}, autostack=False)
        lowering.mesh_to_impl = {op.mesh: impl}
        lowering.tensors = {x: impl.LaidOutTensor(list(s)) for x, s in zip(op.inputs, inputs)}
        op.lower(lowering)
        return [lowering.tensors[x].to_laid_out_tensor().tensor_list for x in op.outputs]

    outputs = [Value(dims_of(x), dtype_of(x.dtype)) for x in op.outputs]
    return t.effect(ops.Foreign(t.symbols.add(op.name, lower)), [*map(t.full, op.inputs)], outputs)
