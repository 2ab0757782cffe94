"""Looks inside a running program."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.ipu._core.markers import Loop
from meshipu.ipu._tracing import tracing

__all__ = ["fifo", "get_current_iteration_counter", "print_tensor", "remap", "remap_deduce"]


def print_tensor(input: Any, name: str = "") -> Any:
    """An op that prints a whole tensor to standard error. Return it, or depend on it."""
    x = tf.convert_to_tensor(input)
    return tf.print(f"{name or 'tensor'}:", x, summarize=-1)


def get_current_iteration_counter(
    name: str | None = None, *, lower_into_pipeline_stage: bool = False
) -> tf.Tensor:
    """The number, from 0, of a micro-batch in its pipeline's round, or of a loop's iteration."""
    return tf.identity(_loop("get_current_iteration_counter").index, name)


def fifo(x: Any, depth: int, offload: bool = False, name: str | None = None) -> tf.Tensor:
    """What `x` was `depth` iterations ago, and zeros in a loop's first `depth` iterations."""
    check_count("depth", depth, least=0)
    loop, x = _loop("fifo"), tf.convert_to_tensor(x)
    if not x.shape.is_fully_defined():
        raise UserError(f"fifo needs a tensor whose shape is known, not {x.shape}.")
    with tf.name_scope(name, "fifo"):
        waiting = loop.carry([depth, *x.shape], x.dtype)
        joined = tf.concat([waiting.value, x[None]], 0)
        waiting.set(joined[1:])
        return joined[0]


def remap(x: Any, name: str | None = None) -> tf.Tensor:
    """An identity. On the hardware, the copy lies on other tiles."""
    return tf.identity(x, name or "remap")


remap_deduce = remap


def _loop(who: str) -> Loop:
    if (loop := tracing.innermost_loop()) is None:
        raise UserError(f"Call {who} in a pipeline's stage, or in the body of one of ipu.loops.")
    return loop
