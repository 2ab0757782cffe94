"""Rough costs of a layout, from the totals of the whole program alone.

Deriving a local program takes as long as building the model, and a sketch under a millisecond. It
only decides which layouts are derived.
"""

import collections
import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from meshipu.cost.candidates import Spread
from meshipu.cost.clock import Clock
from meshipu.cost.hardware import Hardware, quietest_first
from meshipu.cost.totals import Dimensions, Totals, tally
from meshipu.ir import ops
from meshipu.ir.layout import Layout
from meshipu.ir.types import BATCH, Dims
from meshipu.passes.partition.sharding import settle
from meshipu.passes.partition.sharing import ranked

Axes = tuple[str, ...]
# The size and the axes of each of a tensor's dimensions that is split.
Split = frozenset[tuple[int, Axes]]
# A kind of collective, its axes, how its operand is split, and whether it is work on examples.
Move = tuple[type[ops.Collective], Axes, Split, bool]


class Costs(NamedTuple):
    """Seconds and bytes of one device, if it did the work of all stages on the whole batch.

    Attributes:
        products: The time of matrix products and convolutions. No step is shorter.
        attention: That of the products with attention's scores, of which a mask may spare some.
        scoring: The time that the scores take in memory. A back end may never store them.
        examples: The time of all other work on examples.
        update: The optimizer's time.
        sweep: The time to go through the weights once.
        kernels: The time to start the work on one micro-batch.
        moves: The time that activations spend in collectives.
        meetings: The latency of those, for one micro-batch.
        send: The time to pass on the activations between two layers.
        gradients: The time to sum gradients over the replicas.
        scatters: The same if each replica receives only its shard.
        gathers: The time to make sharded weights whole.
        scores: The scores that wait for the backward pass.
        saved: The other activations that do.
        kept: Those that recomputation keeps.
        segments: How many parts of the forward pass it repeats, one at a time.
        largest: The largest activation, besides scores.
        shards: Into how many parts state is sharded, if it is.
    """

    products: float
    attention: float
    scoring: float
    examples: float
    update: float
    sweep: float
    kernels: float
    moves: float
    meetings: float
    send: float
    gradients: float
    scatters: float
    gathers: float
    weights: float
    optimizer: float
    scores: float
    saved: float
    kept: float
    segments: int
    largest: float
    stages: int
    replicas: int
    shards: int

    @property
    def seconds(self) -> float:
        """A step with one stage and no options."""
        work = (
            self.products
            + self.attention
            + self.scoring
            + self.examples
            + self.update
            + self.kernels
        )
        return work + self.moves + self.meetings + self.gradients


class Sketch:
    """The costs of one training step on some hardware, under any layout."""

    def __init__(self, step: Totals, hardware: Hardware) -> None:
        self._step, self._hardware = step, hardware
        self._ruled: dict[tuple, tuple[dict[tuple[str, Split], float], dict[Move, list[int]]]] = {}

    def _under(
        self, layout: Layout
    ) -> tuple[dict[tuple[str, Split], float], dict[Move, list[int]]]:
        """The totals and the collectives under some rules, whatever the sizes of the axes."""
        splits = ranked(layout, self._step.implying).splits
        order = sorted(splits, key=self._step.claims.index)
        rules = _Rules(layout.with_splits({x: splits[x] for x in order}), self._step.stored)
        totals: dict[tuple[str, Split], float] = collections.defaultdict(float)
        for (what, dims), amount in self._step.amounts.items():
            totals[what, rules.split(dims, dims)] += amount
        causes: list[tuple[Callable[..., Iterator[Move]], dict]]
        causes = [(rules.sums, self._step.sums), (rules.changes, self._step.changes)]
        if rules.share_axes:
            causes.append((rules.uses, self._step.uses))
        moves: dict[Move, list[int]] = {}
        for find, table in causes:
            for key, (count, size) in table.items():
                for move in dict.fromkeys(find(*key)):
                    tally(moves, move, size, count)
        return totals, moves

    def costs(self, spread: Spread) -> Costs:
        layout, mesh = spread.layout, spread.layout.mesh
        if (key := tuple(layout.splits.items())) not in self._ruled:
            self._ruled[key] = self._under(layout)
        totals, moves = self._ruled[key]

        @functools.cache
        def share(split: Split) -> float:
            return math.prod(-(-size // mesh.count(axes)) / max(size, 1) for size, axes in split)

        total: dict[str, float] = collections.defaultdict(float)
        for (what, split), amount in totals.items():
            total[what] += amount * share(split)
        traffic: dict[tuple[type[ops.Collective], Axes, bool], list[float]] = {}
        sent = collections.defaultdict(float, dict.fromkeys(spread.shard_axes, total["weights"]))
        for (how, axes, split, on_examples), (count, size) in moves.items():
            tally(traffic, (how, axes, on_examples), size * share(split), count)
            for axis in axes:
                sent[axis] += size * share(split)

        clock = Clock(self._hardware, quietest_first(layout, sent))
        collective = clock.in_tiers if self._step.is_xla else clock.collective

        def arithmetic(suffix: str) -> float:
            kinds = ("products", ops.Contract), ("convolutions", ops.Convolve)
            return sum(
                clock.arithmetic(total[prefix + name + suffix], kind, is_narrow=bool(prefix))
                for name, kind in kinds
                for prefix in ("", "narrow ")
            )

        sharding = spread.shard_axes or layout.axes_of(BATCH)
        shards, seconds = mesh.count(sharding), collections.defaultdict[str, float](float)
        for (how, axes, on_examples), (times, offered) in traffic.items():
            if on_examples:
                seconds["moves"] += collective(how, axes, offered, count=0)
                seconds["meetings"] += collective(how, axes, 0, times)
                continue
            seconds["gradients"] += collective(how, axes, offered)
            if over := [axis for axis in axes if axis in sharding]:
                seconds["scatters"] += collective(ops.ReduceScatter, over, offered)
            if rest := [axis for axis in axes if axis not in sharding]:
                seconds["scatters"] += collective(how, rest, offered / mesh.count(over))
        if sharding:
            shard = total["travelling"] / shards
            seconds["gathers"] = collective(ops.AllGather, sharding, shard, self._step.weights)
        if mesh.stages > 1:
            seconds["meetings"] += clock.send(0, 2 * mesh.stages)
            seconds["send"] = clock.send(total["passed"], count=0)
        return Costs(
            products=arithmetic(""),
            attention=arithmetic(" scores"),
            scoring=clock.memory(total["examples scores"]),
            examples=clock.memory(total["examples"]),
            update=clock.memory(total["update"]),
            sweep=clock.memory(total["weights"]),
            kernels=clock.latency(self._step.kernels),
            moves=seconds["moves"],
            meetings=seconds["meetings"],
            send=seconds["send"],
            gradients=seconds["gradients"],
            scatters=seconds["scatters"],
            gathers=seconds["gathers"],
            weights=total["weights"],
            optimizer=total["optimizer"],
            scores=total["saved scores"],
            saved=total["saved"],
            kept=total["kept"],
            segments=self._step.segments,
            largest=total["largest"],
            stages=mesh.stages,
            replicas=mesh.count(layout.axes_of(BATCH)),
            shards=shards,
        )


class _Rules:
    """Where ranked rules put each axis, and the collectives that this takes."""

    def __init__(self, layout: Layout, stored: Container[str]) -> None:
        axes = [axis for own in layout.splits.values() for axis in own]
        self.share_axes = len(set(axes)) < len(axes)
        self._layout, self._stored = layout, stored
        self._holders: dict[Dimensions, dict[str, str]] = {}

    def holders(self, dims: Dimensions) -> dict[str, str]:
        """The name that has each axis, where these dimensions meet."""
        if dims not in self._holders:
            settled = settle(self._layout, (dim.name for dim in dims))
            self._holders[dims] = {axis: name for name, own in settled.items() for axis in own}
        return self._holders[dims]

    def split(self, dims: Dimensions, among: Dimensions) -> Split:
        """That of a tensor, within an instruction that has the dimensions `among`."""
        axes: dict[str, Axes] = {}
        for axis, name in self.holders(among).items():
            axes[name] = (*axes.get(name, ()), axis)
        return frozenset((x.size, axes[x.name]) for x in dims if x.name in axes)

    def sums(self, result: Dimensions, terms: Iterable[Dimensions]) -> Iterator[Move]:
        names, wanted = {dim.name for dim in result}, self.holders(result)
        for dims in terms:
            if axes := tuple(
                sorted(x for x, name in self.holders(dims).items() if name not in names)
            ):
                how = ops.ReduceScatter if all(x in wanted for x in axes) else ops.AllReduce
                yield how, axes, self.split(result, dims), any(x not in self._stored for x in names)

    def uses(self, operand: Dimensions, users: Iterable[Dimensions]) -> Iterator[Move]:
        """An operand gives up an axis that another dimension of its user claims."""
        held = self.holders(operand)
        for wanted in map(self.holders, users) if held else ():
            if axes := tuple(axis for axis, name in held.items() if wanted.get(axis) != name):
                yield ops.AllGather, axes, self.split(operand, operand), True

    def changes(self, renames: bool, before: Dims, after: Dims) -> Iterator[Move]:
        """A split dimension that an instruction drops, other than by summing, costs a transfer."""
        source = frozenset(before)
        wanted = self.holders(frozenset(after))
        lost = {dim.name: n for n, dim in enumerate(before) if dim not in after}
        places = {dim.name: n for n, dim in enumerate(after)}
        for axis, name in self.holders(source).items():
            if name in lost and not (renames and places.get(wanted.get(axis, "")) == lost[name]):
                how = ops.AllToAll if axis in wanted else ops.AllGather
                yield how, (axis,), self.split(source, source), True
