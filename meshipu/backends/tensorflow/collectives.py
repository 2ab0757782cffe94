"""The one set of collectives.

Devices that share memory form a *site*. A site combines its members' tensors once, and they all
use the result. All-reduces between the sites of one process are TensorFlow's ring collectives, or
NCCL's between GPUs. On workers they are plain transfers: a ring's membership outlives the run that
formed it, so a worker could neither outlast a failed run nor join a smaller cluster.
"""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import assert_never

import tensorflow.compat.v1 as tf

from meshipu.backends import Transport
from meshipu.backends.tensorflow import buckets as packing
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Mesh
from meshipu.ir.types import Value, split_position
from meshipu.runtime import gpus, slicing
from meshipu.runtime.devices import is_remote, task_of
from meshipu.runtime.functions import DeviceFunction, Slices, Tensor, spec

TIMEOUT_SECONDS = 600.0

Axes = tuple[str, ...]

_COMBINE = {"sum": tf.add, "max": tf.maximum, "min": tf.minimum}
_RING_OPS = {"sum": "Add", "max": "Max", "min": "Min"}
# Below this many bytes, a second round of transfers costs more than it saves.
_SCATTER_BYTES = 2**18
_RING_TYPES = frozenset({"float32", "float64", "int32", "int64"})
# Far above the keys that tf.distribute hands out.
_keys = itertools.count(2**24)


@functools.cache
def _group_key(devices: tuple[str, ...]) -> int:
    return next(_keys)


def _can_form_ring(devices: Sequence[str], dtype: str) -> bool:
    """A ring's members are of one kind. GPUs keep int32 in their host's memory."""
    on_gpus = [gpus.is_gpu(device) for device in devices]
    return dtype in _RING_TYPES and (not any(on_gpus) or (all(on_gpus) and dtype != "int32"))


def _can_use_nccl(devices: Sequence[str], how: str) -> bool:
    """NCCL's maximum may lose a NaN, and it refuses two logical devices of one GPU."""
    if how != "sum" or not gpus.is_gpu(devices[0]):
        return False
    parts = map(tf.config.get_logical_device_configuration, tf.config.get_visible_devices("GPU"))
    return all(len(own or ()) < 2 for own in parts)


class Collectives:
    """Emits the collective instructions of a local program on the devices of a mesh.

    The `transport` "auto" makes one site of the CPU devices in a process, and "ring" one of each.
    """

    def __init__(self, mesh: Mesh, devices: Sequence[str], transport: Transport = "auto") -> None:
        self._mesh = mesh
        self._devices, self._transport = devices, transport
        self._sites = [
            task_of(device) if transport == "auto" and ":CPU:" in device else device
            for device in devices
        ]
        self._functions: dict[Hashable, DeviceFunction] = {}

    def emit(
        self, instruction: Instruction, op: ops.AnyCollective, inputs: Sequence[Slices]
    ) -> list[Slices]:
        """Returns the slices of each of the instruction's outputs."""
        results: dict[int, Sequence[Tensor]] = {}
        with tf.name_scope(op.name):
            for group in self._groups(op):
                offered = [[slices[member] for slices in inputs] for member in group]
                results.update(zip(group, self._meet(instruction, op, group, offered)))
        return list(zip(*(results[member] for member in range(self._mesh.size))))

    def _meet(
        self,
        instruction: Instruction,
        op: ops.AnyCollective,
        group: list[int],
        offered: list[list[Tensor]],
    ) -> list[Sequence[Tensor]]:
        """Returns what each member of one group receives."""
        match op:
            case ops.AllReduce():
                return self._all_reduce(instruction.outputs, op.how, group, offered)
            case ops.ReduceScatter():
                return self._reduce_scatter(instruction, op.axes, group, offered)
            case ops.AllGather():
                return self._all_gather(instruction, op.axes, group, offered)
            case ops.AllToAll():
                return self._all_to_all(instruction, op.axes, group, offered)
            case ops.Exchange():
                return self._exchange(instruction, op, group, offered)
            case _:
                assert_never(op)

    def sites(self, axes: Axes) -> list[list[int]]:
        """Groups the devices that share memory, and differ only along `axes`."""
        groups = self._mesh.groups(axes)
        return [[group[i] for i in site] for group in groups for site in self._by_site(group)]

    def _groups(self, op: ops.Collective) -> list[list[int]]:
        """The devices that meet: all along the axes, or each run of `group_size` of them."""
        groups = self._mesh.groups(op.axes)
        size = op.group_size or len(groups[0])
        return [group[i : i + size] for group in groups for i in range(0, len(group), size)]

    def _by_site(self, group: Sequence[int]) -> list[list[int]]:
        """The positions in `group` of each site's members."""
        sites: dict[str, list[int]] = {}
        for position, member in enumerate(group):
            sites.setdefault(self._sites[member], []).append(position)
        return list(sites.values())

    def _all_reduce(
        self, values: Sequence[Value], how: str, group: list[int], offered: list[list[Tensor]]
    ) -> list[Sequence[Tensor]]:
        remote, static = is_remote(self._devices[group[0]]), all(x.static for x in values)
        dtype, members = values[0].dtype, [self._devices[x] for x in group]
        # A ring may lack the type in which narrowed sums travel.
        by_transfers = remote or (static and dtype == "bfloat16")
        apart = by_transfers or (static and _can_form_ring(members, dtype))
        sites = self._by_site(group) if apart else [list(range(len(group)))]
        devices = [self._devices[group[site[0]]] for site in sites]
        totals = [
            self._combine(device, [offered[position] for position in site], values, how)
            for device, site in zip(devices, sites)
        ]
        if len(sites) > 1:
            totals = (self._transfer if by_transfers else self._ring)(devices, totals, values, how)
        by_position = {position: total for site, total in zip(sites, totals) for position in site}
        return [by_position[position] for position in range(len(group))]

    def _combine(
        self, device: str, buckets: Sequence[Sequence[Tensor]], values: Sequence[Value], how: str
    ) -> Sequence[Tensor]:
        """Reduces in a fixed order, so that every run rounds alike. `AddN` would not."""
        if len(buckets) == 1:
            return buckets[0]

        def combine(*tensors: Tensor) -> list[Tensor]:
            count = len(values)
            return [functools.reduce(_COMBINE[how], tensors[i::count]) for i in range(count)]

        function = self._function(
            how, combine, [spec(x) for x in values] * len(buckets), len(values)
        )
        return function(device, [tensor for bucket in buckets for tensor in bucket])

    def _transfer(
        self, devices: list[str], buckets: list[Sequence[Tensor]], values: Sequence[Value], how: str
    ) -> list[Sequence[Tensor]]:
        """Each site reduces one share of the bucket for all, so it sends less than twice its own.

        Two sites send no more by swapping their buckets whole.
        """
        count, size = len(devices), sum(x.size for x in values if x.static)
        is_small = (
            not all(x.static for x in values) or sum(x.bytes for x in values) < _SCATTER_BYTES
        )
        if count == 2 or is_small:
            return [self._combine(device, buckets, values, how) for device in devices]
        length = -(-size // count)
        sizes = [*(x.size for x in values), length * count - size]

        def scatter(*tensors: Tensor) -> list[Tensor]:
            runs = [tf.reshape(tensor, [-1]) for tensor in tensors]
            return list(tf.split(tf.concat([*runs, tf.zeros(sizes[-1:], runs[0].dtype)], 0), count))

        def reduce(*shares: Tensor) -> list[Tensor]:
            return [functools.reduce(_COMBINE[how], shares)]

        def gather(*shares: Tensor) -> list[Tensor]:
            runs = tf.split(tf.concat(shares, 0), sizes)
            return [tf.reshape(run, x.shape) for run, x in zip(runs, values)]

        shares = [tf.TensorSpec([length], values[0].dtype)] * count
        scatterer = self._function("scatter", scatter, [spec(x) for x in values], count)
        reducer = self._function(how, reduce, shares, 1)
        gatherer = self._function("gather", gather, shares, tuple(x.shape for x in values))
        sent = [scatterer(device, bucket) for device, bucket in zip(devices, buckets)]
        totals = [reducer(device, own)[0] for device, own in zip(devices, zip(*sent))]
        return [gatherer(device, totals) for device in devices]

    def _ring(
        self, devices: list[str], buckets: list[Sequence[Tensor]], values: Sequence[Value], how: str
    ) -> list[Sequence[Tensor]]:
        """Reduces a whole bucket with one collective op on each device."""

        def pack(*tensors: Tensor) -> list[Tensor]:
            return [tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)]

        def unpack(flat: Tensor) -> list[Tensor]:
            runs = tf.split(flat, [x.size for x in values])
            return [tf.reshape(run, x.shape) for run, x in zip(runs, values)]

        if tf.executing_eagerly():
            # One thread would wait forever in the first member's op.
            total = self._combine(devices[0], [list(bucket) for bucket in buckets], values, how)
            return [total] * len(devices)
        shapes = tuple(x.shape for x in values)
        flat = tf.TensorSpec([sum(x.size for x in values)], values[0].dtype)
        packer = self._function("pack", pack, [spec(x) for x in values])
        unpacker = self._function("unpack", unpack, [flat], shapes)
        group_key, instance_key = _group_key(tuple(devices)), next(_keys)
        nccl = self._transport == "auto" and _can_use_nccl(devices, how)
        if nccl:  # Even within one process its members meet at a port.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        reduced = []
        for device, bucket in zip(devices, buckets):
            (packed,) = packer(device, bucket)
            with tf.device(device):
                reduced.append(
                    tf.raw_ops.CollectiveReduceV2(
                        input=packed,
                        group_size=len(devices),
                        group_key=group_key,
                        instance_key=instance_key,
                        ordering_token=[],
                        merge_op=_RING_OPS[how],
                        final_op="Id",
                        communication_hint="nccl" if nccl else "auto",
                        timeout_seconds=TIMEOUT_SECONDS,
                    )
                )
        # A run that fetched one member's result alone would leave it waiting for the others.
        with tf.control_dependencies([tf.group(reduced)]):
            return [unpacker(device, [total]) for device, total in zip(devices, reduced)]

    def _reduce_scatter(
        self, instruction: Instruction, axes: Axes, group: list[int], offered: list[list[Tensor]]
    ) -> list[Sequence[Tensor]]:
        """TensorFlow has no such op for CPUs. Each site sends each member its part of the sum."""
        values = instruction.inputs
        forms, dealt = packing.forms(instruction.outputs, values, axes), []
        for site in self._by_site(group):
            device = self._devices[group[site[0]]]
            total = self._combine(device, [offered[position] for position in site], values, "sum")
            dealt.append(packing.dealer(forms)(device, total))
        adder = packing.adder(forms, len(dealt))
        return [adder(self._devices[member], own) for member, own in zip(group, zip(*dealt))]

    def _gather_bucket(
        self, instruction: Instruction, axes: Axes, group: list[int], offered: list[list[Tensor]]
    ) -> list[Sequence[Tensor]]:
        forms = packing.forms(instruction.inputs, instruction.outputs, axes)
        sent = [packing.packer(forms)(self._devices[x], own)[0] for x, own in zip(group, offered)]
        results = {}
        for site in self._by_site(group):
            whole = packing.collector(forms)(self._devices[group[site[0]]], sent)
            results.update(dict.fromkeys(site, whole))
        return [results[position] for position in range(len(group))]

    def _all_gather(
        self, instruction: Instruction, axes: Axes, group: list[int], offered: list[list[Tensor]]
    ) -> list[Sequence[Tensor]]:
        if len(instruction.inputs) > 1:
            return self._gather_bucket(instruction, axes, group, offered)
        results = {}
        for site in self._by_site(group):
            with tf.device(self._devices[group[site[0]]]):
                whole = _concatenate([x for (x,) in offered], instruction, axes)
            results.update(dict.fromkeys(site, (whole,)))
        return [results[position] for position in range(len(group))]

    def _all_to_all(
        self, instruction: Instruction, axes: Axes, group: list[int], offered: list[list[Tensor]]
    ) -> list[Sequence[Tensor]]:
        (form,) = packing.forms(instruction.outputs, instruction.inputs, axes)
        outgoing = []
        for member, (x,) in zip(group, offered):
            with tf.device(self._devices[member]):
                outgoing.append(packing.cut(x, form))
        results: list[Sequence[Tensor]] = []
        for member, incoming in zip(group, zip(*outgoing)):
            with tf.device(self._devices[member]):
                results.append([_concatenate(incoming, instruction, axes)])
        return results

    def _exchange(
        self,
        instruction: Instruction,
        op: ops.Exchange,
        group: list[int],
        offered: list[list[Tensor]],
    ) -> list[Sequence[Tensor]]:
        result, position = instruction.output, op.position
        results: list[Sequence[Tensor]] = []
        for member, route in zip(group, op.routes):
            runs = []
            for sender, copy in route:
                x, shape = offered[sender][copy.operand], instruction.inputs[copy.operand].shape
                with tf.device(self._devices[group[sender]]):
                    runs.append(
                        (copy, slicing.run_of(x, shape, position, copy.source, copy.length))
                    )
            with tf.device(self._devices[member]):
                results.append([slicing.splice(runs, result.shape, position, result.dtype)])
        return results

    def _function(
        self,
        name: str,
        body: Callable[..., list[Tensor]],
        specs: list[Tensor],
        detail: Hashable = None,
    ) -> DeviceFunction:
        key = (name, tuple(specs), detail)
        if key not in self._functions:
            self._functions[key] = DeviceFunction(body, specs, name)
        return self._functions[key]


def _concatenate(runs: Sequence[Tensor], instruction: Instruction, axes: Axes) -> Tensor:
    """Joins runs along the dimension that the instruction gathers, and drops its padding."""
    (before,) = instruction.inputs
    position = split_position(before.dims, axes)
    joined = tf.concat(list(runs), position)
    if not before.dims[position].padded:
        return joined
    return tf.slice(joined, [0] * len(before.dims), instruction.output.shape)
