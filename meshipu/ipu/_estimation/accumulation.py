"""Cuts a loop's iterations into groups that make one update, and tells an estimator their size."""

import math
import numbers
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._core.markers import Loop
from meshipu.ipu._tracing import tracing
from meshipu.runtime.functions import Tensor

# A collection whose key is not a string stays out of exported graphs.
_KEY = ("meshipu_accumulation",)


def check(size: Any, name: str) -> None:
    if not tf.is_tensor(size) and not (isinstance(size, numbers.Integral) and int(size) > 0):
        raise UserError(f"{name} must be a positive number, but it is {size!r}.")


def position(loop: Loop, size: Any) -> Tensor:
    """An iteration's number in its group, from 0. The run fails if the last group is cut short."""
    if not tf.is_tensor(size):
        tf.add_to_collection(_KEY, size)
    count, checks = tf.cast(size, tf.int32), []
    if loop.count is not None:
        length = tf.get_static_value(loop.count) or "a fed number of"
        problem = (
            f"{_subject(size)} inside a loop with {length} iterations. The first "
            "number must divide the second, or the last gradients would never be applied."
        )
        checks.append(tracing.fail_unless(tf.equal(loop.count % count, 0), problem))
    elif loop.condition is not None:
        problem = (
            f"{_subject(size)} inside a while_loop that ended between two updates, so the last "
            "gradients were not applied. End it after a multiple of that number of iterations."
        )
        is_whole = loop.condition | tf.equal(loop.index % count, 0)
        with tf.control_dependencies([tracing.fail_unless(is_whole, problem)]):
            loop.condition = tf.identity(loop.condition)
    with tf.control_dependencies(checks):
        return loop.index % count


def needs_loop(size: Any) -> str:
    return f"{_subject(size)} which is not inside a training loop. Put it in loops.repeat."


def period() -> int:
    """The fewest iterations after which no optimizer holds a partial sum."""
    return math.lcm(*tf.get_collection(_KEY))


def _subject(size: Any) -> str:
    known = tf.get_static_value(size) or "a fed"
    return f"Detected a gradient accumulation operation with {known} number of mini batches"
