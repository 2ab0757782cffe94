"""Optimizer steps. Each works in float32 when the activations have 16 bits."""

import copy
import logging
import re
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError
from meshipu.named.corrections.common import wide_dtype, widen

_stock_sgd_step = mtf.optimize.SgdOptimizer.apply_grad


def _slot(var: Any, suffix: str, dtype: Any = tf.float32) -> Any:
    zeros = tf.zeros_initializer()
    name = var.name + suffix
    return mtf.get_variable(var.mesh, name, var.shape, dtype, initializer=zeros, trainable=False)


def _no_step(var: Any) -> list[Any]:
    logging.getLogger("meshipu").warning("Variable %s has no gradient and stays fixed.", var.name)
    return []


def sgd_step(optimizer: Any, grad: Any, var: Any) -> list[Any]:
    return _no_step(var) if grad is None else list(_stock_sgd_step(optimizer, widen(grad), var))


def momentum_step(optimizer: Any, grad: Any, var: Any) -> list[Any]:
    if grad is None:
        return _no_step(var)
    dtype = mtf.VariableDType(var.master_dtype, var.slice_dtype, wide_dtype(var.activation_dtype))
    velocity = _slot(var, "_momentum_v", dtype)
    with tf.variable_scope(var.name + "/sgd_momentum"):
        step = velocity * optimizer.momentum + widen(grad) * optimizer.lr
        return [mtf.assign(velocity, step), mtf.assign_sub(var, step)]


def adam_step(optimizer: Any, grad: Any, var: Any) -> list[Any]:
    if grad is None:
        return _no_step(var)
    grad = mtf.to_float(grad)
    mean, mean_square = _slot(var, "/adam_m"), _slot(var, "/adam_v")
    new_mean = mean * optimizer.beta_1 + grad * (1.0 - optimizer.beta_1)
    new_square = mean_square * optimizer.beta_2 + mtf.square(grad) * (1.0 - optimizer.beta_2)
    direction = new_mean / (mtf.sqrt(new_square) + optimizer.epsilon)
    if optimizer._do_use_weight_decay(var.name):
        direction += mtf.to_float(var.value) * optimizer.weight_decay_rate
    return [
        mtf.assign_sub(var, direction * optimizer.learning_rate),
        mtf.assign(mean, new_mean),
        mtf.assign(mean_square, new_square),
    ]


def with_schedules(base: Any, rate: str) -> Callable[..., list[Any]]:
    """The step of a `base` optimizer whose attribute `rate` depends on the variable's name.

    Of the patterns in `variable_search` that match, the last one picks the schedule.
    """

    def step(optimizer: Any, grad: Any, var: Any) -> list[Any]:
        patterns, schedules = optimizer.variable_search, optimizer.alt_lr_schedules
        if patterns is not None and schedules is not None:
            if len(patterns) != len(schedules):
                raise UserError(
                    f"variable_search has {len(patterns)} patterns but alt_lr_schedules has "
                    f"{len(schedules)} schedules. Give one for each, or None for the usual rate."
                )
            matches = [s for pattern, s in zip(patterns, schedules) if re.search(pattern, var.name)]
            if matches:
                (own,) = mtf.optimize.compute_lr_for_step(matches[-1:], getattr(optimizer, rate))
                optimizer = copy.copy(optimizer)
                setattr(optimizer, rate, own)
        return list(base.apply_grad(optimizer, grad, var))

    return step
