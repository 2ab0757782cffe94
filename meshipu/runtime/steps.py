"""Training steps as TensorFlow sees them: repeated in a loop, or grouped by the user."""

import collections
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.errors import UserError
from meshipu.runtime import control_flow
from meshipu.runtime.functions import Tensor
from meshipu.runtime.host_ops import Replay, ancestors

StepBuilder = Callable[[Callable[[Tensor], Tensor], Tensor], tuple[Any, list[Tensor]]]

_INCREMENTS = frozenset({"Assign", "AssignAdd", "AssignAddVariableOp", "AssignVariableOp"})


def repeat_steps(step: StepBuilder, count: Any, specs: Sequence[Any]) -> tuple[Any, list[Tensor]]:
    """Takes `count` steps in one run. A step draws its input only once the one before is done.

    Args:
        step: Given what to call on each tensor from outside the loop, and whether it is the last,
            returns an op and tensors.
        count: A number or a scalar tensor.
        specs: The types of the step's tensors.
    """
    if not tf.is_tensor(count) and not (isinstance(count, numbers.Integral) and int(count) >= 1):
        raise UserError(f"A run takes a whole number of steps, at least 1, not {count!r}.")
    count = tf.cast(count, tf.int64)

    def body(done: Tensor, *_: Tensor) -> list[Tensor]:
        with tf.control_dependencies([tf.identity(done)]):
            op, values = step(Replay(), done + 1 >= count)
        with tf.control_dependencies([op]):
            return [done + 1, *values]

    initial = [tf.constant(0, tf.int64), *(tf.zeros(x.shape, x.dtype) for x in specs)]
    done, *values = control_flow.while_loop(
        lambda done, *_: tf.reshape(done < count, []), body, initial, parallel_iterations=1
    )
    for value, spec in zip(values, specs):
        value.set_shape(spec.shape)
    with tf.control_dependencies([done]):
        return tf.no_op("train_steps"), [tf.identity(x) for x in values]


class GroupedSteps:
    """Makes `tf.group(updates + [increment])` atomic, though a group promises no order.

    Otherwise the step would advance while the schedule reads it, and also when input runs out.
    """

    def __init__(self) -> None:
        self._writes: dict[Any, tuple[Any, list[Any]]] = {}

    def add(self, ready: Any, written: Any) -> None:
        """Registers a write by the op that it waits for and the op that waits for it."""
        self._writes[written] = ready, list(ready.control_inputs)

    def order(self) -> None:
        """Adds control edges. An op in several groups waits only for what all of them hold."""
        groups = {top for written in self._writes for top in _outermost_groups(written)}
        companions: dict[Any, list[frozenset[Any]]] = collections.defaultdict(list)
        for group in groups:
            members = self._members(group)
            writes = frozenset(members & self._writes.keys())
            for op in members:
                if op in writes or _moves_the_step(op):
                    companions[op].append(writes)
        gates: dict[frozenset[Any], tuple[Any, set[Any]]] = {}
        for op, options in companions.items():
            writes = frozenset.intersection(*options)
            if writes not in gates:
                awaited = [x for written in writes for x in self._writes[written][1]]
                gates[writes] = list(dict.fromkeys(awaited)), set(ancestors(awaited))
            awaited, earlier = gates[writes]
            # The user may have made some values wait for this op, and then it cannot wait for them.
            if op in self._writes and self._writes[op][0] not in earlier:
                graphs.add_control_inputs(self._writes[op][0], awaited)
            elif op not in self._writes and op not in earlier:
                graphs.add_control_inputs(op, writes)

    def _members(self, group: Any) -> set[Any]:
        members, pending = set(), [group]
        while pending:
            op = pending.pop()
            if op not in members:
                members.add(op)
                if op not in self._writes and op.type in ("NoOp", "ReadVariableOp"):
                    pending += op.control_inputs
        return members


def _outermost_groups(op: Any) -> set[Any]:
    parents = [other for other in graphs.control_outputs(op) if other.type == "NoOp"]
    return {top for parent in parents for top in _outermost_groups(parent) or {parent}}


def _moves_the_step(op: Any) -> bool:
    step = tf.train.get_global_step(op.graph)
    return op.type in _INCREMENTS and step is not None and op.inputs[0].op is step.op
