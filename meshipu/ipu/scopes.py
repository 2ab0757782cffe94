"""Scopes that say where ops run."""

import contextlib
import contextvars
import numbers
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.tags import attribute_scope
from meshipu.errors import UserError
from meshipu.ipu._core import tags
from meshipu.ipu._tracing import binding, tracing
from meshipu.ipu._translation import host

__all__ = [
    "frontend_attribute",
    "ipu_jit_scope",
    "ipu_scope",
    "ipu_shard",
    "outside_compilation_scope",
    "partials_type",
    "stochastic_rounding",
]

_outside = contextvars.ContextVar("outside", default=False)


@contextlib.contextmanager
def ipu_scope(device: str) -> Iterator[None]:
    """Places ops on a device such as "/device:IPU:0", and makes variables resource variables."""
    if tf.executing_eagerly():
        raise UserError(
            "ipu_scope builds a graph, but eager execution is on. Call "
            "tf.compat.v1.disable_eager_execution(), or use `meshipu run --tf1`."
        )
    binding.watch(tf.get_default_graph())
    with tracing.resource_variables(), tf.device(device):
        yield


def ipu_shard(index: int | Iterable[int]) -> contextlib.AbstractContextManager[None]:
    """Runs the enclosed ops, their gradients and their variables on one IPU of each replica.

    Of several indices, the first counts.
    """
    shards = list(index) if isinstance(index, Iterable) else [index]
    if not shards or not all(isinstance(k, numbers.Integral) and int(k) >= 0 for k in shards):
        raise UserError(f"A shard is a whole number from 0 up, or a list of them, not {index!r}.")
    return tags.tagging([int(k) for k in shards])


@contextlib.contextmanager
def outside_compilation_scope(name: str = "outside") -> Iterator[None]:
    """Runs the enclosed ops on the host, once for each replica, in the middle of a program."""
    if not tracing.inside_program():
        raise UserError(
            "outside_compilation_scope is only allowed in XLA context, that is, in a function "
            "given to ipu_compiler.compile. Elsewhere, use tf.device('cpu')."
        )
    if _outside.get():
        raise UserError("Illegal nesting of outside_compilation_scope. One is enough.")
    token = _outside.set(True)
    try:
        with tf.name_scope(name) as scope, attribute_scope(host.ATTRIBUTE, scope.encode()):
            yield
    finally:
        _outside.reset(token)


def ipu_jit_scope(ipu_scope: Any) -> contextlib.AbstractContextManager[None]:
    """A hint to the IPU's compiler. It changes nothing."""
    return contextlib.nullcontext()


def stochastic_rounding(override: bool) -> contextlib.AbstractContextManager[None]:
    """A mode of the IPU's arithmetic. Logical devices always round to the nearest number."""
    return contextlib.nullcontext()


def partials_type(override_type: Any) -> contextlib.AbstractContextManager[None]:
    """A mode of the IPU's arithmetic. It changes nothing."""
    return contextlib.nullcontext()


def frontend_attribute(
    attribute_name: str, attribute_value: str, restore_to: str | None = None
) -> contextlib.AbstractContextManager[None]:
    """A hint to the IPU's compiler. It changes nothing."""
    return contextlib.nullcontext()
