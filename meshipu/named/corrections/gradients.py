"""Gradients that stock gets wrong, crashes on, or drops without a word."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.history import line_at
from meshipu.lines import line_of
from meshipu.named.corrections.common import stock, widen

_stock_reduce_gradient = mtf.ReduceOperation.gradient
_stock_slicewise_gradient = mtf.SlicewiseOperation.gradient


def _zeros_for_unused(op: Any, grad_ys: Sequence[Any]) -> list[Any]:
    return [mtf.zeros_like(y) if dy is None else dy for y, dy in zip(op.outputs, grad_ys)]


def min_max_gradient(op: Any, grad_ys: Sequence[Any]) -> list[Any]:
    """In a tie the first argument gets it, as in TensorFlow."""
    (dy,) = grad_ys
    first = mtf.cast(mtf.equal(op.inputs[0], op.outputs[0]), dy.dtype)
    grads = dy * first, dy * (1 - first)
    return [mtf.reduce_sum(dx, output_shape=x.shape) for x, dx in zip(op.inputs, grads)]


def reduce_gradient(op: Any, grad_ys: Sequence[Any]) -> list[Any]:
    """Entries that tie for a maximum or minimum share it evenly, as in TensorFlow."""
    if op._reduction_fn_string == "SUM":
        return list(_stock_reduce_gradient(op, grad_ys))
    (x,), (y,), dy = op.inputs, op.outputs, widen(grad_ys[0])
    winners = mtf.cast(mtf.equal(x, y), dy.dtype)
    count = mtf.maximum(mtf.reduce_sum(winners, output_shape=y.shape), 1)
    return [mtf.cast(mtf.multiply(winners, dy / count, x.shape), x.dtype)]


def unstack_gradient(op: Any, grad_ys: Sequence[Any]) -> list[Any]:
    return [mtf.stack(_zeros_for_unused(op, grad_ys), op._dim.name, op._axis)]


def slicewise_gradient(op: Any, grad_ys: Sequence[Any]) -> list[Any]:
    grads = _stock_slicewise_gradient(op, _zeros_for_unused(op, grad_ys))
    return [dx if x.dtype.is_floating else None for x, dx in zip(op.inputs, grads)]


def pool_gradient(op: Any, grad_ys: Sequence[Any]) -> list[Any]:
    """Gives no gradient to the trailing rows that no window covers."""
    x, y = op.inputs[0], op.outputs[0]
    spatial_dims = x.shape.dims[-len(op._ksize) - 1 : -1]
    left_over = {dim: dim.size % k for dim, k in zip(spatial_dims, op._ksize) if dim.size % k}
    for dim, rows in left_over.items():
        x = mtf.slice(x, 0, dim.size - rows, dim.name)
    dx = mtf.pool_backprop(x, y, grad_ys[0], op._ksize, op._strides, op._pool_fn_string)
    for dim, rows in left_over.items():
        dx = mtf.pad(dx, [0, rows], dim.name)
    return [dx]


class NoGradient(UserError, NotImplementedError):
    """An operation between the loss and a variable has no gradient."""


def refuse_gradient(op: Any, grad_ys: Sequence[Any]) -> NoReturn:
    raise NoGradient(
        f"Operation {op.name!r} ({type(op).__name__}) has no gradient. Put mtf.stop_gradient on "
        "its result, or give it one with mtf.custom_gradient."
    )


class _Differentiated:
    """An operation as `mtf.gradients` sees it. A loop's inputs include all that its body reads."""

    def __init__(self, op: Any) -> None:
        self._op, self.name, self.outputs = op, op.name, op.outputs
        if isinstance(op, mtf.WhileLoopOperation):
            self.inputs = list(_reads(op))
            self.has_gradient = any(y.dtype.is_floating for y in self.outputs)
        else:
            self.inputs, self.has_gradient = op.inputs, op.has_gradient

    def gradient(self, grad_ys: Sequence[Any]) -> Any:
        """A failure gets the line of the model's own gradient function, or of the operation."""
        try:
            return self._op.gradient(grad_ys)
        except UserError as error:
            error.at(line_of(error) or line_at(self._op))
            raise
        except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
            kind = NoGradient if isinstance(error, NotImplementedError) else UserError
            message = f"The gradient of operation {self.name!r} failed: {error}"
            raise kind(message).at(line_of(error) or line_at(self._op)) from error


def _reads(op: Any) -> Iterator[Any]:
    if op.has_gradient:
        yield from op.inputs
    if isinstance(op, mtf.WhileLoopOperation):
        yield from op._body_outputs
        for inner in op._body_ops:
            yield from _reads(inner)


def gradients(
    ys: Sequence[Any], xs: Sequence[Any], grad_ys: Any = None, operations: Any = None
) -> list[Any]:
    """Returns the gradient of the sum of `ys` for each of `xs`, or None where there is none."""
    operations = ys[0].graph.operations if operations is None else operations
    return list(stock.gradients(ys, xs, grad_ys, list(map(_Differentiated, operations))))


def recomputed_gradients(
    explicit_inputs: Sequence[Any],
    all_inputs: Sequence[Any],
    forward_operations: Sequence[Any],
    outputs: Sequence[Any],
    output_grads: Sequence[Any],
    control_dependencies: bool,
) -> list[Any]:
    """The gradient of `recompute_grad`. Its second forward pass waits through `mtf.depend`."""
    arrived = [dy for dy in output_grads if dy is not None][:1]
    held = [x for x in explicit_inputs if control_dependencies and x.dtype.is_floating]
    arguments = [mtf.depend(x, arrived) if x in held else x for x in all_inputs]
    graph = forward_operations[0].graph
    operations, copies = graph.clone_operations(
        forward_operations, dict(zip(all_inputs, arguments))
    )
    return gradients([copies[y] for y in outputs], arguments, output_grads, operations)
