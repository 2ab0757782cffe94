"""Operations that compute."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.types import Dims, Value, among, union, without
from meshipu.named.corrections.indices import range_of
from meshipu.named.slicewise import SliceFunction
from meshipu.named.translation import Translation, dim_of, dims_of, dtype_of


def einsum(t: Translation, op: Any) -> Value:
    dims = dims_of(op.outputs[0])
    return t.einsum(t.operands(op), without(union(*map(dims_of, op.inputs)), dims), dims)


def reduce(t: Translation, op: Any) -> Value:
    (x,), dims = op.inputs, dims_of(op.outputs[0])
    _require_subset(op, dims, dims_of(x))
    return t.reduce(
        t.value(x), without(dims_of(x), dims), ops.Reduction(op._reduction_fn_string.lower())
    )


def _require_subset(op: Any, dims: Dims, available: Dims) -> None:
    if extra := without(dims, available):
        raise UserError(
            f"The output shape of operation {op.name!r} does not fit its inputs: only one of them "
            f"has dimension {extra[0].name!r} of size {extra[0].size}."
        )


def scalar_add(t: Translation, op: Any) -> Value:
    return t.map(Fn.ADD, *t.operands(op), _scalar(t, op))


def scalar_multiply(t: Translation, op: Any) -> Value:
    return t.map(Fn.MUL, *t.operands(op), _scalar(t, op))


def _scalar(t: Translation, op: Any) -> Value:
    dtype = op.inputs[0].dtype
    if shape := tuple(getattr(op._scalar, "shape", None) or ()):
        raise UserError(
            f"Operation {op.name!r} combines an mtf tensor with an array of shape {shape}. "
            "Give the array's dimensions names with mtf.import_tf_tensor."
        )
    scalar = t.outer(op._scalar, dtype)
    if dtype.is_integer and scalar.literal is not None and scalar.literal != int(scalar.literal):
        raise UserError(
            f"Operation {op.name!r} combines a tensor of {dtype.name} with {scalar.literal}. "
            "Cast the tensor with mtf.to_float first."
        )
    return scalar


def binary(t: Translation, op: Any) -> Sequence[Value]:
    dims = dims_of(op.outputs[0])
    _require_subset(op, union(*map(dims_of, op.inputs)), dims)
    if formula := t.formulas.of(op._tf_fn, [x.dtype for x in op.inputs]):
        return formula.apply(t, t.operands(op))
    return _call(t, op, op, [t.arrange(x, dims) for x in t.operands(op)])


def slicewise(t: Translation, op: Any) -> Sequence[Value]:
    if _same_shapes(op) and (formula := t.formulas.of(op._tf_fn, [x.dtype for x in op.inputs])):
        results = formula.apply(t, t.operands(op))
        if [x.dtype for x in results] == [x.dtype.name for x in op.outputs]:
            return results
    return _call(t, op, op, [t.full(x) for x in op.inputs])


def slicewise_gradient(t: Translation, op: Any) -> Sequence[Value]:
    """Its inputs are the function's arguments, results, and the gradients of the results."""
    forward = op._forward_op
    arity = len(forward.inputs)
    inputs = [*op.inputs[:arity], *op.inputs[arity + len(forward.outputs) :]]
    dtypes = [x.dtype for x in inputs]
    if _same_shapes(forward) and (formula := t.formulas.of_gradient(forward._tf_fn, dtypes, arity)):
        return formula.apply(t, [t.value(x) for x in inputs])
    return _call(t, op, forward, [t.full(x) for x in inputs])


def _same_shapes(op: Any) -> bool:
    """Whether the tensors line up by name as they would by position."""
    dims = dims_of(op.outputs[0])
    return all(dims_of(x) == dims for x in (*op.inputs, *op.outputs))


def _call(t: Translation, op: Any, forward: Any, inputs: Sequence[Value]) -> Sequence[Value]:
    function = SliceFunction(forward._tf_fn, len(forward.inputs))
    symbol = t.symbols.add(forward.name, function, key=function)
    call = ops.Call(symbol, frozenset(forward.splittable_dims), is_gradient=op is not forward)
    return t.effect(call, inputs, [Value(dims_of(x), dtype_of(x.dtype)) for x in op.outputs])


def one_hot(t: Translation, op: Any) -> Value:
    on, off = (t.outer(x, op.outputs[0].dtype) for x in (op._on_value, op._off_value))
    (indices,) = t.operands(op)
    if allowed := range_of(op):
        source = (maker := t.producer(indices)) and maker.op
        fed = source.tensor if isinstance(source, ops.Input) else None
        indices = t.emit(replace(allowed, input=fed), [indices], indices.dims)
    return t.one_hot(indices, dim_of(op._output_dim), on, off)


def top_k(t: Translation, op: Any) -> Sequence[Value]:
    return t.top_k(t.operands(op)[0], dim_of(op._reduced_dim), dim_of(op._k_dim))


def cumsum(t: Translation, op: Any) -> Value:
    (x,), dim = t.operands(op), dim_of(op.dim)
    dims = among(dims_of(op.outputs[0]), (*x.dims, dim))
    wide = t.arrange(t.cast(x, x.dtype.accumulator), dims)
    sums = t.emit(ops.Cumsum(dims.index(dim), op.exclusive, op.reverse), [wide], dims)
    return t.cast(sums, x.dtype)
