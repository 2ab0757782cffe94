"""Looks at, and repeats, the ordinary TensorFlow ops that feed a program."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.errors import UserError
from meshipu.runtime.functions import Tensor

_HARMLESS = frozenset({"ReadVariableOp", "VarHandleOp", "Variable", "VariableV2"})


def ancestors(roots: Iterable[Any]) -> list[Any]:
    """The ops that some tensors or ops depend on, each after its own inputs."""
    ordered, seen = [], set()
    pending = [(root if isinstance(root, tf.Operation) else root.op, False) for root in roots]
    while pending:
        op, finished = pending.pop()
        if finished:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            pending.append((op, True))
            pending += [
                (other, False) for other in (*(x.op for x in op.inputs), *op.control_inputs)
            ]
    return ordered


def needs_of(tensor: Tensor) -> frozenset[str]:
    """Names what computing `tensor` must be fed, may use up, or may fail to find."""
    if not tf.is_symbolic_tensor(tensor):
        return frozenset()
    used = [tensor, *(x for op in ancestors([tensor]) for x in op.inputs)]
    return frozenset(
        x.name
        for x in used
        if x.op.type == "Placeholder" or (graphs.is_stateful(x.op) and x.op.type not in _HARMLESS)
    )


class Replay:
    """Copies the ops behind a tensor into the loop being built, if their results can change.

    A loop of training steps then draws a new batch and reads a new learning rate in each step.
    """

    def __init__(self, swaps: Mapping[Any, Any] | None = None) -> None:
        """`swaps` gives the ops that are to stand for some of those outside."""
        self._copies: dict[Any, Any] = dict(swaps or {})
        self._start = graphs.fence()

    def __call__(self, tensor: Tensor) -> Tensor:
        if not tf.is_symbolic_tensor(tensor) or graphs.is_newer(tensor.op, self._start):
            return tensor
        ops = ancestors([tensor])
        if loop := next((op for op in ops if op.type in ("Exit", "RefExit")), None):
            raise UserError(
                f"The model's input depends on the TensorFlow 1 loop at {loop.name!r}, which a "
                "loop of steps cannot repeat. Run one step a call, or move it into the dataset."
            )
        for op in ops:
            if op not in self._copies:
                self._copies[op] = self._copy(op) if self._varies(op) else op
        return self._copies[tensor.op].outputs[tensor.value_index]

    def _varies(self, op: Any) -> bool:
        # A branch that is not taken gives no value, for which a loop would wait forever.
        if op.type in ("Switch", "RefSwitch"):
            return True
        sources = [*(x.op for x in op.inputs), *op.control_inputs]
        if any(self._copies.get(source, source) is not source for source in sources):
            return True
        if any(x.dtype == tf.resource or graphs.is_reference(x) for x in op.outputs):
            return False
        return graphs.is_stateful(op) or any(map(graphs.is_reference, op.inputs))

    def _copy(self, op: Any) -> Any:
        inputs = [self._copies[x.op].outputs[x.value_index] for x in op.inputs]
        waits = [
            self._copies[other] for other in op.control_inputs if self._copies[other] is not other
        ]
        with tf.control_dependencies(waits):
            return graphs.copy_op(op, inputs, op.device)
