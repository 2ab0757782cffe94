"""Searches for the fastest way to train a named model within some devices and their memory."""

import math
import numbers
from typing import Any

from meshipu.cost.hardware import Hosting
from meshipu.errors import UserError, check_count
from meshipu.estimator.model import Model
from meshipu.ir.layout import Mesh, Pairs
from meshipu.passes.options import GivenOptions
from meshipu.report.explaining import Explainer
from meshipu.report.explanation import Ranking
from meshipu.report.garbage import no_collection
from meshipu.report.profiles import Profile
from meshipu.report.searching import Search

__all__ = ["plan_layouts"]

# By default a search works out this many instructions in all, for no fewer and no more candidates.
_INSTRUCTIONS, _FEWEST, _MOST = 120_000, 6, 200
# For each candidate that it can afford, it doubts a guess that something does not fit by this more.
_DOUBT = 0.025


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
        effort: The most candidates to work out in full, besides the textbook layouts. By default
            from 6 for the largest models to 200 for the smallest.

    Those of `micro_batches`, `schedule`, `recompute` and `shard_state` that are given are kept.
    A `shard_state` of "none" keeps the state whole.
    """
    fixed = GivenOptions(micro_batches, schedule, recompute, shard_state)
    explainer = Explainer(model, batch, params, hardware, backend=backend)
    return search(explainer, devices, memory, top, effort, fixed)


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
    affordable = min(max(_INSTRUCTIONS // len(explainer.program), _FEWEST), _MOST)
    effort = check_count("effort", effort) or affordable
    is_count = isinstance(devices, numbers.Number)
    mesh = Mesh.parse({"devices": check_count("devices", devices)} if is_count else devices)  # type: ignore[arg-type]
    hosting = Hosting(explainer.hardware, mesh)
    limit = explainer.hardware.memory / hosting.sharers if memory is None else _checked(memory)
    with no_collection():
        found = Search(explainer, mesh.size if is_count else mesh, hosting, limit, fixed)
    textbook = [
        found.baseline(entry, recompute, doubt=1 + _DOUBT * max(effort, affordable))
        for entry in found.textbook
        for recompute in (False, True)
    ]
    is_exhausted = found.explore(top, effort)
    best = tuple(found.best(top))
    if found.refusal and not found.results:
        raise found.refusal
    return Ranking(
        best=best,
        nearest=None if best else found.nearest,
        textbook=tuple(textbook),
        memory=limit,
        candidates=len(found.agenda.rows),
        explained=len(found.tried),
        exhaustive=is_exhausted and found.is_complete,
    )


def _checked(memory: float) -> float:
    if (
        isinstance(memory, bool)
        or not isinstance(memory, numbers.Real)
        or not 0 < memory < math.inf
    ):
        raise UserError(f"memory is {memory!r}; it must be a number of bytes, such as 16e9.")
    return float(memory)
