"""Ops that stop a run because of its data, in words that can be found again in the error."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ir.ops import CheckRange
from meshipu.runtime import gpus
from meshipu.runtime.devices import host_of
from meshipu.runtime.functions import Tensor

_MARK = "meshipu refuses this batch: "


def require(condition: Tensor, before: str, number: Tensor, after: str) -> Any:
    """Fails the run unless `condition` holds. The words take no quotes, which would be escaped."""
    words = tf.strings.join([_MARK + before, tf.as_string(number), after])
    return tf.raw_ops.Assert(condition=condition, data=[words])


@contextlib.contextmanager
def passing_on(mark: str) -> Iterator[None]:
    """For the body of a `py_func`. An error with `mark` in it fails the run like `require`."""
    try:
        yield
    except Exception as error:
        found = re.search(rf"{mark}(.*)", f"{type(error).__name__}: {error}")
        if found:
            raise ValueError(f"[{_MARK}{found[1]}]") from None
        raise


def complaint_in(error: tf.errors.OpError) -> str | None:
    """The words of the `require` that caused `error`, if one did."""
    found = re.search(rf"{_MARK}((?:\[[^][\n]*\]|.)*?)\]", error.message)
    return found[1] if found else None


def enforce(check: CheckRange, indices: Tensor) -> Tensor:
    """Returns `indices`, once all are known to be in range."""
    with tf.device(_host_of(indices)):
        wide = tf.cast(indices, tf.int64)
        smallest, largest = tf.reduce_min(wide), tf.reduce_max(wide)
        worst = tf.where_v2(smallest < check.lowest, smallest, largest)
        fits = tf.logical_and(worst >= check.lowest, worst < check.size)
        checked = require(fits, f"{check.subject} ", worst, check.objection)
    with tf.device(indices.device), tf.control_dependencies([checked]):
        return tf.identity(indices)


def _host_of(x: Tensor) -> str:
    """A device near `x` that can handle text."""
    return host_of(x.device) if gpus.is_gpu(x.device) else str(x.device)
