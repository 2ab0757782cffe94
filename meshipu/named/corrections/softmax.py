"""Softmax and the losses built on it, safe for masks of -1e9 and of minus infinity.

Everything is computed relative to the row's maximum, which is added back last or not at all:
next to -1e9, float32 has no room for the logarithm of a sum. The guards act on the reduced
tensors, so the large ones are only read, shifted, exponentiated and scaled.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.history import why_absent, why_unlike
from meshipu.named.corrections.common import as_tensor, called_by_library, widen
from meshipu.named.corrections.dimensions import require_dimensions
from meshipu.named.corrections.indices import (
    check,
    is_within,
    note_logits,
    one_hot_behind,
    unchecked,
)
from meshipu.named.operations import WithGradient


def _finite_or_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(tf.math.is_finite(x), x, tf.zeros_like(x))


def _one_if_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.where_v2(tf.equal(x, 0), tf.constant(1, x.dtype), x)


class _Exponentials:
    """The exponentials of `x` less each row's `shift`, and each row's `total` of them."""

    def __init__(self, x: Any, dim: Any, extra_logit: Any = None) -> None:
        self.x = x = widen(x)
        self.dim = dim = mtf.convert_to_dimension(dim)
        largest = mtf.reduce_max(mtf.stop_gradient(x), output_shape=x.shape - dim)
        if extra_logit is not None:
            extra_logit = mtf.stop_gradient(widen(as_tensor(extra_logit, x)))
            largest = mtf.maximum(largest, extra_logit)
        self.shift = mtf.cwise(_finite_or_zero, [largest], name="shift")
        self.values = mtf.exp(x - self.shift)
        self.total = mtf.reduce_sum(self.values, reduced_dim=dim)
        if extra_logit is not None:
            self.total += mtf.exp(extra_logit - self.shift)
        # Only a row that is all minus infinity has a total of zero.
        self.divisor = mtf.cwise(_one_if_zero, [self.total], name="divisor")

    def log(self, total: Any) -> Any:
        """Returns the logarithm of `total` or `divisor`; its gradient is the softmax."""

        # What a gradient reads must be an argument: `recompute_grad` swaps those for copies.
        def gradient(arguments: Sequence[Any], value: Any, dy: Any) -> list[Any]:
            x, shift, divisor = arguments
            return [mtf.multiply(mtf.exp(x - shift), dy / divisor, x.shape), None, None]

        arguments = [self.x, self.shift, self.divisor]
        return WithGradient(mtf.log(total), arguments, gradient, "log_total").outputs[0]


def reduce_logsumexp(
    x: Any, reduced_dim: Any, extra_logit: Any = None, name: str | None = None
) -> Any:
    """Returns log(sum(exp(x))) over `reduced_dim`, with `extra_logit` as one more term."""
    require_dimensions("reduce_logsumexp", x, reduced_dim=reduced_dim)
    if not called_by_library():
        note_logits(x, mtf.convert_to_dimension(reduced_dim))
    with tf.variable_scope(name, default_name="reduce_logsumexp"):
        rows = _Exponentials(x, reduced_dim, extra_logit)
        return mtf.cast(rows.log(rows.total) + rows.shift, x.dtype)


def log_softmax(x: Any, reduced_dim: Any, extra_logit: Any = None, name: str | None = None) -> Any:
    """Returns the logarithm of `softmax`."""
    require_dimensions("log_softmax", x, reduced_dim=reduced_dim)
    with tf.variable_scope(name, default_name="log_softmax"):
        rows = _Exponentials(x, reduced_dim, extra_logit)
        y = mtf.cast(rows.x - rows.shift - rows.log(rows.divisor), x.dtype)
    y.operation.classes = rows.dim  # What picks along this dimension is a label.
    return y


def softmax(x: Any, reduced_dim: Any, extra_logit: Any = None, name: str | None = None) -> Any:
    """Returns exp(x) / sum(exp(x)) over `reduced_dim`; zeros where a row is all minus infinity."""
    require_dimensions("softmax", x, reduced_dim=reduced_dim)
    with tf.variable_scope(name, default_name="softmax"):
        rows = _Exponentials(x, reduced_dim, extra_logit)

        def gradient(arguments: Sequence[Any], y: Any, dy: Any) -> list[Any]:
            return [y * (dy - mtf.reduce_sum(dy * y, reduced_dim=rows.dim))]

        y = WithGradient(rows.values / rows.divisor, [rows.x], gradient, "softmax").outputs[0]
        y = mtf.cast(y, x.dtype)
    y.operation.probabilities_of = rows.dim
    return y


def softmax_cross_entropy_with_logits(
    logits: Any, targets: Any, vocab_dim: Any, z_loss: float = 0.0
) -> Any:
    """Returns each example's cross-entropy, plus `z_loss` times its squared log-partition.

    Args:
        logits: `[..., vocab_dim]`. Minus infinity rules a class out.
        targets: Probabilities shaped like `logits`, or integer labels without `vocab_dim`.
            A label of -1 is padding, with no loss and no gradient. Any other outside the
            vocabulary stops the run, also behind `mtf.one_hot`.
        vocab_dim: The dimension of the classes.
        z_loss: Keeps the logits near log-probabilities.
    """
    if vocab_dim not in logits.shape.dims:
        raise UserError(
            f"The logits, {logits.shape}, lack the class dimension {vocab_dim}."
            + why_absent(logits, vocab_dim.name)
        )
    hard = targets.dtype.is_integer
    examples = logits.shape - vocab_dim
    expected = examples if hard else logits.shape
    if set(targets.shape.dims) != set(expected.dims):
        raise UserError(
            f"With logits of {logits.shape}, {targets.dtype.name} targets must have {expected}, "
            f"not {targets.shape}.{why_unlike(logits, targets.shape - [vocab_dim] + vocab_dim)}"
        )
    # Not "cross_entropy": programs give that name to their loss, and then look it up.
    with tf.variable_scope(None, default_name="softmax_cross_entropy_with_logits") as scope:
        rows = _Exponentials(logits, vocab_dim)
        log_total = rows.log(rows.divisor)
        if hard:
            with unchecked():
                picked = mtf.gather(rows.x, targets, vocab_dim, examples)
            one_hot = picked.operation.inputs[0].operation
            loss = log_total + (rows.shift - picked)
        else:
            one_hot = one_hot_behind(targets, smoothed=True)
            factors = [rows.x - rows.shift - log_total, mtf.broadcast(widen(targets), logits.shape)]
            terms = mtf.cwise(
                tf.math.multiply_no_nan,
                factors,
                grad_function=lambda op, dy: [dy * op.inputs[1], dy * op.inputs[0]],
            )
            loss = -mtf.reduce_sum(terms, reduced_dim=vocab_dim)
        if z_loss != 0:
            loss += z_loss * mtf.square(log_total + rows.shift)
        if one_hot is None or one_hot._output_dim != vocab_dim:
            return mtf.cast(loss, logits.dtype)
        # The transformer's programs mark a target that has no loss by negating it.
        check(one_hot, scope.name, "the label", any_negative=called_by_library())
        (labels,) = one_hot.inputs
        if hard or not called_by_library():
            loss = mtf.where(is_within(labels, 0, vocab_dim.size), loss, 0, examples)
        loss = mtf.cast(loss, logits.dtype)
    loss.operation.labels = labels  # An Estimator leaves their padding out of its means.
    return loss


def sigmoid_cross_entropy_with_logits(logits: Any, targets: Any) -> Any:
    """Returns the element-wise cross-entropy of `targets` under sigmoid(`logits`)."""
    if logits.shape != targets.shape:
        raise UserError(
            f"The logits have {logits.shape} but the targets have {targets.shape}."
            + why_unlike(logits, targets.shape)
        )

    def gradient(op: Any, dy: Any) -> list[Any]:
        x, z = op.inputs
        return [(mtf.sigmoid(x) - z) * dy, -x * dy]

    loss = mtf.cwise(
        lambda x, z: tf.nn.sigmoid_cross_entropy_with_logits(labels=z, logits=x),
        [widen(logits), widen(targets)],
        grad_function=gradient,
        name="sigmoid_cross_entropy",
    )
    return mtf.cast(loss, logits.dtype)
