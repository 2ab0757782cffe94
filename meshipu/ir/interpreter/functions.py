"""What each element-wise function computes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import assert_never

import numpy as np

from meshipu.ir.elementwise import Fn
from meshipu.ir.interpreter import random
from meshipu.ir.interpreter.arrays import Array, cast
from meshipu.ir.types import DType

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def function_of(fn: Fn, parameters: Sequence[float], dtype: DType) -> Callable[..., Array]:
    """A function of arrays that broadcast together. The caller rounds its result to `dtype`."""
    match fn:
        case Fn.ABS:
            return np.abs
        case Fn.ACOS:
            return np.arccos
        case Fn.ACOSH:
            return np.arccosh
        case Fn.ASIN:
            return np.arcsin
        case Fn.ASINH:
            return np.arcsinh
        case Fn.ATAN:
            return np.arctan
        case Fn.ATANH:
            return np.arctanh
        case Fn.CEIL:
            return np.ceil
        case Fn.COS:
            return np.cos
        case Fn.COSH:
            return np.cosh
        case Fn.ELU:
            return lambda x: np.where(x < 0, np.expm1(x), x)
        case Fn.ERF:
            return np.vectorize(math.erf)
        case Fn.ERFC:
            return np.vectorize(math.erfc)
        case Fn.EXP:
            return np.exp
        case Fn.EXPM1:
            return np.expm1
        case Fn.FLOOR:
            return np.floor
        case Fn.LEAKY_RELU:
            return lambda x: np.where(x > 0, x, x * parameters[0])
        case Fn.LOG:
            return np.log
        case Fn.LOG1P:
            return np.log1p
        case Fn.NEG:
            return np.negative
        case Fn.RECIPROCAL:
            return np.reciprocal
        case Fn.RELU:
            return lambda x: np.maximum(x, 0)
        case Fn.RINT | Fn.ROUND:
            return np.round  # A half goes to the even neighbour.
        case Fn.RSQRT:
            return lambda x: 1 / np.sqrt(x)
        case Fn.SELU:
            return lambda x: SELU_SCALE * np.where(x < 0, SELU_ALPHA * np.expm1(x), x)
        case Fn.SIGMOID:
            return lambda x: 1 / (1 + np.exp(-x))
        case Fn.SIGN:
            return np.sign
        case Fn.SIN:
            return np.sin
        case Fn.SINH:
            return np.sinh
        case Fn.SOFTPLUS:
            return lambda x: np.logaddexp(x, 0)
        case Fn.SOFTSIGN:
            return lambda x: x / (1 + np.abs(x))
        case Fn.SQRT:
            return np.sqrt
        case Fn.SQUARE:
            return np.square
        case Fn.TAN:
            return np.tan
        case Fn.TANH:
            return np.tanh

        case Fn.ADD:
            return np.add
        case Fn.ATAN2:
            return np.arctan2
        case Fn.DIV_NO_NAN:
            return lambda x, y: np.where(y == 0, 0, x / y)
        case Fn.DIVIDE:
            return np.divide
        case Fn.FLOOR_DIV:
            return np.floor_divide if dtype.is_integer else lambda x, y: np.floor(x / y)
        case Fn.FLOOR_MOD:
            return np.mod
        case Fn.MAXIMUM:
            return np.maximum
        case Fn.MINIMUM:
            return np.minimum
        case Fn.MUL:
            return np.multiply
        case Fn.MUL_NO_NAN:
            return lambda x, y: np.where(y == 0, 0, x * y)
        case Fn.POW:
            return np.power
        case Fn.SQUARED_DIFFERENCE:
            return lambda x, y: (x - y) * np.conj(x - y)
        case Fn.SUB:
            return np.subtract
        case Fn.XDIVY:
            return lambda x, y: np.where(x == 0, 0, x / y)
        case Fn.XLOGY:
            return lambda x, y: np.where(x == 0, 0, x * np.log(y))

        # Gradients of y = f(x), given the gradient dy of the result.
        case Fn.ELU_GRAD:
            return lambda dy, y: np.where(y < 0, dy * (y + 1), dy)
        case Fn.LEAKY_RELU_GRAD:
            return lambda dy, x: np.where(x > 0, dy, dy * parameters[0])
        case Fn.RECIPROCAL_GRAD:
            return lambda y, dy: np.where(dy == 0, 0, -dy * np.conj(y * y))
        case Fn.RELU_GRAD:
            return lambda dy, x: dy * (x > 0)
        case Fn.RSQRT_GRAD:
            return lambda y, dy: np.where(dy == 0, 0, -0.5 * dy * np.conj(y * y * y))
        case Fn.SELU_GRAD:
            return lambda dy, y: dy * np.where(y >= 0, SELU_SCALE, y + SELU_SCALE * SELU_ALPHA)
        case Fn.SIGMOID_GRAD:
            return lambda y, dy: dy * np.conj(y * (1 - y))
        case Fn.SQRT_GRAD:
            return lambda y, dy: np.where(dy == 0, 0, 0.5 * dy / np.conj(y))
        case Fn.TANH_GRAD:
            return lambda y, dy: dy * np.conj(1 - y * y)

        case Fn.IS_FINITE:
            return np.isfinite
        case Fn.IS_INF:
            return np.isinf
        case Fn.IS_NAN:
            return np.isnan
        case Fn.LOGICAL_NOT:
            return np.logical_not
        case Fn.EQUAL:
            return np.equal
        case Fn.GREATER:
            return np.greater
        case Fn.GREATER_EQUAL:
            return np.greater_equal
        case Fn.LESS:
            return np.less
        case Fn.LESS_EQUAL:
            return np.less_equal
        case Fn.LOGICAL_AND:
            return np.logical_and
        case Fn.LOGICAL_OR:
            return np.logical_or
        case Fn.NOT_EQUAL:
            return np.not_equal

        case Fn.SELECT:
            return np.where
        case Fn.CAST:
            return lambda x: cast(x if "complex" in dtype else x.real, dtype)
        case Fn.SORT_KEY:
            return _sort_key

        case Fn.FOLD_KEY:
            return random.fold
        case Fn.RANDOM_INTEGER:
            return functools.partial(random.integers, 63, parameters)
        case Fn.RANDOM_NORMAL:
            return functools.partial(random.normal, math.inf, dtype, parameters)
        case Fn.RANDOM_TRUNCATED_NORMAL:
            return functools.partial(random.normal, 2, dtype, parameters)
        case Fn.RANDOM_UNIFORM:
            return functools.partial(random.uniform, dtype, parameters)
        case _:
            assert_never(fn)


def _sort_key(x: Array) -> Array:
    """The bits of a float's magnitude, read as an integer, grow with that magnitude."""
    if x.dtype == np.uint64:
        return (x ^ 2**63).view(np.int64)
    if x.dtype.kind != "f":
        return x
    bits = np.abs(x).view(f"i{x.itemsize}")
    return np.where(np.isnan(x), np.iinfo(bits.dtype).max, np.where(x < 0, -bits, bits))
