"""Searches for the fastest way to train a named model within some devices and their memory."""

import itertools
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

from meshipu.cost import candidates
from meshipu.cost.hardware import Hosting
from meshipu.cost.search import Agenda
from meshipu.cost.sketch import Sketch
from meshipu.errors import LayoutError, UserError, check_count
from meshipu.estimator.model import Model
from meshipu.ir.layout import Layout, Mesh, Pairs
from meshipu.ir.types import BATCH
from meshipu.named.graph import all_operations
from meshipu.passes.options import SHARDING_LEVELS, GivenOptions, Options
from meshipu.passes.pipeline.micro_batches import largest_batch
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Explanation, Ranking, choice_for
from meshipu.report.profiles import Profile

__all__ = ["plan_layouts"]

# By default a search works out this many instructions in all, for no fewer and no more candidates.
_INSTRUCTIONS, _FEWEST, _MOST = 120_000, 4, 200


def plan_layouts(
    model: Model,
    batch: tuple[Any, Any],
    devices: int | Pairs,
    *,
    memory: float | None = None,
    params: Any = None,
    hardware: Profile = None,
    backend: str | None = None,
    top: int = 5,
    effort: int | None = None,
    micro_batches: int | None = None,
    schedule: str | None = None,
    recompute: bool | None = None,
    shard_state: str | None = None,
) -> Ranking:
    """Ranks mesh shapes, rules, stages, micro-batches and ways to save memory by predicted time.

    Args:
        model: A named model function.
        batch: As for `explain`, and so are `params`, `hardware` and `backend`.
        devices: Their number, all of which are used. Or a mesh shape, to search only its rules.
        memory: The bytes that one device may hold. By default, what the hardware has.
        top: How many plans to return. Each has another mesh shape or other rules.
        effort: The most candidates to work out in full. By default from 4 for the largest models
            to 200 for the smallest.

    Those of `micro_batches`, `schedule`, `recompute` and `shard_state` that are given are kept.
    A `shard_state` of "none" keeps the state whole.
    """
    fixed = GivenOptions(micro_batches, schedule, recompute, shard_state)
    explainer = Explainer(model, batch, params, hardware, backend=backend)
    return search(explainer, devices, memory, top, effort, fixed)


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


def search(
    explainer: Explainer,
    devices: int | Pairs,
    memory: float | None = None,
    top: int = 5,
    effort: int | None = None,
    fixed: GivenOptions | None = None,
) -> Ranking:
    """See `plan_layouts`."""
    check_count("top", top)
    hardware, program = explainer.hardware, explainer.program
    affordable = min(max(_INSTRUCTIONS // len(program), _FEWEST), _MOST)
    effort = check_count("effort", effort) or affordable
    is_count = isinstance(devices, numbers.Number)
    mesh = Mesh.parse({"devices": check_count("devices", devices)} if is_count else devices)  # type: ignore[arg-type]
    hosting = Hosting(hardware, mesh)
    limit = hardware.memory / hosting.sharers if memory is None else _checked(memory)

    roles, variables = explainer.roles, explainer.whole.variables
    sketch = Sketch(program, {variables[v] for v in roles if roles[v] == "optimizer"})
    layouts = list(_layouts(explainer, sketch, mesh.size if is_count else mesh))
    if not layouts:
        raise LayoutError(
            f"No layout of {explainer.name} gives work to each of {mesh.size} devices. Use fewer, "
            "a number that has smaller factors, or a larger batch."
        )
    batch = largest_batch(program)
    options = _options(fixed or GivenOptions(), batch)
    costs = [sketch.costs(layout, hardware) for layout in layouts]
    agenda = Agenda(costs, options, batch or 1, limit, _sections(explainer), hosting.hides_waiting)

    fitting: dict[int, Explanation] = {}  # The best for each layout, by its position.
    nearest, refusal, explained = None, None, 0
    while True:
        best = sorted(fitting.values(), key=lambda x: x.time.total)[:top]
        slowest = best[-1].time.total if len(best) == top else math.inf
        left = agenda.left(slowest, 0 if best else nearest.memory if nearest else math.inf)
        if explained == effort or not left.any():
            break
        explained += 1
        candidate = row, column = agenda.take(left, list(fitting) if len(best) < top else ())
        try:
            found = explainer.explain(choice_for(layouts[row], options[column]))
        except LayoutError as error:
            refusal = error
            agenda.refuse(candidate)
            continue
        agenda.learn(candidate, found.time.total, found.memory)
        if found.memory <= limit:
            fitting[row] = min(fitting.get(row, found), found, key=lambda x: x.time.total)
        elif nearest is None or found.memory < nearest.memory:
            nearest = found
    if refusal and not (best or nearest):
        raise refusal
    return Ranking(
        best=tuple(best),
        nearest=None if best else nearest,
        memory=limit,
        candidates=agenda.size,
        explained=explained,
        exhaustive=not left.any(),
    )


def _checked(memory: float) -> float:
    if (
        isinstance(memory, bool)
        or not isinstance(memory, numbers.Real)
        or not 0 < memory < math.inf
    ):
        raise UserError(f"memory is {memory!r}; it must be a number of bytes, such as 16e9.")
    return float(memory)


def _layouts(explainer: Explainer, sketch: Sketch, devices: int | Mesh) -> Iterator[Layout]:
    shapes = {tuple(x.shape) for op in all_operations(explainer.operations) for x in op.outputs}
    lengths: dict[str, int] = {}
    for dim in (dim for shape in shapes for dim in shape if not dim.name.startswith("_")):
        lengths[dim.name] = max(lengths.get(dim.name, 0), dim.size)
    importance = sketch.importance()
    names: Sequence[str] = sorted(
        (name for name in lengths if lengths[name] > 1 and importance[name]),
        key=lambda name: (name != BATCH, -importance[name], name),
    )
    return candidates.layouts(
        {name: lengths[name] for name in names[: candidates.MOST_DIMENSIONS]},
        [[dim.name for dim in shape] for shape in shapes],
        devices,
        most_stages=_sections(explainer),
    )


def _sections(explainer: Explainer) -> int:
    """At most this many stages can have work."""
    marks = explainer.whole.program.boundaries
    return len(marks) + 1 if marks else sum(role == "weight" for role in explainer.roles.values())
