"""Loops on the mesh."""

from collections.abc import Callable, Sequence
from typing import Any

from meshipu.errors import UserError
from meshipu.named.corrections.common import stock


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    inputs: Sequence[Any],
    num_loop_vars: int | None = None,
    has_accumulators: bool = False,
    **kwargs: Any,
) -> list[Any]:
    """Replaces `inputs` by `body_fn(*inputs)` while `cond_fn(*inputs)` holds. It has no gradient.

    Args:
        cond_fn: Returns a bool scalar.
        body_fn: Returns the next values, followed by any values to accumulate.
        inputs: The first values.
        num_loop_vars: If given, only this many of the final values are returned.
        has_accumulators: Whether to sum the body's extra outputs, and return the sums last.
        **kwargs: For `tf.while_loop`.
    """
    if num_loop_vars is not None and num_loop_vars < 1:
        raise UserError(f"num_loop_vars must be at least 1, not {num_loop_vars}.")
    outputs = stock.while_loop(cond_fn, body_fn, list(inputs), None, has_accumulators, **kwargs)
    return [*outputs[: len(inputs)][:num_loop_vars], *outputs[len(inputs) :]]


def serialize_training_step(
    features: dict[str, Any], model_fn: Callable[..., Any], batch_dim: Any, num_splits: int
) -> Any:
    """Runs `model_fn` on `num_splits` parts of the batch in turn; returns gradients and outputs.

    Gradients, and outputs that lack the batch dimension, are summed over the parts: divide a
    mean loss by `num_splits`.
    """
    if num_splits < 1 or batch_dim.size % num_splits:
        divisors = [n for n in range(1, batch_dim.size + 1) if batch_dim.size % n == 0]
        raise UserError(
            f"Cannot cut dimension {batch_dim.name!r} (size {batch_dim.size}) into {num_splits} "
            f"equal parts. These numbers of parts work, on any mesh: {divisors}."
        )
    return stock.serialize_training_step(features, model_fn, batch_dim, num_splits)
