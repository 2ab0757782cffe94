"""Element-wise arithmetic, means and constants."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.named.corrections.common import as_tensor, in_float32, joint_shape, stock
from meshipu.named.corrections.dimensions import require_dimensions

_FLOAT16 = np.finfo(np.float16)


def power(x: Any, y: Any) -> Any:
    """Returns `x` to the power `y`. One of the two may be a number."""
    like = x if isinstance(x, mtf.Tensor) else y
    x, y = as_tensor(x, like), as_tensor(y, like)
    shape = joint_shape(x.shape, y.shape)

    def gradient(op: Any, dz: Any) -> list[Any]:
        base, exponent = op.inputs
        # The guards avoid 0 * inf for a zero exponent, and the logarithm of a base that has none.
        lowered = mtf.where(mtf.equal(exponent, 0), 1, exponent - 1)
        log_base = mtf.log(mtf.where(mtf.greater(base, 0), base, 1))
        return [dz * exponent * power(base, lowered), dz * op.outputs[0] * log_base]

    operands = [mtf.broadcast(x, shape), mtf.broadcast(y, shape)]
    return mtf.cwise(tf.pow, operands, grad_function=gradient, name="pow")


def _with_scalars(operator: Callable[..., Any]) -> Callable[..., Any]:
    def corrected(x1: Any, x2: Any, output_shape: Any = None, name: str | None = None) -> Any:
        if isinstance(x2, mtf.Tensor):
            return operator(x1, x2, output_shape, name)
        if x1.dtype == tf.float16 and _exceeds_float16(x2):
            result = in_float32(operator, x1, x2)
        else:
            result = operator(x1, x2)
        return result if output_shape is None else mtf.einsum([result], output_shape)

    corrected.__name__, corrected.__doc__ = operator.__name__, operator.__doc__
    return corrected


def _exceeds_float16(scalar: Any) -> bool:
    """Whether float16 would lose the number or its reciprocal."""
    if not isinstance(scalar, numbers.Real) or scalar == 0:
        return False
    return not float(_FLOAT16.tiny) <= abs(float(scalar)) <= 1 / float(_FLOAT16.tiny)


add = _with_scalars(stock.add)
sub = _with_scalars(stock.sub)
multiply = _with_scalars(stock.multiply)
_divide = _with_scalars(stock.divide)


def divide(x1: Any, x2: Any, output_shape: Any = None, name: str | None = None) -> Any:
    """Divides floating-point tensors. One of the two may be a number."""
    if isinstance(x2, mtf.Tensor) and x2.dtype.is_integer:
        raise UserError(
            f"Cannot divide by {x2.name!r}, a tensor of {x2.dtype.name}. Use //, or cast it with "
            "mtf.to_float."
        )
    return _divide(x1, x2, output_shape, name)


def reduce_mean(
    x: Any,
    disable_positional_args: None = None,
    output_shape: Any = None,
    reduced_dim: Any = None,
    name: str | None = None,
) -> Any:
    """Averages over the dimensions left out. Integers round toward zero, as in TensorFlow."""
    arguments = (disable_positional_args, output_shape, reduced_dim, name)
    if not x.dtype.is_integer:
        return in_float32(stock.reduce_mean, x, *arguments)
    total = mtf.reduce_sum(mtf.cast(x, tf.int64), *arguments)
    count = x.size // total.size
    mean = mtf.cwise(lambda t: tf.truncatediv(t, tf.constant(count, t.dtype)), [total], name="mean")
    return mtf.cast(mean, x.dtype)


def constant(mesh: Any, value: Any, shape: Any = None, dtype: tf.DType = tf.float32) -> Any:
    """Returns a tensor filled with a number, or holding an array with one entry per element."""
    if np.size(value) == 1:
        return stock.constant(mesh, np.ravel(value)[0] if np.ndim(value) else value, shape, dtype)
    shape = mtf.convert_to_shape([] if shape is None else shape)
    if np.size(value) != shape.size:
        raise UserError(f"A constant of {shape} needs {shape.size} values, not {np.size(value)}.")
    return mtf.import_tf_tensor(mesh, tf.constant(value, dtype, shape.to_integer_list), shape)


def slicewise(
    tf_fn: Callable[..., Any],
    xs: Sequence[Any],
    output_shape: Any = None,
    output_dtype: Any = None,
    splittable_dims: Any = None,
    grad_function: Any = None,
    name: str | None = None,
) -> Any:
    """Calls `tf_fn` on each device's slices of `xs`.

    The output's shape and dtype default to those of `xs[0]`. A list of dtypes, with a list of
    shapes, gives a tuple of outputs. `tf_fn` must treat the entries along each of
    `splittable_dims` independently; it sees the other dimensions whole.
    """
    several = isinstance(output_dtype, list)
    shapes, dtypes = (output_shape, output_dtype) if several else ([output_shape], [output_dtype])
    shapes = [xs[0].shape if shape is None else mtf.convert_to_shape(shape) for shape in shapes]
    names = [dim.name for dim in splittable_dims or []]
    require_dimensions("slicewise", [*xs, *shapes], splittable_dims=names)
    outputs = mtf.SlicewiseOperation(
        tf_fn,
        list(xs),
        shapes,
        [dtype or xs[0].dtype for dtype in dtypes],
        splittable_dims or [],
        grad_function,
        name=name,
    ).outputs
    return tuple(outputs) if several else outputs[0]


def cwise(
    tf_fn: Callable[..., Any],
    xs: Sequence[Any],
    output_dtype: Any = None,
    grad_function: Any = None,
    name: str | None = None,
) -> Any:
    """Calls an element-wise `tf_fn` on `xs`, which are matched to `xs[0]` by dimension name."""
    shape = xs[0].shape
    require_dimensions("cwise", shape, xs=[dim for x in xs[1:] for dim in x.shape.dims])
    matched = [mtf.broadcast(x, shape) if x.shape.dims and _fits(x, shape) else x for x in xs]
    return stock.cwise(tf_fn, matched, output_dtype, grad_function, name)


def _fits(x: Any, shape: Any) -> bool:
    return set(x.shape.dims) <= set(shape.dims)


def broadcast_slices(impl: Any, old_slices: Any, old_shape: Any, new_shape: Any) -> Any:
    """Broadcasts on a stock mesh."""
    sizes = impl.slice_shape(new_shape)
    return impl.slicewise(
        lambda x: tf.broadcast_to(stock._expand_dims(x, old_shape, new_shape), sizes), old_slices
    )
