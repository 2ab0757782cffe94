"""Decides which indices must be in range: labels, and those into a variable's table.

Every lookup of Mesh TensorFlow goes through a one-hot tensor, which is all zeros for an index out
of range. A check is a note on that tensor's operation, and is carried out when it is lowered.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.ir.ops import CheckRange
from meshipu.named.corrections.common import stock
from meshipu.named.corrections.dimensions import require_dimensions
from meshipu.runtime.refusal import enforce

_stock_lower_one_hot = mtf.OneHotOperation.lower


class _Policy(NamedTuple):
    """The lowest index that passes, or None for no checks, and whether every gather has one."""

    lowest: int | None = -1
    everywhere: bool = False


_DEFAULT = _Policy()
_policy = contextvars.ContextVar("policy", default=_DEFAULT)
# For each tensor that has been asked about, the name of a variable if it is that one's table.
_tables: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def _following(policy: _Policy) -> Iterator[None]:
    token = _policy.set(policy)
    try:
        yield
    finally:
        _policy.reset(token)


def checked_indices(allow_padding: bool = True) -> contextlib.AbstractContextManager[None]:
    """Makes every gather built inside fail on an index out of range, also one of activations.

    Labels, and indices into a variable's table, are checked without this.

    Args:
        allow_padding: Whether -1 passes.
    """
    return _following(_Policy(-1 if allow_padding else 0, everywhere=True))


def unchecked() -> contextlib.AbstractContextManager[None]:
    """For code that counts on zeros for an index out of range."""
    return _following(_Policy(lowest=None))


def range_of(one_hot: Any) -> CheckRange | None:
    """The range that the indices of a one-hot operation must lie in, if any."""
    return getattr(one_hot, "index_range", None)


def check(one_hot: Any, operation: str, what: str, any_negative: bool = False) -> None:
    """Notes on a one-hot operation that `operation` takes its indices as `what`."""
    policy, dim, earlier = _policy.get(), one_hot._output_dim, range_of(one_hot)
    if policy.lowest is None:
        return
    lowest = tf.int64.min if any_negative and not policy.everywhere else policy.lowest
    if earlier is None or earlier.lowest < lowest:
        subject = f"Operation {operation} got {what}"
        one_hot.index_range = CheckRange(subject, dim.name, dim.size, lowest)


def one_hot_behind(x: Any, smoothed: bool = False) -> Any:
    """The one-hot operation whose result `x` is, through casts and, if asked, label smoothing."""
    passes = (mtf.StopGradient, mtf.ScalarMultiplyOperation)
    passes += (mtf.ScalarAddOperation,) * smoothed
    op = x.operation
    while isinstance(op, passes) or is_cast(op):
        op = op.inputs[0].operation
    return op if isinstance(op, mtf.OneHotOperation) else None


def is_cast(op: Any) -> bool:
    function = getattr(op, "_tf_fn", None)
    return getattr(function, "__qualname__", "").startswith("cast.<locals>.")


def check_lookups(product: Any, name: str) -> None:
    """Checks each one-hot factor of an einsum that picks from a table, or log-probabilities."""
    for one_hot in filter(None, map(one_hot_behind, product.inputs)):
        dim = one_hot._output_dim
        for x in (x for x in product.inputs if dim in x.shape.dims):
            if _classes_of(x) == dim:
                check(one_hot, name, "the label")
            elif dim not in product.outputs[0].shape.dims and (table := _table_of(x)):
                check(one_hot, f"{name}, which looks up {table},", "the index")


def note_logits(x: Any, dim: Any) -> None:
    """Has whatever picks from `x` along `dim` be a label, also if it has been built already."""
    x.operation.classes = dim
    for op in x.graph.operations:
        if isinstance(op, mtf.EinsumOperation) and any(y is x for y in op.inputs):
            for one_hot in filter(None, map(one_hot_behind, op.inputs)):
                if one_hot._output_dim == dim and not range_of(one_hot):
                    check(one_hot, op.name, "the label")


def _classes_of(x: Any) -> Any:
    """The dimension of the classes, if `x` is logits or log-probabilities."""
    if getattr(x.operation, "_tf_fn", None) is not tf.math.log:
        return getattr(x.operation, "classes", None)
    op = x.operation.inputs[0].operation
    op = op.inputs[0].operation if isinstance(op, mtf.ScalarAddOperation) else op
    return getattr(op, "probabilities_of", None)


def _table_of(tensor: Any) -> str | None:
    """A table is made of variables, and of nothing that adds a dimension, as a batch would."""
    pending = [tensor]
    while pending:
        x = pending.pop()
        if isinstance(x.operation, mtf.Variable):
            _tables[x] = x.operation.name
        elif unknown := [y for y in _sources(x) if y not in _tables]:
            pending += [x, *unknown]
        else:
            tables = [y for y in _sources(x) if _tables[y]]
            dims = {dim for y in tables for dim in y.shape.dims}
            is_table = tables and all(dims.issuperset(y.shape.dims) for y in _sources(x))
            _tables[x] = _tables[max(tables, key=lambda y: y.size)] if is_table else None
    return _tables[tensor]


def _sources(x: Any) -> Sequence[Any]:
    op = x.operation
    if not isinstance(op, mtf.WhileLoopOperation):
        return list(op.inputs)
    # A loop's values are what they start as. Its blocks may still be under construction.
    groups = (getattr(op, name, ()) for name in ("_cond_inputs", "_body_inputs", "outputs"))
    return [first for group in groups for y, first in zip(group, op.inputs) if y is x]


def gather(weights: Any, indices: Any, dim: Any, output_shape: Any = None) -> Any:
    """Picks the entries of `weights` at `indices` along `dim`. An index of -1 gives zeros.

    Any other index out of range stops the run if `weights` is a variable's table or comes from
    `log_softmax`, and otherwise gives zeros too.
    """
    require_dimensions("gather", weights, dim=dim)
    if weights.dtype == tf.bool:
        return mtf.cast(gather(mtf.to_float(weights), indices, dim, output_shape), tf.bool)
    with unchecked():
        picked = stock.gather(weights, indices, dim, output_shape)
    lookup, name = picked.operation, f"{tf.get_variable_scope().name}/gather".lstrip("/")
    check_lookups(lookup, name)
    if _policy.get().everywhere:
        check(lookup.inputs[0].operation, f"{name}, which looks up {weights.name},", "the index")
    return picked


def lower_one_hot(op: Any, lowering: Any) -> None:
    """On a stock mesh."""
    allowed, (indices,) = range_of(op), op.inputs
    given = lowering.tensors[indices]
    if allowed:
        lowering.tensors[indices] = lowering.mesh_impl(op).slicewise(
            lambda x: enforce(allowed, x), given
        )
    _stock_lower_one_hot(op, lowering)
    lowering.tensors[indices] = given


def is_within(indices: Any, start: int, stop: int) -> Any:
    """Returns start <= indices < stop, even for bounds that the indices' dtype cannot hold."""

    def compare(x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.int64)
        return tf.logical_and(x >= start, x < stop)

    return mtf.cwise(compare, [indices], output_dtype=tf.bool, name="is_within")
