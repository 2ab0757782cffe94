"""Where devices meet, as JAX's collectives over named axes.

A mesh axis has up to two such names. One runs over real devices, under `shard_map`. The other runs
over those that share a real device, under `vmap`.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import assert_never

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from meshipu.backends.xla.kernels import resized, zeros
from meshipu.backends.xla.sites import Site
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, expect
from meshipu.ir.types import Value, split_position


def folded(axis: str) -> str:
    return f"{axis} folded"


class Collectives:
    def __init__(self, site: Site) -> None:
        self._site = site

    def emit(self, instruction: Instruction, op: ops.AnyCollective, *inputs: Array) -> list[Array]:
        expect(op.group_size is None, "Only IPU programs meet in groups.")
        triples = zip(inputs, instruction.inputs, instruction.outputs)
        match op:
            case ops.AllReduce() if len(inputs) == 1:
                return [self.reduce(inputs[0], op.how, op.axes)]
            case ops.AllReduce():
                total = self.reduce(jnp.concatenate(inputs, None), op.how, op.axes)
                runs = lax.split(total, [x.size for x in inputs])
                return [run.reshape(x.shape) for run, x in zip(runs, inputs)]
            case ops.ReduceScatter():
                return [self._reduce_scatter(op, x, result) for x, _, result in triples]
            case ops.AllGather():
                return [self._all_gather(op, *triple) for triple in triples]
            case ops.AllToAll():
                return [self._all_to_all(op, *triple) for triple in triples]
            case ops.Exchange():
                return [self._exchange(op, instruction.output, inputs)]
            case _:
                assert_never(op)

    def coordinate(self, *axes: str) -> Array:
        """This device's position along some axes, of which the last varies fastest."""
        position = jnp.int32(0)
        for name, size in self._levels(axes).items():
            position = position * size + lax.axis_index(name)
        return position

    def reduce(self, x: Array, how: ops.Reduction, axes: Iterable[str]) -> Array:
        names = tuple(self._levels(axes))
        if how == ops.Reduction.SUM:
            return lax.psum(x, names).astype(x.dtype)
        extreme = lax.pmax if how == ops.Reduction.MAX else lax.pmin
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return extreme(x, names)
        # Whether an extreme across devices keeps a NaN depends on the library that computes it.
        sign = 1 if how == ops.Reduction.MAX else -1
        best, lost = extreme(jnp.stack([x, sign * jnp.isnan(x).astype(x.dtype)]), names)
        return jnp.where(lost != 0, jnp.nan, best)

    def _levels(self, axes: Iterable[str]) -> dict[str, int]:
        """The names that make up some axes, each with its size, the slowest first."""
        levels: dict[str, int] = {}
        for axis in axes:
            levels[axis] = self._site.real.sizes[axis]
            levels[folded(axis)] = self._site.folds.get(axis, 1)
        return {name: size for name, size in levels.items() if size > 1}

    def _runs(self, axes: Iterable[str]) -> list[tuple[str, ...]]:
        """The levels, with neighbours that run over real devices together in one collective."""
        real = self._site.real.sizes
        runs = itertools.groupby(self._levels(axes), lambda name: name in real or name)
        return [tuple(names) for _, names in runs]

    def _reduce_scatter(self, op: ops.Collective, x: Array, result: Value) -> Array:
        position = split_position(result.dims, op.axes)
        x = resized(x, position, result.shape[position] * self._site.mesh.count(op.axes))
        for names in self._runs(op.axes):
            x = lax.psum_scatter(x, names, scatter_dimension=position, tiled=True)
        return x

    def _all_gather(self, op: ops.Collective, x: Array, value: Value, result: Value) -> Array:
        position = split_position(value.dims, op.axes)
        return resized(self._joined(x, op.axes, position), position, result.shape[position])

    def _joined(self, x: Array, axes: Sequence[str], position: int) -> Array:
        for names in reversed(self._runs(axes)):
            x = lax.all_gather(x, names, axis=position, tiled=True)
        return x

    def _all_to_all(self, op: ops.Collective, x: Array, value: Value, result: Value) -> Array:
        levels, count = self._levels(op.axes), self._site.mesh.count(op.axes)
        joined, cut = (split_position(y.dims, op.axes) for y in (value, result))
        dim = result.dims[cut]
        x = resized(x, cut, dim.local * count)
        x = x.reshape(*x.shape[:cut], *levels.values(), dim.local, *x.shape[cut + 1 :])
        for position, name in enumerate(levels, cut):
            x = lax.all_to_all(x, name, position, position)
        x = x.reshape(*x.shape[:cut], count, *x.shape[cut + len(levels) :])
        x = lax.collapse(jnp.moveaxis(x, cut, joined), joined, joined + 2)
        return resized(x, joined, result.shape[joined])

    def _exchange(self, op: ops.Exchange, result: Value, operands: Sequence[Array]) -> Array:
        """One permutation for each distance that runs travel, of as much as the longest needs."""
        count, position, own = len(op.routes), op.position, self.coordinate(*op.axes)
        waves: dict[tuple[int, int, int], np.ndarray] = {}
        for receiver, route in enumerate(op.routes):
            seen = collections.Counter[tuple[int, int]]()
            for sender, (operand, *copy) in route:
                seen[kind := ((receiver - sender) % count, operand)] += 1
                waves.setdefault((*kind, seen[kind]), np.zeros((count, 3), np.int32))[receiver] = (
                    copy
                )
        y, entries = zeros(result), lax.iota(jnp.int32, result.shape[position])
        for (distance, operand, _), runs in waves.items():
            x, (sources, lengths, targets) = operands[operand], runs.T
            longest = int(lengths.max())
            starts = np.minimum(sources, x.shape[position] - longest)
            start = jnp.asarray(np.roll(starts, -distance))[own]
            run = self._shifted(lax.dynamic_slice_in_dim(x, start, longest, position), op, distance)
            skipped, length, target = jnp.asarray([sources - starts, lengths, targets])[:, own]
            placed = jnp.take(run, entries - target + skipped, position, mode="clip")
            covered = (entries >= target) & (entries < target + length)
            y = jnp.where(lax.broadcast_in_dim(covered, y.shape, [position]), placed, y)
        return y

    def _shifted(self, x: Array, op: ops.Exchange, distance: int) -> Array:
        """What the device that lies `distance` before this one has, around the ring."""
        names, count = list(self._levels(op.axes)), len(op.routes)
        if not distance:
            return x
        if len(names) == 1:
            return lax.ppermute(x, names[0], [(i, (i + distance) % count) for i in range(count)])
        return self._joined(x[None], op.axes, 0)[(self.coordinate(*op.axes) - distance) % count]
