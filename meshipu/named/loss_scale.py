"""Loss scaling, which keeps small float16 gradients from rounding to zero."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.named import mtf
from meshipu.named.corrections.common import widen

_SCALE = "loss_scale/scale"
_CLEAN_STEPS = "loss_scale/clean_steps"
_SMALLEST_SCALE, _LARGEST_SCALE = 1.0, 2.0**64


class LossScaleOptimizer(mtf.optimize.Optimizer):
    """Wraps an optimizer: scales the loss up, scales the gradients back, and skips overflows.

    A step in which any gradient is infinite or NaN, on any device, changes no weight and no slot.
    Return it as `ModelOutput.optimizer`, or call `gradients` and then `apply_grads`.

    Args:
        optimizer: Any Mesh TensorFlow optimizer.
        scale: A fixed scale. None makes it dynamic: an overflow halves it, and `growth_interval`
            steps without one double it. A dynamic scale is saved with the other variables.
        initial_scale: Where a dynamic scale starts; 32768 by default.
        growth_interval: 2000 by default.
    """

    def __init__(
        self,
        optimizer: Any,
        scale: float | None = None,
        *,
        initial_scale: float | None = None,
        growth_interval: int | None = None,
    ) -> None:
        is_plain = not isinstance(optimizer, type | LossScaleOptimizer)
        if not (is_plain and hasattr(optimizer, "apply_grads")):
            raise UserError(
                f"Cannot add loss scaling to {optimizer!r}. Wrap a plain Mesh TensorFlow "
                "optimizer, such as mtf.optimize.SgdOptimizer(0.1)."
            )
        if scale is not None and (initial_scale, growth_interval) != (None, None):
            raise UserError("A fixed loss scale takes neither initial_scale nor growth_interval.")
        for name, value in (("scale", scale), ("initial_scale", initial_scale)):
            if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
                raise UserError(f"The loss {name} must be a positive number, not {value!r}.")
        self._optimizer = optimizer
        self._fixed_scale = scale
        self._initial_scale = initial_scale or 2.0**15
        self._growth_interval = check_count("growth_interval", growth_interval) or 2000
        self._scaled_graph: Any = None

    def scaled(self, loss: Any) -> Any:
        """Returns `loss` times the scale, for those who compute the gradients themselves."""
        self._scaled_graph = loss.graph
        loss = widen(loss)
        return loss * mtf.cast(self._scale(loss.mesh), loss.dtype)

    def unscaled(self, grads: Sequence[Any]) -> list[Any]:
        """Returns the gradients of a `scaled` loss divided by the scale, in at least float32."""
        wide = [grad and widen(grad) for grad in grads]
        return [grad and grad / mtf.cast(self._scale(grad.mesh), grad.dtype) for grad in wide]

    def gradients(self, loss: Any, variables: Sequence[Any]) -> list[Any]:
        """Returns the true gradient of `loss` for each variable, or None where there is none."""
        if hasattr(self._optimizer, "gradients"):
            return self.unscaled(self._optimizer.gradients(self.scaled(loss), variables))
        return self.unscaled(mtf.gradients([self.scaled(loss)], [v.value for v in variables]))

    def apply_grads(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Returns the assignments of one step, given all of its unscaled gradients."""
        present = [grad for grad in grads if grad is not None]
        if not present:
            return []
        mesh = present[0].mesh
        if mesh.graph is not self._scaled_graph:
            raise UserError(
                "These gradients did not come from a scaled loss. Compute them with this "
                "optimizer's gradients(loss, variables) instead of mtf.gradients."
            )
        finite = _all_finite(present)
        updates = [_only_if(finite, op) for op in self._optimizer.apply_grads(grads, variables)]
        mtf.scalar_summary("loss_scale/value", self._scale(mesh))
        mtf.scalar_summary("loss_scale/skipped", mtf.to_float(mtf.logical_not(finite)))
        return updates + (self._adjust_scale(finite) if self._fixed_scale is None else [])

    def apply_grad(self, grad: Any, var: Any) -> list[Any]:
        raise UserError("Loss scaling must see all the gradients at once. Call apply_grads.")

    def _scale(self, mesh: Any) -> Any:
        if self._fixed_scale is not None:
            return mtf.constant(mesh, float(self._fixed_scale))
        return _state(mesh, _SCALE, self._initial_scale, tf.float32)

    def _adjust_scale(self, finite: Any) -> list[Any]:
        scale = self._scale(finite.mesh)
        clean_steps = _state(finite.mesh, _CLEAN_STEPS, 0, tf.int32)
        count = mtf.where(finite, clean_steps + 1, 0)
        grows = mtf.greater_equal(count, self._growth_interval)
        if_finite = mtf.where(grows, mtf.minimum(scale * 2, _LARGEST_SCALE), scale)
        new_scale = mtf.where(finite, if_finite, mtf.maximum(scale / 2, _SMALLEST_SCALE))
        return [mtf.assign(scale, new_scale), mtf.assign(clean_steps, mtf.where(grows, 0, count))]


def _state(mesh: Any, name: str, first_value: float, dtype: tf.DType) -> Any:
    """Returns the same scalar variable from whatever scope, or loop body, it is asked for."""
    scope = mesh.graph.captured_variable_scope
    known = mesh.graph.name_to_variable.get(f"{scope.name}/{name}".lstrip("/"))
    if known is not None:
        return known.value
    with tf.variable_scope(scope):
        initializer = tf.constant_initializer(first_value)
        return mtf.get_variable(mesh, name, [], dtype, initializer=initializer, trainable=False)


def _all_finite(grads: Sequence[Any]) -> Any:
    # Counts, unlike minima, can be added up on each device first, and then all-reduced together.
    counts = [mtf.reduce_sum(mtf.cwise(_one_unless_finite, [grad], tf.float32)) for grad in grads]
    return mtf.equal(mtf.add_n(counts), 0.0)


def _one_unless_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.logical_not(tf.math.is_finite(x)), tf.float32)


def _only_if(condition: Any, update: Any) -> Any:
    """Replaces an assignment by one that changes nothing unless `condition` holds."""
    increments = (mtf.assign_add_slice, mtf.assign_sub_slice)
    if not isinstance(update, mtf.Assign) or update.assign_fn not in (
        mtf.assign_slice,
        *increments,
    ):
        raise UserError(
            f"Loss scaling cannot skip the update {update.name!r}. The optimizer must return "
            "operations made by mtf.assign, mtf.assign_add or mtf.assign_sub."
        )
    values = []
    for variable, value in zip(update.variables, update.inputs):
        unchanged = 0 if update.assign_fn in increments else mtf.cast(variable.value, value.dtype)
        values.append(mtf.where(condition, value, unchanged, value.shape))
    update.graph.operations.remove(update)
    return mtf.Assign(update.variables, values, update.assign_fn)
