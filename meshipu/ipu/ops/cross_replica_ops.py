"""Sums and means over replicas."""

import numbers
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._core.markers import Collective, mark
from meshipu.ipu._tracing import tracing
from meshipu.runtime.functions import Tensor

__all__ = ["assume_equal_across_replicas", "cross_replica_mean", "cross_replica_sum"]


def cross_replica_sum(
    x: Any, replica_group_size: int | None = None, name: str | None = None
) -> Any:
    """The sum of `x` over all replicas, or over each run of `replica_group_size` of them.

    Its gradient is the same sum of the incoming gradients. 16-bit numbers are added in 32 bits.
    """
    return _reduce(x, replica_group_size, name or "cross_replica_sum", mean=False)


def cross_replica_mean(
    x: Any, replica_group_size: int | None = None, name: str | None = None
) -> Any:
    """Like `cross_replica_sum`, divided by the size of the group."""
    return _reduce(x, replica_group_size, name or "cross_replica_mean", mean=True)


def assume_equal_across_replicas(tensors: Any, inplace: bool = False) -> Any:
    """An identity on a nest. Replicas' conditions are compared at run time, not assumed equal."""
    return tf.nest.map_structure(tf.identity, tensors)


def check_group_size(size: Any, name: str) -> None:
    if not isinstance(size, numbers.Integral) or int(size) < 1:
        raise UserError(f"{name} must be a whole number of replicas, at least 1, not {size!r}.")


def _reduce(x: Any, group_size: int | None, name: str, mean: bool) -> Tensor:
    if group_size not in (None, 0):
        check_group_size(group_size, "replica_group_size")

    def on_each_replica(x: Tensor) -> Tensor:
        wide = tf.cast(x, tf.float32) if x.dtype in (tf.float16, tf.bfloat16) else x
        total = mark(Collective(False, group_size), [wide], [wide], "sum").outputs[0]
        if mean:
            size = tf.cast(group_size or tracing.given("replicas", tf.int32), total.dtype)
            total = tf.truncatediv(total, size) if x.dtype.is_integer else total / size
        return tf.cast(total, x.dtype)

    @tf.custom_gradient
    def reduce(x: Tensor) -> tuple[Tensor, Any]:
        result = tracing.on_device(lambda: on_each_replica(x))
        return result, lambda gradient: _reduce(gradient, group_size, name, mean)

    with tf.name_scope(name):
        x = tf.convert_to_tensor(x)
        if not (x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_complex):
            raise TypeError(f"Replicas can only add numbers, but {x.name!r} is {x.dtype.name}.")
        return reduce(x)
