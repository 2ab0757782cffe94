"""The copies of an eager variable on the devices of a program's replicas.

An eager variable cannot move, since any function may have captured it. So the user's variable is
replica 0's if it is on the right device, and is otherwise given replica 0's value after each run.

Nothing reports a write by one of the host's functions. But TensorFlow never changes memory that a
tensor refers to, so a tensor of the value is held between runs: if the variable is elsewhere now,
it was written, unless a read of some rows has moved it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import eager, graphs
from meshipu.compat.internals.variables import new_handles
from meshipu.ipu._core.placement import Placement
from meshipu.ipu._core.replicas import Variables, needs_host
from meshipu.runtime import gpus
from meshipu.runtime.devices import host_of
from meshipu.runtime.functions import Slices, Tensor


@dataclass(eq=False)
class Copies:
    """Hangs on a variable's handle.

    Attributes:
        leader: For a slot, the copies of its variable.
        devices: Those of each replica in the last program that used the variable.
        handles: The copies, by replica and device.
        held: The value when those on `devices` were last known to be good.
    """

    spec: Any
    leader: "Copies | None" = None
    devices: tuple[str, ...] = ()
    handles: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    held: Tensor = None

    def on(self, replica: int, device: str) -> Tensor:
        if (replica, device) not in self.handles:
            with graphs.eagerly():
                (made,) = new_handles([""], [device], self.spec.shape, self.spec.dtype)
            self.handles[replica, device] = made
        return self.handles[replica, device]


def copies_of(handle: Tensor) -> Copies | None:
    """None if the resource is no variable."""
    if tf.is_symbolic_tensor(handle):
        return None
    if not hasattr(handle, "meshipu_copies"):
        with graphs.eagerly():
            spec = eager.variable_spec(handle)
        handle.meshipu_copies = None if spec is None else Copies(spec)
    return handle.meshipu_copies


def note_access(handle: Tensor, writes: bool) -> None:
    """Has to be told before Python reads or assigns a variable."""
    if copies := getattr(handle, "meshipu_copies", None):
        if wait := eager.wait_for_run.get():
            wait()
        if writes:
            copies.held = None


@dataclass(frozen=True)
class Placed:
    """One variable in one program. Replica 0's handle may be the user's `own`."""

    own: Tensor
    copies: Copies
    devices: tuple[str, ...]
    handles: Sequence[Tensor]

    @property
    def others(self) -> list[Tensor]:
        return [x for x in self.handles if x is not self.own]


class EagerVariables(Variables):
    """The variables of one program, each known by the op of the placeholder that stands for it.

    Attributes:
        placed: Those that the program uses.
        added: A placeholder for each copy, with the handle to give it.
    """

    def __init__(self, captures: Sequence[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        resources = ((x.op, handle) for x, handle in captures if handle.dtype == tf.resource)
        self._own = {op: (x, copies) for op, x in resources if (copies := copies_of(x))}
        self.placed: list[Placed] = []
        self.added: list[tuple[Tensor, Tensor]] = []

    def knows(self, op: Any) -> bool:
        return op in self._own

    def shard(self, variable: Any) -> int | None:
        copies = self._own[variable][1]
        return self._shards.get(copies.leader or copies)

    def handles(self, variable: Any, shard: int, placement: Placement) -> Slices:
        own, copies = self._own[variable]
        self._shards.setdefault(copies.leader or copies, shard)
        devices = tuple(placement.shards[shard])
        if gpus.is_gpu(devices[0]) and (needs_host(variable) or not gpus.holds(copies.spec.dtype)):
            devices = tuple(map(host_of, devices))
        handles = [
            own if (replica, device) == (0, own.device) else copies.on(replica, device)
            for replica, device in enumerate(devices)
        ]
        self.placed.append(Placed(own, copies, devices, handles))
        slices = [variable.outputs[0] if x is own else eager.placeholder_like(x) for x in handles]
        self.added += [pair for pair in zip(slices, handles) if pair[1] is not own]
        return slices

    def refresh(self, variables: Sequence[Any], replicas: int) -> list[Any]:
        """`Exchange` does that, outside the graph."""
        return []


class Exchange:
    """Surrounds each run of a program, to keep its copies and the user's variables in step."""

    def __init__(self, variables: Sequence[Placed]) -> None:
        self._alone = [x for x in variables if not x.others]
        self._copied = [x for x in variables if x.others]
        self._own = [x.own for x in self._copied]
        self._pairs = [handle for x in self._copied for handle in (x.own, x.handles[0])]
        if self._copied:
            self._read = eager.graph_function(self._emit_reads, self._own)
            self._collect = eager.graph_function(self._emit_collection, self._pairs)

    def __enter__(self) -> None:
        for x in self._alone:
            if x.copies.devices != x.devices:
                x.copies.devices, x.copies.held = x.devices, None
        for x, value in zip(self._copied, self._read(self._own) if self._copied else ()):
            if x.copies.devices != x.devices or _is_written(x, value):
                for handle in x.others:
                    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            # While the value is held, an update has to copy it first.
            x.copies.devices, x.copies.held = x.devices, None

    def __exit__(self, *_: object) -> None:
        """A run that failed may have completed some iterations."""
        for x, value in zip(self._copied, self._collect(self._pairs) if self._copied else ()):
            x.copies.held = value

    def _emit_reads(self, *handles: Tensor) -> list[Tensor]:
        return [_read(handle, x) for handle, x in zip(handles, self._copied)]

    def _emit_collection(self, *pairs: Tensor) -> list[Tensor]:
        values = []
        for x, own, first in zip(self._copied, pairs[::2], pairs[1::2]):
            # After a sparse access, each read of a variable would be a copy.
            done = tf.raw_ops.DisableCopyOnRead(resource=own)
            if x.handles[0] is not x.own:
                with tf.control_dependencies([done]):
                    done = tf.raw_ops.AssignVariableOp(resource=own, value=_read(first, x))
            with tf.control_dependencies([done]):
                values.append(_read(own, x))
        return values


def _read(handle: Tensor, variable: Placed) -> Tensor:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.copies.spec.dtype)


def _is_written(variable: Placed, value: Tensor) -> bool:
    held = variable.copies.held
    if held is None or not (held.dtype.is_floating or held.dtype.is_integer or held.dtype.is_bool):
        return True
    if (address := eager.address_of(value)) == eager.address_of(held):
        return False
    # Once rows have been read or written, each read is a copy, and only the numbers can tell.
    is_sparse = eager.address_of(_read(variable.own, variable)) != address
    return not is_sparse or held.numpy().tobytes() != value.numpy().tobytes()
