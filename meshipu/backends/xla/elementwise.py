"""Each element-wise function in JAX. `ir.interpreter.functions` defines them."""

import functools
from collections.abc import Callable, Mapping, Sequence

from jax import Array, lax
from jax import numpy as jnp

from meshipu.backends.xla import random
from meshipu.ir.elementwise import Fn
from meshipu.ir.interpreter.functions import SELU_ALPHA, SELU_SCALE
from meshipu.ir.types import DType


def _unless_zero(x: Array, result: Array) -> Array:
    return jnp.where(x == 0, 0, result)


def _elu(x: Array, alpha: float = 1.0) -> Array:
    return jnp.where(x < 0, alpha * lax.expm1(x), x)


def exact_quotient(x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a broadcast, and 41 / 41 would fall short of 1."""
    return x / lax.optimization_barrier(jnp.broadcast_to(y, jnp.broadcast_shapes(x.shape, y.shape)))


def _floor_div(x: Array, y: Array) -> Array:
    return x // y if jnp.issubdtype(x.dtype, jnp.integer) else lax.floor(exact_quotient(x, y))


# The operands have one shape, or are scalars. `lax` is several times as quick to trace as `jnp`.
_PLAIN: Mapping[Fn, Callable[..., Array]] = {
    Fn.ABS: jnp.abs,
    Fn.ACOS: lax.acos,
    Fn.ACOSH: lax.acosh,
    Fn.ASIN: lax.asin,
    Fn.ASINH: lax.asinh,
    Fn.ATAN: lax.atan,
    Fn.ATANH: lax.atanh,
    Fn.CEIL: lax.ceil,
    Fn.COS: lax.cos,
    Fn.COSH: lax.cosh,
    Fn.ELU: _elu,
    Fn.ERF: lax.erf,
    Fn.ERFC: lax.erfc,
    Fn.EXP: lax.exp,
    Fn.EXPM1: lax.expm1,
    Fn.FLOOR: lax.floor,
    Fn.LOG: lax.log,
    Fn.LOG1P: lax.log1p,
    Fn.NEG: lax.neg,
    Fn.RECIPROCAL: lambda x: lax.integer_pow(x, -1),
    Fn.RELU: lambda x: lax.max(x, x.dtype.type(0)),
    Fn.RINT: jnp.round,
    Fn.ROUND: jnp.round,
    Fn.RSQRT: lax.rsqrt,
    Fn.SELU: lambda x: SELU_SCALE * _elu(x, SELU_ALPHA),
    Fn.SIGMOID: lax.logistic,
    Fn.SIGN: lax.sign,
    Fn.SIN: lax.sin,
    Fn.SINH: lax.sinh,
    Fn.SOFTPLUS: lambda x: jnp.logaddexp(x, 0),
    Fn.SOFTSIGN: lambda x: x / (1 + lax.abs(x)),
    Fn.SQRT: lax.sqrt,
    Fn.SQUARE: lambda x: lax.mul(x, x),
    Fn.TAN: lax.tan,
    Fn.TANH: lax.tanh,
    Fn.ADD: lax.add,
    Fn.ATAN2: lax.atan2,
    Fn.DIV_NO_NAN: lambda x, y: _unless_zero(y, x / y),
    Fn.DIVIDE: lax.div,
    Fn.FLOOR_DIV: _floor_div,
    Fn.FLOOR_MOD: jnp.mod,
    Fn.MAXIMUM: lax.max,
    Fn.MINIMUM: lax.min,
    Fn.MUL: lax.mul,
    Fn.MUL_NO_NAN: lambda x, y: _unless_zero(y, x * y),
    Fn.POW: jnp.power,
    Fn.SQUARED_DIFFERENCE: lambda x, y: (x - y) * jnp.conj(x - y),
    Fn.SUB: lax.sub,
    Fn.XDIVY: lambda x, y: _unless_zero(x, x / y),
    Fn.XLOGY: lambda x, y: _unless_zero(x, x * lax.log(y)),
    Fn.ELU_GRAD: lambda dy, y: jnp.where(y < 0, dy * (y + 1), dy),
    Fn.RECIPROCAL_GRAD: lambda y, dy: _unless_zero(dy, -dy * jnp.conj(y * y)),
    # XLA would make a selection of a product with a cast condition, and lose an infinite `dy`.
    Fn.RELU_GRAD: lambda dy, x: jnp.where(x > 0, dy, dy * 0),
    Fn.RSQRT_GRAD: lambda y, dy: _unless_zero(dy, -0.5 * dy * jnp.conj(y * y * y)),
    Fn.SELU_GRAD: lambda dy, y: dy * jnp.where(y >= 0, SELU_SCALE, y + SELU_SCALE * SELU_ALPHA),
    Fn.SIGMOID_GRAD: lambda y, dy: dy * jnp.conj(y * (1 - y)),
    Fn.SQRT_GRAD: lambda y, dy: _unless_zero(dy, 0.5 * dy / jnp.conj(y)),
    Fn.TANH_GRAD: lambda y, dy: dy * jnp.conj(1 - y * y),
    Fn.IS_FINITE: jnp.isfinite,
    Fn.IS_INF: jnp.isinf,
    Fn.IS_NAN: jnp.isnan,
    Fn.LOGICAL_NOT: lax.bitwise_not,
    Fn.EQUAL: lax.eq,
    Fn.GREATER: lax.gt,
    Fn.GREATER_EQUAL: lax.ge,
    Fn.LESS: lax.lt,
    Fn.LESS_EQUAL: lax.le,
    Fn.LOGICAL_AND: lax.bitwise_and,
    Fn.LOGICAL_OR: lax.bitwise_or,
    Fn.NOT_EQUAL: lax.ne,
    Fn.SELECT: jnp.where,
    Fn.FOLD_KEY: random.fold,
}


def function_of(fn: Fn, parameters: Sequence[float], dtype: DType) -> Callable[..., Array]:
    """The caller rounds its result to `dtype`."""
    match fn:
        case Fn.CAST:
            return lambda x: x if "complex" in dtype or not jnp.iscomplexobj(x) else x.real
        case Fn.LEAKY_RELU:
            return lambda x: jnp.where(x > 0, x, x * parameters[0])
        case Fn.LEAKY_RELU_GRAD:
            return lambda dy, x: jnp.where(x > 0, dy, dy * parameters[0])
        case Fn.SORT_KEY:
            return _sort_key
        case _ if fn.is_random:
            return functools.partial(random.draw, fn, dtype, parameters)
    return _PLAIN[fn]


def _sort_key(x: Array) -> Array:
    if x.dtype == jnp.uint64:
        return lax.bitcast_convert_type(x, jnp.int64) ^ jnp.iinfo(jnp.int64).min
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    magnitude = bits & (highest := jnp.iinfo(bits.dtype).max)
    return jnp.where(jnp.isnan(x), highest, jnp.where(bits < 0, -magnitude, magnitude))
