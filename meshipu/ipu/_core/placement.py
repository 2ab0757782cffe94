"""Decides which logical device runs each shard of each replica."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import control_flow, graphs
from meshipu.ipu._core import system, tags
from meshipu.ipu._core.markers import walk
from meshipu.ir.layout import Mesh

AXIS = "replica"


@dataclass(frozen=True)
class Placement:
    """The devices of one program: `shards[k][r]` runs shard k of replica r."""

    shards: Sequence[Sequence[str]]

    @classmethod
    def of(cls, shards: int, ipus: Sequence[str]) -> "Placement":
        """Fills a device's IPUs with replicas, each of which takes a power of two if that fits."""
        sizes = (ipus_for(shards), shards)
        size = next((size for size in sizes if len(ipus) % size == 0), None)
        if size is None:
            raise tf.errors.InternalError(
                None,
                None,
                "The number of shards needs to divide the number of IPUs, but the program has "
                f"{shards} shards and its device has {len(ipus)} IPUs. Set auto_select_ipus to "
                f"{sizes[0]} or a multiple, and configure the system before the first run.",
            )
        return cls([ipus[shard::size] for shard in range(shards)])

    @property
    def replicas(self) -> int:
        return len(self.shards[0])

    @property
    def mesh(self) -> Mesh:
        return Mesh(((AXIS, self.replicas),))

    @property
    def devices(self) -> list[str]:
        return [device for shard in self.shards for device in shard]


def ipus_for(shards: int) -> int:
    """A program takes a power of two of IPUs, and the device's others hold its replicas."""
    return 1 << (shards - 1).bit_length()


def shard_of(op: Any) -> int | None:
    """The shard of the op that `op` is colocated with, or else its own."""
    for candidate in (*graphs.colocated_with(op), op):
        if shards := tags.shards_of(candidate):
            return shards[0]
    return None


def detach_from_shards(template: Iterable[Any]) -> None:
    """Takes the variables from ops that use those of several devices.

    A template never runs, but a session still has to find a device for each of its ops.
    """
    for op in template:
        handles = {i: x for i, x in enumerate(op.inputs) if x.dtype == tf.resource}
        if len({x.device for x in handles.values()}) > 1:
            for position, handle in handles.items():
                graphs.replace_input(op, position, tf.placeholder(tf.resource, handle.shape))


def place_loose_ops(ops: Sequence[Any], ipus: Sequence[str]) -> None:
    """Gives a real device to each op that names an IPU. Outside a program, replica 0 does the work.

    An op that has to be with another, or with a resource, is left to TensorFlow.

    Args:
        ops: Ops that no session has seen.
        ipus: The device that stands for each configured IPU.
    """
    for op in ops:
        if op.type not in control_flow.CALLS and any(map(tags.is_ipu, walk([op]))):
            control_flow.keep_whole(op)
        if (ordinal := system.ordinal_of(op.device)) is not None:
            span = system.current().span(ordinal)
            shard = shard_of(op) or 0
            device = ipus[span[shard if shard < len(span) else 0]]
            bound = any(x.dtype == tf.resource or graphs.is_reference(x) for x in op.inputs)
            graphs.set_device(op, "" if bound or graphs.colocated_with(op) else device)
