"""Loops and branches that span devices.

They are made of TensorFlow's small control-flow ops, so that each device advances by itself, and
each value stays on the device that computes it from one iteration to the next.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import control_flow, graphs
from meshipu.runtime.functions import Tensor

_PLUMBING = frozenset({"Enter", "Exit", "Identity", "LoopCond", "Merge", "NextIteration", "Switch"})


def while_loop(
    condition: Callable[..., Tensor],
    body: Callable[..., Sequence[Tensor]],
    initial: Sequence[Tensor],
    **options: Any,
) -> list[Tensor]:
    """`tf.while_loop` over a flat list of tensors, whose static shapes are forgotten."""
    with _spanning_devices():
        final = tf.while_loop(
            condition,
            lambda *state: list(body(*state)),
            list(initial),
            shape_invariants=[tf.TensorShape(None)] * len(initial),
            return_same_structure=True,
            **options,
        )
    return list(final)


def cond(
    predicate: Tensor,
    if_true: Callable[[], Sequence[Tensor]],
    if_false: Callable[[], Sequence[Tensor]],
) -> list[Tensor]:
    """`tf.cond` over flat lists of tensors."""
    with _spanning_devices():
        return list(
            tf.cond(predicate, lambda: list(if_true()), lambda: list(if_false()), strict=True)
        )


def barrier(groups: Iterable[Iterable[Any]], name: str) -> Any:
    """An op that runs once all the tensors and ops in `groups` have."""
    with _after(x for group in groups for x in group):
        return tf.no_op(name)


def token(after: Iterable[Any]) -> Tensor:
    """A tensor that stands for the completion of some tensors and ops."""
    with _after(after):
        return tf.constant(True, name="done")


def _after(awaited: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    if tf.executing_eagerly():
        return contextlib.nullcontext()
    ops = (x if isinstance(x, tf.Operation) else x.op for x in awaited)
    return tf.control_dependencies(list(dict.fromkeys(ops)))


@contextlib.contextmanager
def _spanning_devices() -> Iterator[None]:
    """TensorFlow would leave the ops that carry values around on its default device."""
    if tf.executing_eagerly() or graphs.Context().is_in_function:
        yield
        return
    graph = tf.get_default_graph()
    outermost, start = not graphs.Context().is_in_control_flow, graph.num_operations()
    with control_flow.functional(False):
        yield
    if not outermost:
        return
    loose = [op for op in graph.get_operations()[start:] if _is_loose(op)]
    for op in loose:
        if op.type != "Enter":
            graphs.set_device(op, _nearest_device(op, _producers))
    for op in loose:
        if not op.device:
            graphs.set_device(op, _nearest_device(op, _consumers))


def _is_loose(op: Any) -> bool:
    if op.type not in _PLUMBING or op.device or graphs.colocated_with(op):
        return False
    return bool(op.outputs[0].dtype != tf.resource)


def _producers(op: Any) -> list[Any]:
    return [x.op for x in op.inputs[: 1 if op.type == "Switch" else None] if x.op.type != "Enter"]


def _consumers(op: Any) -> list[Any]:
    return [consumer for x in op.outputs for consumer in x.consumers()]


def _nearest_device(start: Any, neighbours: Callable[[Any], list[Any]]) -> str:
    pending, seen = collections.deque([start]), {start}
    while pending:
        op = pending.popleft()
        if op.device:
            return str(op.device)
        if op.type in _PLUMBING:
            pending += [other for other in neighbours(op) if other not in seen]
            seen.update(pending)
    return ""
