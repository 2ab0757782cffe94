"""What a program takes from the graph around it: tensors, variables, and the signal to start."""

from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.errors import UserError
from meshipu.ipu._core import randomness
from meshipu.ipu._core.placement import Placement
from meshipu.ipu._core.program import Program
from meshipu.ipu._core.replicas import Variables, device_of
from meshipu.ipu._translation.scope import value_like
from meshipu.ir.types import DType, Value, new_token
from meshipu.runtime import control_flow
from meshipu.runtime.functions import Slices, Tensor


class Inputs:
    """Hands out a value for each input while a program is translated, and then emits them.

    Attributes:
        start: A token that comes after the `awaited` ops, once inputs and variables are ready.
        key: Each replica's random key for this run.
        replica: Each replica's number.
    """

    def __init__(self, program: Program, placement: Placement, variables: Variables) -> None:
        self._program, self._placement, self._variables = program, placement, variables
        self.start, self.key, self.replica = (
            new_token(),
            Value((), DType.UINT64),
            Value((), DType.INT32),
        )
        self.awaited = [program.start]
        self._values: dict[Tensor, Value] = {}
        self._tensors: dict[Value, Tensor] = {}
        self._handles: dict[Value, Slices] = {}

    def capture(self, tensor: Tensor) -> Value:
        if graphs.is_reference(tensor):
            raise UserError(
                f"{tensor.op.name!r} is a reference variable, which an IPU program cannot change. "
                "Create it inside ipu_scope, or with use_resource=True."
            )
        if tensor not in self._values:
            self._values[tensor] = value_like(tensor)
            self._tensors[self._values[tensor]] = tensor
        return self._values[tensor]

    def home(self, x: Value) -> int | None:
        """The shard of this program on which `x` lives, if it is a variable that has one."""
        shard = self._variables.shard(variable) if (variable := self._variable(x)) else None
        return shard if shard is not None and shard < len(self._placement.shards) else None

    def claim(self, resource: Value, shard: int) -> bool:
        """Notes that `shard` uses a resource. Returns whether each replica finds its own there."""
        variable = self._variable(resource)
        if variable is None:
            return False
        if resource not in self._handles:
            home = self.home(resource)
            home = shard if home is None else home
            self._handles[resource] = self._variables.handles(variable, home, self._placement)
        return list(map(device_of, self._handles[resource])) == list(self._placement.shards[shard])

    def emit(self, used: Sequence[Value]) -> dict[Value, Slices]:
        """The slices of the values that the program's instructions take."""
        replicas = self._placement.replicas
        given: dict[Value, Slices] = {x: [t] * replicas for x, t in self._tensors.items()}
        given |= self._handles
        # Whatever made an input may also write, or read, the program's variables. A control
        # dependency would run it even when the input is fed, so an op that cannot fail takes them.
        inputs = [
            self._tensors[x] for x in used if x in self._tensors and x.dtype != DType.RESOURCE
        ]
        taken = [tf.raw_ops.Assert(condition=True, data=inputs, name="inputs")] if inputs else []
        with tf.control_dependencies([*self.awaited, *taken]):
            variables = [handles[0].op for handles in self._handles.values()]
            ready = self._variables.refresh(variables, replicas)
            given[self.start] = [control_flow.token(ready)] * replicas
        given[self.replica] = [tf.constant(replica) for replica in range(replicas)]
        if self.key in used:
            given[self.key] = randomness.run_keys(self._program, self._placement.shards[0])
        return given

    def _variable(self, x: Value) -> Any:
        tensor = self._tensors.get(x)
        return tensor.op if tensor is not None and self._variables.knows(tensor.op) else None
