"""A value on its site, as one JAX array: how it gets there, moves on, and is read back."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from meshipu.backends.xla.sites import Site, box, corner
from meshipu.ir.layout import Part, parts_of
from meshipu.ir.types import Value

# On a host that has none of a site's devices, None stands for each of its arrays.
Held = Any


def all_devices(platform: str | None) -> list[Any]:
    """Those of all hosts, one host after another. A site numbers its devices in this order."""
    return sorted(jax.devices(platform), key=lambda x: (x.process_index, x.id))


@functools.cache
def devices_of(site: Site) -> list[Any]:
    ranked = all_devices(site.platform)
    return [ranked[number] for number in site.devices]


@functools.cache
def own_rows(site: Site) -> Mapping[Any, int]:
    """The row of each of this host's devices."""
    host = jax.process_index(site.platform)
    return {x: row for row, x in enumerate(devices_of(site)) if x.process_index == host}


@functools.cache
def sharding_of(site: Site, abstract: bool = False) -> NamedSharding:
    """An `abstract` one needs no devices."""
    axes = {axis: size for axis, size in site.real.axes if size > 1} or {"only": 1}
    sizes, names = tuple(axes.values()), tuple(axes)
    mesh: Any = jax.sharding.AbstractMesh(sizes, names)
    if not abstract:
        mesh = jax.sharding.Mesh(np.reshape(devices_of(site), sizes), names)
    return NamedSharding(mesh, PartitionSpec(names))


@functools.lru_cache(maxsize=4096)
def own_parts(site: Site, value: Value) -> list[list[Part]]:
    """The parts in each of this host's rows."""
    parts = parts_of(value.dims, site.mesh)
    return [[parts[number] for number in site.members[row]] for row in own_rows(site).values()]


def make(site: Site, value: Value, read: Callable[[Part], np.ndarray]) -> Held:
    """Puts a value on this host's devices. `read` gives a part's entries, padded or not."""
    if not own_rows(site):
        return None
    rows = [_stacked(site, value, [parts], read) for parts in own_parts(site, value)]
    shards = jax.device_put(rows, list(own_rows(site)))
    return _joined(site, value, shards)


def place(site: Site, value: Value, whole: np.ndarray) -> Held:
    return make(site, value, _cutter(value, whole))


def feed(site: Site, value: Value, whole: np.ndarray) -> Held:
    """A whole array as an argument. Within one host, a call places it faster than `place` can."""
    if len(own_rows(site)) < len(site.devices):
        return place(site, value, whole)
    return _stacked(site, value, own_parts(site, value), _cutter(value, whole))


def read(site: Site, value: Value, array: Held, wanted: Iterable[Part]) -> dict[Part, np.ndarray]:
    """Those of the `wanted` parts that this host holds, with their padding."""
    found, missing = dict[Part, np.ndarray](), set(wanted)
    for device, parts in zip(own_rows(site), own_parts(site, value)):
        if here := missing.intersection(parts):
            row = np.asarray(_shard(array, device)).reshape(len(parts), *value.shape)
            found |= {part: row[parts.index(part), ...] for part in here}
            missing -= here
    return found


@functools.lru_cache(maxsize=4096)
def first_copies(site: Site, value: Value) -> frozenset[Part]:
    """The parts that this host answers for: those of which it holds the first copy."""
    parts, rows = parts_of(value.dims, site.mesh), set(own_rows(site).values())
    firsts = {parts[x]: row for row, own in reversed([*enumerate(site.members)]) for x in own}
    return frozenset(part for part, row in firsts.items() if row in rows)


def move(arrays: Sequence[Held], values: Sequence[Value], source: Site, target: Site) -> list[Held]:
    """Copies some values to another site. Every host calls this, in the same order."""
    if not (own_rows(source) or own_rows(target)):
        return list(arrays)
    if source == target:  # Either copy may be spent before the other is used.
        return [array.copy() for array in arrays]
    if len(own_rows(source)) == len(own_rows(target)) == len(source.devices):
        return jax.device_put(list(arrays), sharding_of(target))
    both, send = _link(source, target)
    joined = []
    for array, value in zip(arrays, values):
        shape, whole = source.shape(value, 1), source.shape(value, 2 * len(source.devices))
        shards = [_shard(array, device) for device in own_rows(source)]
        shards += [_blank(shape, value.dtype.value, device) for device in own_rows(target)]
        joined.append(jax.make_array_from_single_device_arrays(whole, both, shards))
    return [
        _joined(target, value, [_shard(array, device) for device in own_rows(target)])
        for array, value in zip(send(joined), values)
    ]


@functools.cache
def _link(source: Site, target: Site) -> tuple[NamedSharding, Callable[..., Any]]:
    """Between hosts, a copy is a permutation among the devices of both sites."""
    count = len(source.devices)
    mesh = jax.sharding.Mesh(np.array(devices_of(source) + devices_of(target)), ["both"])
    spec, pairs = PartitionSpec("both"), [(row, count + row) for row in range(count)]
    send = functools.partial(lax.ppermute, axis_name="both", perm=pairs)
    mapped = jax.shard_map(send, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return NamedSharding(mesh, spec), jax.jit(mapped)


def _blank(shape: tuple[int, ...], dtype: str, device: Any) -> Array:
    return jax.numpy.zeros(shape, dtype, device=device)


def _shard(array: Array, device: Any) -> Array:
    if array.sharding.num_devices == 1:
        return array
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


def _joined(site: Site, value: Value, shards: Sequence[Array]) -> Held:
    if not shards:
        return None
    return jax.make_array_from_single_device_arrays(site.shape(value), sharding_of(site), shards)


def _cutter(value: Value, whole: np.ndarray) -> Callable[[Part], np.ndarray]:
    whole = np.reshape(whole, [dim.size for dim in value.dims])
    return lambda part: whole[box(value, part)]


def _stacked(
    site: Site, value: Value, rows: Sequence[Sequence[Part]], read: Callable[[Part], np.ndarray]
) -> np.ndarray:
    """Always a copy, since a CPU device goes on using the memory that it is given."""
    shape = value.shape
    stack = np.zeros((len(rows), len(rows[0]), *shape), value.dtype.value)
    for row, parts in enumerate(rows):
        for column, part in enumerate(parts):
            entries = read(part)
            stack[row, column, ...][corner(np.shape(entries))] = entries
    return stack.reshape(site.shape(value, len(rows)))
