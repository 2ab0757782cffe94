"""AdamW, clipping by the global norm, and schedules of the learning rate."""

import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import mtf
from meshipu.errors import UserError, check_count
from meshipu.nn.layers import wide_dtype, widen

# The learning rate, given the number of steps that are done, as a float32 TensorFlow scalar.
Schedule = Callable[[Any], Any]


class AdamW(mtf.optimize.Optimizer):
    """Adam with bias correction and decoupled weight decay, as in `torch.optim.AdamW`.

    The correction follows the number of updates that the moments have had. So a warm start begins
    it afresh, and a step that loss scaling skips does not count.

    Args:
        learning_rate: A number, or a function of the global step such as `warmup_cosine(...)`.
        weight_decay: Each step takes this times the learning rate off a weight, as a fraction.
        beta_1: How much of the gradients' running mean each step keeps.
        beta_2: The same for their squares.
        epsilon: Added to the root of the mean square.
        decays: A function that tells whether an `mtf.Variable` decays. By default all do but
            biases and the scales of norms, which it knows by their names.
    """

    def __init__(
        self,
        learning_rate: float | Schedule,
        weight_decay: float = 0.01,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        decays: Callable[[Any], bool] | None = None,
    ) -> None:
        if not callable(learning_rate):
            _check("learning_rate", learning_rate, "a schedule or a number, at least 0")
        for name, value in (("weight_decay", weight_decay), ("epsilon", epsilon)):
            _check(name, value, "a number, at least 0")
        for name, value in (("beta_1", beta_1), ("beta_2", beta_2)):
            _check(name, value, "at least 0 and below 1", lambda x: 0 <= x < 1)
        if not (decays is None or callable(decays)):
            raise UserError(
                f"decays is {decays!r}; it must be a function of a variable, such as "
                "lambda variable: 'embedding' not in variable.name."
            )
        self.learning_rate, self.weight_decay, self.epsilon = learning_rate, weight_decay, epsilon
        self.beta_1, self.beta_2 = beta_1, beta_2
        self._decays = decays or _is_no_bias_or_scale

    def apply_grads(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Returns the assignments of one step. A variable whose gradient is None stays fixed."""
        reached = {v: grad for grad, v in zip(grads, variables, strict=True) if grad is not None}
        if not reached:
            return []
        # Named like a slot, the count is warm-started along with the moments, or not at all.
        first = min(reached, key=lambda variable: variable.name)
        done = _slot(first, "adam_steps", [], tf.int32)
        count, rate = done + 1, self._rate(first.mesh)
        step_size = rate / _correction(self.beta_1, count)
        root_scale = mtf.rsqrt(_correction(self.beta_2, count))
        shrink = rate * self.weight_decay
        updates = [mtf.assign(done, count)]
        for variable, grad in reached.items():
            decays = self.weight_decay and self._decays(variable)
            updates += self._step(variable, grad, step_size, root_scale, shrink if decays else None)
        return list(first.graph.combine_assignments(updates))

    def apply_grad(self, grad: Any, var: Any) -> list[Any]:
        return self.apply_grads([grad], [var])

    def _rate(self, mesh: Any) -> Any:
        rate = self.learning_rate
        if callable(rate):
            rate = rate(tf.cast(tf.train.get_or_create_global_step(), tf.float32))
        return mtf.import_tf_tensor(mesh, tf.cast(rate, tf.float32), [], name="learning_rate")

    def _step(
        self, variable: Any, grad: Any, step_size: Any, root_scale: Any, shrink: Any
    ) -> list[Any]:
        """All that is not a scalar is element-wise, so the compiler makes one kernel of it."""
        dtype = wide_dtype(variable.slice_dtype)
        grad, weight = mtf.cast(grad, dtype), mtf.cast(variable.value, dtype)
        mean, square = (_slot(variable, x, variable.shape, dtype) for x in ("adam_m", "adam_v"))
        new_mean = mean * self.beta_1 + grad * (1 - self.beta_1)
        new_square = square * self.beta_2 + mtf.square(grad) * (1 - self.beta_2)
        root = mtf.sqrt(new_square) * mtf.cast(root_scale, dtype)
        change = new_mean * mtf.cast(step_size, dtype) / (root + self.epsilon)
        if shrink is not None:
            change += weight * mtf.cast(shrink, dtype)
        moments = [mtf.assign(mean, new_mean), mtf.assign(square, new_square)]
        if variable.activation_dtype != variable.slice_dtype:  # `weight` has lost digits.
            return [mtf.assign_sub(variable, change), *moments]
        # Subtracting in place would be a second pass over the weight.
        return [mtf.assign(variable, weight - change), *moments]


class Clipped(mtf.optimize.Optimizer):
    """Wraps an optimizer, and scales all gradients alike so that their norm is at most `max_norm`.

    The norm is that of all their entries as one vector, as in `torch.nn.utils.clip_grad_norm_`.
    """

    def __init__(self, optimizer: Any, max_norm: float) -> None:
        if isinstance(optimizer, type) or not hasattr(optimizer, "apply_grads"):
            raise UserError(
                f"Cannot clip the gradients of {optimizer!r}. Wrap a Mesh TensorFlow optimizer, "
                "such as AdamW(3e-4)."
            )
        _check("max_norm", max_norm, "a number above 0", lambda x: x > 0)
        self.optimizer, self.max_norm = optimizer, max_norm

    def gradients(self, loss: Any, variables: Sequence[Any]) -> list[Any]:
        """Returns the gradient of `loss` for each variable, unclipped, or None if there is none."""
        if hasattr(self.optimizer, "gradients"):
            return list(self.optimizer.gradients(loss, variables))
        return list(mtf.gradients([loss], [variable.value for variable in variables]))

    def apply_grads(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        """Returns the assignments of one step, given all of its gradients."""
        present = [grad for grad in grads if grad is not None]
        if not present:
            return []
        squares = [mtf.to_float(mtf.reduce_sum(mtf.square(widen(grad)))) for grad in present]
        factor = mtf.minimum(self.max_norm / (mtf.sqrt(mtf.add_n(squares)) + 1e-6), 1.0)
        clipped = [
            grad and widen(grad) * mtf.cast(factor, wide_dtype(grad.dtype)) for grad in grads
        ]
        return list(self.optimizer.apply_grads(clipped, variables))

    def apply_grad(self, grad: Any, var: Any) -> list[Any]:
        raise UserError("Clipping must see all the gradients at once. Call apply_grads.")


def warmup_cosine(
    peak: float, warmup_steps: int, decay_steps: int, floor: float = 0.05
) -> Schedule:
    """Half a cosine, from `peak` down to `floor` times that at step `decay_steps`, where it stays.

    The first `warmup_steps` steps take a linearly growing share of it. Steps count from 1, so
    none has a rate of 0 unless `floor` is.
    """
    return _schedule(
        peak, warmup_steps, decay_steps, floor, lambda x: (1 + tf.cos(math.pi * x)) / 2
    )


def warmup_linear(
    peak: float, warmup_steps: int, decay_steps: int, floor: float = 0.05
) -> Schedule:
    """As `warmup_cosine`, with a straight line in place of the cosine."""
    return _schedule(peak, warmup_steps, decay_steps, floor, lambda x: 1 - x)


def _schedule(
    peak: float, warmup_steps: int, decay_steps: int, floor: float, fall: Callable[[Any], Any]
) -> Schedule:
    """`fall` goes from 1 to 0 as its argument goes from 0 to 1."""
    _check("peak", peak, "a number, at least 0")
    _check("floor", floor, "a share of the peak, from 0 to 1", lambda x: 0 <= x <= 1)
    check_count("warmup_steps", warmup_steps, least=0)
    check_count("decay_steps", decay_steps)

    def rate(done: Any) -> Any:
        step = tf.cast(done, tf.float32) + 1
        warmup = tf.minimum(step / max(warmup_steps, 1), 1.0)
        return peak * warmup * (floor + (1 - floor) * fall(tf.minimum(step / decay_steps, 1.0)))

    return rate


def _check(
    name: str, value: Any, rule: str, holds: Callable[[Any], bool] = lambda x: 0 <= x < math.inf
) -> None:
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and holds(value)):
        raise UserError(f"{name} is {value!r}; it must be {rule}.")


def _is_no_bias_or_scale(variable: Any) -> bool:
    """A norm's scope may hold a whole layer, so there only vectors are taken for its own."""
    name = variable.name.lower()
    if variable.shape.ndims <= 1 and "norm" in name:
        return False
    return not re.search("bias|scale|norm", name.rpartition("/")[2])


def _slot(variable: Any, name: str, shape: Any, dtype: tf.DType) -> Any:
    name, zeros = f"{variable.name}/{name}", tf.zeros_initializer()
    return mtf.get_variable(variable.mesh, name, shape, dtype, initializer=zeros, trainable=False)


def _correction(beta: float, count: Any) -> Any:
    """Returns 1 - beta**count. Written so, it would lose half of float32's digits."""
    exponent = mtf.to_float(count) * (math.log(beta) if beta else -math.inf)
    return -mtf.cwise(tf.math.expm1, [exponent])
