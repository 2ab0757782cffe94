"""Convolutions and pooling."""

from typing import Any

from meshipu.errors import UserError
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.types import Dim, Dims, Value, volume
from meshipu.named.translation import Translation, dims_of, dtype_of


def convolution(t: Translation, op: Any) -> Value:
    return _convolve(t, op, ops.Role.RESPONSE, *op.inputs)


def transposed_convolution(t: Translation, op: Any) -> Value:
    return _convolve(t, op, ops.Role.IMAGE, *op.inputs)


def input_gradient(t: Translation, op: Any) -> Value:
    return _convolve(t, op, ops.Role.RESPONSE if op._is_transpose else ops.Role.IMAGE, *op.inputs)


def filter_gradient(t: Translation, op: Any) -> Value:
    return _convolve(t, op, ops.Role.FILTER, *(op.inputs[::-1] if op._is_transpose else op.inputs))


def _convolve(t: Translation, op: Any, role: ops.Role, *inputs: Any) -> Value:
    (result,) = op.outputs
    image, kernel, _ = map(dims_of, role.sorted((*inputs, result)))
    taps = kernel[:-2]
    strides = tuple(op._strides[1:-1]) if op._strides else (1,) * len(taps)
    if op._padding not in ("SAME", "VALID") or len(strides) != len(taps):
        raise UserError(
            f"Operation {op.name!r} needs padding 'SAME' or 'VALID' and {len(taps) + 2} strides, "
            f"not {op._padding!r} and {op._strides}."
        )
    leads = tuple(
        max((dim.size - 1) // stride * stride + tap.size - dim.size, 0)
        // 2
        * (op._padding == "SAME")
        for dim, stride, tap in zip(image[-1 - len(taps) :], strides, taps)
    )
    operands, dtype = [t.full(x) for x in inputs], dtype_of(result.dtype)
    wide = t.emit(ops.Convolve(role, strides, leads), operands, dims_of(result), dtype.accumulator)
    return t.cast(wide, dtype)


def _windows(t: Translation, op: Any, coarse: Dims) -> tuple[Value, Dims, Dims]:
    """The pooled tensor with each spatial dimension cut into windows.

    Returns:
        The tensor, its dimensions before the cut but after cropping, and those inside a window.
    """
    x, dims = t.value(op.inputs[0]), list(dims_of(op.inputs[0]))
    first = len(dims) - 1 - len(op._ksize)
    cut, inner = list(dims[:first]), []
    for i, size in enumerate(op._ksize, first):
        x = t.resize(x, dims[i], coarse[i].size * size)
        dims[i] = Dim(dims[i].name, coarse[i].size * size)
        inner.append(Dim(f"_window_{i}", size))
        cut += [coarse[i], inner[-1]]
    return t.reshape(t.arrange(x, tuple(dims)), (*cut, dims[-1])), tuple(dims), tuple(inner)


def _share(t: Translation, x: Value, inner: Dims) -> Value:
    return t.map(Fn.DIVIDE, x, volume(inner))


def pool(t: Translation, op: Any) -> Value:
    x, _, inner = _windows(t, op, dims_of(op.outputs[0]))
    if op._pool_fn_string.startswith("MAX"):
        return t.reduce(x, inner, ops.Reduction.MAX)
    total = t.reduce(t.cast(x, x.dtype.accumulator), inner, ops.Reduction.SUM)
    return t.cast(_share(t, total, inner), x.dtype)


def pool_gradient(t: Translation, op: Any) -> Value:
    """Entries that tie for a window's maximum share its gradient evenly."""
    x, cropped, inner = _windows(t, op, dims_of(op.inputs[1]))
    _, y, dy = t.operands(op)
    if op._pool_fn_string.startswith("MAX"):
        wins, wide = t.map(Fn.EQUAL, x, y), dy.dtype.accumulator
        winners = t.reduce(t.cast(wins, wide), inner, ops.Reduction.SUM)
        share = t.map(Fn.DIVIDE, t.cast(dy, wide), t.map(Fn.MAXIMUM, winners, 1))
        dx = t.select(wins, t.cast(share, dy.dtype), 0)
    else:
        dx = _share(t, dy, inner)
    dx = t.reshape(t.arrange(dx, x.dims), cropped)
    for short, dim in zip(cropped, dims_of(op.outputs[0])):
        dx = t.resize(dx, short, dim.size)
    return dx
