"""One search: the candidates for a model, and those that it has worked out in full."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from meshipu.cost import candidates
from meshipu.cost.candidates import Role, Space, Spread
from meshipu.cost.hardware import Hosting
from meshipu.cost.search import Agenda, Result
from meshipu.cost.sketch import Sketch
from meshipu.cost.textbook import Textbook, textbook_layouts
from meshipu.cost.totals import Totals
from meshipu.errors import LayoutError
from meshipu.ir.layout import Layout, Mesh, axes_text
from meshipu.ir.types import BATCH
from meshipu.named.graph import all_operations, layout_problems
from meshipu.passes.options import SHARDING_LEVELS, GivenOptions, Options
from meshipu.passes.partition.state import shard_axes
from meshipu.passes.pipeline.micro_batches import largest_batch
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Baseline, Explanation, choice_for


class Search:
    """The candidates, and what is known of them.

    Attributes:
        is_complete: Whether they have every role that an axis can have.
        tried: Those that were given to the compiler.
        results: Those that it did not refuse.
    """

    def __init__(
        self,
        explainer: Explainer,
        devices: int | Mesh,
        hosting: Hosting,
        limit: float,
        fixed: GivenOptions | None,
    ) -> None:
        self._explainer, self._limit = explainer, limit
        self._fixed = fixed = fixed or GivenOptions()
        self.tried: set[int] = set()
        self.results: dict[int, Explanation] = {}
        self.refusal: LayoutError | None = None
        roles, variables = explainer.roles, explainer.whole.variables
        slots = {variables[v] for v in roles if roles[v] == "optimizer"}
        totals = Totals(explainer.program, slots, explainer.backend.name == "xla")
        sketch = Sketch(totals, explainer.hardware)
        lengths, listed, tensor_roles = _roles(explainer, totals)
        space = Space(lengths, devices, _sections(explainer))

        def seconds(layout: Layout) -> float:
            return sketch.costs(Spread(layout)).seconds

        def on_two(role: Role) -> float:
            """With replicas on the other devices, so that splitting weights saves traffic."""
            replicas = min(hosting.mesh.size // 2, lengths.get(BATCH, 1) // 2) or 1
            splits = {name: ["a"] for name in role}
            splits[BATCH] = ["replica", *splits.get(BATCH, ())]
            rules = {name: axes for name, axes in splits.items() if name in totals.claims}
            return seconds(Layout(Mesh((("replica", replicas), ("a", 2)))).with_splits(rules))

        self.textbook = textbook_layouts(
            space, hosting.neighbours, totals.replicas, tensor_roles, seconds
        )
        ordered = (
            candidates.best_first(listed, tensor_roles, on_two) if hosting.mesh.size > 1 else []
        )
        # A rule that always yields its axis to another seldom changes anything.
        ordered.sort(key=totals.splits_each, reverse=True)
        spreads, self.is_complete = space.spreads(ordered)
        spreads += [entry.spread for entry in self.textbook if entry.spread]
        if not spreads:
            raise LayoutError(
                f"No layout of {explainer.name} gives work to each of {hosting.mesh.size} devices. "
                "Use fewer, a number that has smaller factors, or a larger batch."
            )
        self._spreads = _sharded_as_given(list(dict.fromkeys(spreads)), fixed.settled)
        batch = largest_batch(explainer.program)
        self._options = _options(fixed, batch)
        costs = [sketch.costs(spread) for spread in self._spreads]
        shards = np.array([each.shard_state is not None for each in self._options])
        may_shard = np.array([x.shards > 1 or shards.all() for x in costs])
        may_not = np.array([not spread.shard_axes for spread in self._spreads])
        allowed = np.where(shards, may_shard[:, None], may_not[:, None])
        sizes = batch or 1, limit, _sections(explainer)
        self.agenda = Agenda(costs, self._options, allowed, *sizes, hosting.hides_waiting)

    def baseline(self, entry: Textbook, recompute: bool, doubt: float) -> Baseline:
        """Prices a textbook layout in as few micro-batches as fit, or else as seems smallest.

        Args:
            doubt: Fewer are passed over only if they seem to need this many times the memory.
        """
        agenda, limit = self.agenda, self._limit
        row = self._spreads.index(entry.spread) if entry.spread in self._spreads else -1
        options = [(x.recompute, x.shard_level) == (recompute, entry.level) for x in self._options]
        own = np.flatnonzero((agenda.rows == row) & np.array(options)[agenda.columns]).tolist()
        if not own:
            flag = "shard_state" if self._fixed.recompute in (None, recompute) else "recompute"
            obstacle = entry.obstacle or f"the given {flag} rules it out"
            return Baseline(entry.name, recompute, None, False, obstacle)
        if agenda.state[own[0]] > limit:
            own = own[:1]  # No number of micro-batches would help.
        fitting: list[int] = []
        while True:
            fewer = [x for x in own if x not in self.tried and x < min(fitting, default=math.inf)]
            possible = [x for x in fewer if agenda.state[x] <= limit]
            likely = [x for x in possible if agenda.memory[x] <= limit]
            doubtful = [x for x in possible if agenda.memory[x] <= doubt * limit]
            least = min(
                (self.results[x].memory for x in own if x in self.results), default=math.inf
            )
            smaller = [x for x in fewer if agenda.memory[x] < least]
            if likely or doubtful:
                candidate = likely[0] if likely else doubtful[-1]
            elif smaller and not fitting:
                candidate = min(smaller, key=agenda.memory.__getitem__)
            else:
                break
            if (found := self._explain(candidate)) and found.memory <= limit:
                fitting.append(candidate)
        if fitting:
            return Baseline(entry.name, recompute, self.results[min(fitting)], True)
        if priced := [self.results[x] for x in own if x in self.results]:
            return Baseline(entry.name, recompute, min(priced, key=lambda x: x.memory), False)
        return Baseline(entry.name, recompute, None, False, str(self.refusal))

    def explore(self, top: int, effort: int) -> bool:
        """Works out the most promising. Returns whether floors rule out all that are left."""
        while True:
            best, nearest = self.best(top), self.nearest
            slowest = best[-1].time.total if len(best) == top else math.inf
            left = self.agenda.left(slowest, 0 if best else nearest.memory if nearest else math.inf)
            if not effort or not left.any():
                return not left.any()
            fitting = (x for x, found in self.results.items() if found.memory <= self._limit)
            planned = {self.agenda.rows[x] for x in fitting}
            fastest = best[0].time.total if best else None
            # The last of the effort goes to filling the ranking.
            self._explain(self.agenda.choose(left, fastest, planned, effort <= top - len(best)))
            effort -= 1

    def best(self, top: int) -> list[Explanation]:
        """The fastest that fit, each with another mesh shape or other rules, to some effect."""
        found: dict[tuple, Explanation] = {}
        prices = set()
        for x in sorted(self.results.values(), key=lambda x: (x.time.total, len(x.rules))):
            if x.memory <= self._limit and (price := (x.mesh, x.time, x.stages)) not in prices:
                prices.add(price)
                found.setdefault((x.mesh, x.rules), x)
        return list(found.values())[:top]

    @property
    def nearest(self) -> Explanation | None:
        return min(self.results.values(), key=lambda x: x.memory, default=None)

    def _explain(self, candidate: int) -> Explanation | None:
        agenda = self.agenda
        layout, axes = self._spreads[agenda.rows[candidate]]
        options = self._options[agenda.columns[candidate]]
        if axes:
            sharding = f"{options.shard_level}:{axes_text(axes)}"
            options = dataclasses.replace(options, shard_state=sharding)
        self.tried.add(candidate)
        try:
            found = self.results[candidate] = self._explainer.explain(choice_for(layout, options))
        except LayoutError as error:
            self.refusal = error
            agenda.refuse(candidate)
            return None
        time = found.time
        parts = time.compute, time.communication, time.overhead
        traffic = time.communication + found.hidden_communication
        agenda.learn(candidate, Result(*parts, traffic, time.total, found.memory))
        return found


def _sharded_as_given(spreads: Sequence[Spread], given: Options) -> list[Spread]:
    """Those that go with a given `shard_state`. A level alone means all of the batch's axes."""
    if not given.shard_state:
        return list(spreads)
    if not given.shard_axes:
        return [x for x in spreads if not x.shard_axes]
    layouts = list(dict.fromkeys(x.layout for x in spreads))
    able = [x for x in layouts if set(given.shard_axes) <= set(x.axes_of(BATCH))]
    if not able:
        # Says which axes the batch can have, unless those that were named only split nothing.
        shard_axes(max(layouts, key=lambda x: len(x.axes_of(BATCH))), given)
    named = given.shard_axes
    return [Spread(x, named if len(named) < len(x.axes_of(BATCH)) else ()) for x in able or layouts]


def _options(fixed: GivenOptions, batch: int) -> list[Options]:
    """Every way to settle what `fixed` leaves open."""
    given = fixed.settled
    counts = {1, *candidates.divisors(batch), *(2**n for n in range(batch.bit_length()))}
    return [
        Options(count, given.schedule, recompute, sharded)
        for count, recompute, sharded in itertools.product(
            [given.micro_batches] if fixed.micro_batches else sorted(counts),
            [False, True] if fixed.recompute is None else [given.recompute],
            [given.shard_state] if fixed.shard_state else [None, *SHARDING_LEVELS],
        )
    ]


def _roles(explainer: Explainer, totals: Totals) -> tuple[dict[str, int], list[Role], list[Role]]:
    """The lengths of the dimensions worth splitting, all roles, and those of tensor parallelism.

    Those last have only dimensions of weights, and none that meet. So their names do not matter.
    """
    operations = all_operations(explainer.operations)
    distinct = list(
        {(type(op), *(tuple(x.shape) for x in op.outputs)): op for op in operations}.values()
    )
    shapes = {tuple(x.shape) for op in distinct for x in op.outputs}
    lengths: dict[str, int] = {}
    for dim in (dim for shape in shapes for dim in shape if not dim.name.startswith("_")):
        lengths[dim.name] = max(lengths.get(dim.name, 0), dim.size)
    importance = totals.importance()
    names = sorted(
        (name for name in lengths if lengths[name] > 1 and importance[name]),
        key=lambda name: (name != BATCH, -importance[name], name),
    )[: candidates.MOST_DIMENSIONS]
    meet = {(a.name, b.name) for shape in shapes for a, b in itertools.permutations(shape, 2)}
    clashes = {
        pair
        for pair in itertools.combinations_with_replacement(names, 2)
        if pair in meet
        and layout_problems(Layout.parse("a:2", dict.fromkeys(pair, "a")), distinct, False, False)
    }
    weights = (v for v, role in explainer.roles.items() if role == "weight")
    learned = {dim.name for v in weights for dim in v.shape}
    tensor_roles = candidates.roles([name for name in names if name in learned], meet)
    return lengths, candidates.roles(names, clashes), tensor_roles


def _sections(explainer: Explainer) -> int:
    """At most this many stages can have work."""
    marks = explainer.whole.program.boundaries
    return len(marks) + 1 if marks else sum(role == "weight" for role in explainer.roles.values())
