"""Operations without inputs."""

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.types import DType, Value
from meshipu.named.translation import Translation, dims_of, dtype_of

# The distribution of each function, and the names of its two parameters.
_DISTRIBUTIONS = {
    tf.random.uniform: (Fn.RANDOM_UNIFORM, "minval", "maxval"),
    tf.random.normal: (Fn.RANDOM_NORMAL, "mean", "stddev"),
    tf.random.truncated_normal: (Fn.RANDOM_TRUNCATED_NORMAL, "mean", "stddev"),
}


def constant(t: Translation, op: Any) -> Value:
    (x,) = op.outputs
    if np.ndim(op._value) == 0:
        return t.outer(op._value, x.dtype)
    return t.outer(tf.constant(op._value, x.dtype, x.shape.to_integer_list), x.dtype, dims_of(x))


def import_tensor(t: Translation, op: Any) -> Value:
    return t.outer(op._tf_tensor, op.outputs[0].dtype, dims_of(op.outputs[0]))


def index_range(t: Translation, op: Any) -> Value:
    (x,) = op.outputs
    return t.cast(t.iota(dims_of(x)[0]), dtype_of(x.dtype))


def variable(t: Translation, op: Any) -> Value:
    t.variables[op] = symbol = t.symbols.add(op.name, op)
    t.current[op] = stored = t.source(ops.Read((symbol,)), dims_of(op), dtype_of(op.slice_dtype))
    return t.cast(stored, dtype_of(op.activation_dtype))


def stacked_variable(t: Translation, op: Any) -> Value:
    raise UserError(
        f"Variable {op.name!r} is a stack of others. Drop the call to rewrite_stack_variables: "
        "stacking gains nothing here."
    )


def read_variable(t: Translation, op: Any) -> Value:
    return t.cast(t.current[op._var], dtype_of(op._var.activation_dtype))


def random(t: Translation, op: Any) -> Value:
    if op._tf_fn not in _DISTRIBUTIONS:
        raise UserError(
            f"Operation {op.name!r} draws with {op._tf_fn!r}, whose numbers would depend on the "
            "layout. Derive them from mtf.random_uniform or mtf.random_normal."
        )
    (x,), (distribution, first, second) = op.outputs, _DISTRIBUTIONS[op._tf_fn]
    options, dims, dtype = op._kwargs, dims_of(x), dtype_of(x.dtype)
    if unknown := set(options) - {first, second, "dtype", "name", "seed"}:
        raise UserError(f"Operation {op.name!r} takes {first} and {second}, not {min(unknown)}.")
    if x.dtype.is_integer:
        if distribution != Fn.RANDOM_UNIFORM or options.get("maxval") is None:
            raise UserError(
                f"Operation {op.name!r} draws integers: use random_uniform with maxval."
            )
        distribution, dtype = Fn.RANDOM_INTEGER, DType.INT64
    low = t.outer(options.get(first, 0), tf.as_dtype(dtype))
    scale = t.outer(1 if options.get(second) is None else options[second], tf.as_dtype(dtype))
    if first == "minval":
        known = low.literal is not None and scale.literal is not None
        scale = (
            t.literal(scale.literal - low.literal, dtype) if known else t.map(Fn.SUB, scale, low)
        )
    if dtype.is_integer and scale.literal is not None and scale.literal < 1:
        raise UserError(f"Operation {op.name!r} needs a maxval above its minval.")

    inputs = [t.random_key(op, options.get("seed")), *(t.iota(dim) for dim in dims)]
    sizes = tuple(dim.size for dim in dims)
    drawn = t.emit(ops.Map(distribution, sizes), inputs, dims, dtype)
    scaled = t.map(Fn.FLOOR_MOD if dtype.is_integer else Fn.MUL, drawn, scale)
    return t.cast(scaled if low.literal == 0 else t.map(Fn.ADD, scaled, low), dtype_of(x.dtype))
