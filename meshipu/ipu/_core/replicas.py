"""Gives each replica its own copy of each variable.

The user's variable is replica 0's, so the host reads that one. A write from the host marks the
variable as stale, and a program begins by copying its stale variables to the other replicas.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs
from meshipu.compat.internals.control_flow import inner_graphs
from meshipu.compat.internals.variables import new_handles, read_all
from meshipu.errors import UserError
from meshipu.ipu._core import system
from meshipu.ipu._core.markers import meaning_of
from meshipu.ipu._core.placement import Placement, shard_of
from meshipu.ipu._core.program import FUNCTIONAL, READS
from meshipu.runtime import control_flow, gpus
from meshipu.runtime.devices import full_name, host_of
from meshipu.runtime.functions import Slices, Tensor

_STALE = 0
_HAND_ON = frozenset({"Enter", "Identity", "IdentityN", "Switch"})


class Variables:
    """The variables of one graph. Each is known by its `VarHandleOp`."""

    def __init__(self) -> None:
        # The ops whose device can still be chosen.
        self.movable: set[Any] = set()
        # The ops that a session saw before anything spoke of IPUs.
        self.unwatched: list[Any] = []
        self._shards: dict[Any, int] = {}
        self._copies: dict[tuple[Any, int], list[Tensor]] = {}
        self._numbers: dict[Any, int] = {}

    def knows(self, op: Any) -> bool:
        """Whether `op` is a variable."""
        return bool(op.type == "VarHandleOp")

    def shard(self, variable: Any) -> int | None:
        """Where a variable lives, if that is decided. A slot lives with its variable."""
        for candidate in (*graphs.colocated_with(variable), variable):
            if candidate in self._shards:
                return self._shards[candidate]
        return shard_of(variable)

    def handles(self, variable: Any, shard: int, placement: Placement) -> Slices:
        """Each replica's handle. The first program to use a variable decides where it lives."""
        devices, group = placement.shards[shard], (*graphs.colocated_with(variable), variable)
        if gpus.is_gpu(devices[0]) and any(map(needs_host, filter(self.knows, group))):
            devices = [host_of(device) for device in devices]
        for op in group:
            on_host = op.device and system.ordinal_of(op.device) is None
            if op in self.movable and op.type == "VarHandleOp" and not on_host:
                graphs.set_device(op, devices[0])
            self._shards.setdefault(op, shard)
        key = (variable, placement.replicas)
        if key not in self._copies:
            names = [f"{variable.name}/replica_{r}" for r in range(1, placement.replicas)]
            shape, dtype = variable.get_attr("shape"), variable.get_attr("dtype")
            self._copies[key] = [
                variable.outputs[0],
                *new_handles(names, devices[1:], shape, dtype),
            ]
        return self._copies[key]

    def refresh(self, variables: Sequence[Any], replicas: int) -> list[Any]:
        """The ops that must run before a program: they check its variables, and copy stale ones."""
        if not variables:
            return []
        checked = _require_initialized(variables)
        if sum(system.current().ipus) == 1:
            return [checked]
        if replicas > 1:
            self._refuse_unwatched(variables)
        keys = tf.constant([self._number(variable) for variable in variables], tf.int64)
        with tf.control_dependencies([checked]):
            stale = tf.unstack(tf.not_equal(self._synced.lookup(keys), replicas), len(variables))
        copied = [
            _copy_if(flag, self._copies[variable, replicas])
            for variable, flag in zip(variables, stale if replicas > 1 else ())
        ]
        with tf.control_dependencies([checked, *copied]):
            return [self._synced.insert(keys, tf.constant([replicas] * len(variables), tf.int64))]

    def watch_writes(self, ops: Iterable[Any]) -> None:
        """Makes each of the host's ops that may change a variable mark it as stale."""
        for op in ops:
            if written := _written_by(op):
                numbers = [self._number(variable) for variable in written]
                # A write that follows a program, in one run, must also be marked after it.
                with tf.control_dependencies([*op.inputs, *op.control_inputs]):
                    marked = self._synced.insert(
                        tf.constant(numbers, tf.int64),
                        tf.constant([_STALE] * len(numbers), tf.int64),
                    )
                graphs.add_control_inputs(op, [marked])

    def _refuse_unwatched(self, variables: Sequence[Any]) -> None:
        written = {variable for op in self.unwatched for variable in _written_by(op)}
        if names := [variable.name for variable in variables if variable in written]:
            raise UserError(
                "A session ran before the IPUs were configured. The ops that then existed to "
                f"initialize, restore or assign {', '.join(names)} would reach only replica 0. "
                "Call configure_ipu_system before the graph's first run."
            )

    @functools.cached_property
    def _synced(self) -> Any:
        """For how many replicas each variable's copies are good. A table needs no initializer."""
        with tf.init_scope():
            return tf.lookup.experimental.MutableHashTable(
                tf.int64, tf.int64, _STALE, name="replicas_in_sync", checkpoint=False
            )

    def _number(self, variable: Any) -> int:
        return self._numbers.setdefault(variable, len(self._numbers))


def device_of(handle: Tensor) -> str:
    return full_name(handle.device if system.ordinal_of(handle.device) is None else "")


def needs_host(op: Any) -> bool:
    """Whether a GPU cannot hold a variable, or cannot do all the work on it."""
    users = (user for user in _users_of(op.outputs[0]) if meaning_of(user) is None)
    return not all(map(gpus.suits, (op, *users)))


def _written_by(op: Any) -> list[Any]:
    handles = ((i, x.op) for i, x in enumerate(op.inputs) if x.op.type == "VarHandleOp")
    return [x for i, x in handles if any(user.type not in READS for user in _users_at(op, i))]


def _users_of(handle: Tensor) -> Iterator[Any]:
    for user in handle.consumers():
        for position, x in enumerate(user.inputs):
            if x is handle:
                yield from _users_at(user, position)


def _users_at(op: Any, position: int) -> Iterator[Any]:
    """Follows the handle at one of an op's inputs into branches, loops and calls."""
    if op.type not in FUNCTIONAL and op.type not in _HAND_ON:
        yield op
        return
    # A function's parameters are the op's last inputs.
    aliases = [graph.inputs[position - len(op.inputs)] for graph in inner_graphs(op)]
    for alias in (*aliases, *(x for x in op.outputs if x.dtype == tf.resource)):
        yield from _users_of(alias)


def _require_initialized(variables: Sequence[Any]) -> Tensor:
    """Inside a stage, the error would only show as a cancelled run."""
    by_device = collections.defaultdict(list)
    for variable in variables:
        # One op's variables must share a device, and one that names none may be on a GPU.
        kind = gpus.holds(variable.get_attr("dtype"))
        by_device[device_of(variable.outputs[0]), kind].append(variable)

    def read() -> list[Tensor]:
        reads = [
            read_all([v.outputs[0] for v in own], [v.get_attr("dtype") for v in own], device)[0]
            for (device, _), own in by_device.items()
        ]
        return [control_flow.token(reads)]

    answers = [tf.raw_ops.VarIsInitializedOp(resource=v.outputs[0]) for v in variables]
    return control_flow.cond(tf.reduce_all(answers), lambda: [control_flow.token([])], read)[0]


def _copy_if(stale: Tensor, handles: Slices) -> Tensor:
    def copy() -> list[Tensor]:
        first, *others = handles
        value = tf.raw_ops.ReadVariableOp(resource=first, dtype=first.op.get_attr("dtype"))
        writes = [tf.raw_ops.AssignVariableOp(resource=other, value=value) for other in others]
        return [control_flow.token(writes)]

    return control_flow.cond(stale, copy, lambda: [control_flow.token([])])[0]
