"""Explanations as text for a terminal."""

from __future__ import annotations

import collections
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from meshipu.ir import timetable
from meshipu.ir.layout import Mesh
from meshipu.ir.types import Dim, volume
from meshipu.report.markup import printable

if TYPE_CHECKING:
    from meshipu.report.explanation import Explanation, Ranking

_WIDTH = 100
_PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def amount(number: float, unit: str) -> str:
    """Three digits with a decimal prefix, such as "1.25 GFLOP"."""
    power = 0
    while number >= 999.5 and power < len(_PREFIXES) - 1:
        number, power = number / 1000, power + 1
    return f"{number:.3g} {_PREFIXES[power]}{unit}"


def size(count: float) -> str:
    return amount(count, "B")


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e3:.2f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Aligns columns. One whose heading starts with ">" is aligned to the right."""
    cells = [[name.lstrip(">") for name in headings], *([str(x) for x in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    aligners = [str.rjust if name.startswith(">") else str.ljust for name in headings]
    return [
        "  ".join(align(cell, n) for align, cell, n in zip(aligners, row, widths)).rstrip()
        for row in cells
    ]


def render(explanation: Explanation, everything: bool = False) -> str:
    """Rows that differ only in their numbers, as layers' do, are merged unless `everything`."""
    sections = [
        _heading(explanation),
        _variables(explanation, everything),
        _stages(explanation),
        _collectives(explanation, everything),
        _timetable(explanation),
        _time(explanation),
        *(textwrap.wrap(f"Note: {note}", _WIDTH) for note in explanation.notes),
    ]
    return printable("\n\n".join("\n".join(lines) for x in sections if (lines := list(x))))


def _heading(x: Explanation) -> Iterator[str]:
    weights = sum(volume(v.dims) for v in x.variables if v.role == "weight")
    devices = counted(Mesh(x.mesh).size, "device")
    yield f"One training step of {x.model} ({counted(weights, 'parameter')}) on {devices}"
    if not x.choice.is_default:
        yield _flags(x)


def merged(rows: Iterable[tuple], everything: bool) -> Iterator[tuple]:
    """Rows are a name, a stage and more. Yields a name, the stages, the rest and a count."""
    groups = collections.defaultdict(list)
    for name, stage, *rest in rows:
        key = (name, stage) if everything else re.sub(r"\d+", "", name)
        groups[key, *rest].append((name, stage))
    for (_, *rest), members in groups.items():
        names, stages = zip(*members)
        parts = zip(*(re.split(r"(\d+)", name) for name in names))
        name = "".join(own[0] if len(set(own)) == 1 else "*" for own in parts)
        low, high = min(stages), max(stages)
        yield name, low if low == high else f"{low}-{high}", *rest, len(members)


def _dimension(dim: Dim) -> str:
    return f"{dim.name} {dim.local} of {dim.size}" if dim.axes else f"{dim.name} {dim.size}"


def _variables(x: Explanation, everything: bool) -> list[str]:
    shown = [v for v in x.variables if everything or v.role != "optimizer"]
    groups = merged(((v.name, v.stage, v.dims, v.bytes, v.copies) for v in shown), everything)
    rows = [
        (name, count, stage, ", ".join(map(_dimension, dims)), size(held), copies)
        for name, stage, dims, held, copies, count in groups
    ]
    return table(["Variable", ">Count", ">Stage", "Slice on a device", ">Size", ">Copies"], rows)


def _stages(x: Explanation) -> Iterator[str]:
    rows = [
        (
            number,
            *map(size, (stage.weights, stage.optimizer_state, stage.activations, stage.memory)),
            amount(stage.flops, "FLOP"),
        )
        for number, stage in enumerate(x.stages)
    ]
    yield "On each device (activations and peaks are predicted):"
    yield from table([">Stage", ">Weights", ">Optimizer", ">Activations", ">Peak", ">Work"], rows)
    yield (
        f"All devices: {size(x.total_memory)} and {amount(x.flops, 'FLOP')}, of which "
        f"{x.repeated_share:.0%} is repeated work."
    )


def _collectives(x: Explanation, everything: bool) -> list[str]:
    if not x.collectives:
        return ["The devices exchange nothing."] if Mesh(x.mesh).size > 1 else []
    rows = (
        (c.operation, c.stage, c.kind, c.axes, c.tensors, c.bytes, c.times) for c in x.collectives
    )
    cells = [
        (
            kind,
            ",".join(axes),
            stage,
            count * times,
            size(offered),
            name + (f" and {tensors - 1} more" if tensors > 1 else ""),
        )
        for name, stage, kind, axes, tensors, offered, times, count in merged(rows, everything)
    ]
    return table(["Collective", "Axis", ">Stage", ">Times", ">Each sends", "Operation"], cells)


def _timetable(x: Explanation) -> Iterator[str]:
    if x.pipeline is None or len(x.stages) == 1:
        return
    name, count = x.choice.schedule, 1 + max(span.micro_batch for span in x.pipeline.spans)
    yield f"Timetable ({name}, {counted(count, 'micro-batch')}), drawn as if all passes were equal:"
    drawn = timetable.table(timetable.build(name, range(len(x.stages)), training=True), count)
    for row in drawn.split("\n")[:-1]:
        yield row if len(row) <= _WIDTH else f"{row[: _WIDTH - 4].rpartition(' ')[0]} ..."
    yield f"With their predicted times, a stage waits {x.pipeline.idle_share:.0%} of the time."


def _time(x: Explanation) -> Iterator[str]:
    yield f"Predicted step time: {duration(x.time.total)} on {x.hardware}"
    parts = vars(x.time).items()
    yield "  " + ", ".join(f"{name} {duration(seconds)}" for name, seconds in parts if seconds)
    if x.hidden_communication:
        yield f"  {duration(x.hidden_communication)} more of communication runs beside the compute"
    yield f"With the {x.backend} back end: {speed(x)}"


def rate(x: Explanation) -> tuple[str, str]:
    """How many a second, and of what."""
    count = x.tokens_per_second or x.examples_per_second
    digits = f"{float(f'{count:.3g}'):,.0f}" if count >= 100 else f"{count:.3g}"
    return digits, "tokens" if x.tokens_per_second else "examples"


def speed(x: Explanation) -> str:
    return f"{' '.join(rate(x))} a second, {x.share_of_peak:.0%} of peak"


def render_ranking(ranking: Ranking) -> str:
    """The best plans, each with its flags and with why it is no faster."""
    limit, searched = size(ranking.memory), counted(ranking.candidates, "candidate")
    rest = "bounds rule out the rest" if ranking.exhaustive else "the rest looked worse in outline"
    rest = "" if ranking.explained == ranking.candidates else f"; {rest}"
    ending = f"Of {searched}, {ranking.explained:,} were worked out in full{rest}."
    if ranking.nearest:
        lines = [*_nothing_fits(ranking.nearest, limit), "", *_textbook(ranking)]
        return printable("\n".join([*lines, "", subject(ranking.nearest), ending]))
    first = ranking.best[0]
    devices = counted(Mesh(first.mesh).size, "device")
    lines = [f"The fastest plans for {first.model} on {devices} of {limit}, as predicted:"]
    for number, x in enumerate(ranking.best, 1):
        lines += [
            "",
            f"{number}. {duration(x.time.total)} a step, {size(x.memory)} a device, {speed(x)}",
            f"   {_flags(x)}",
            *textwrap.wrap(
                _reason(x, first), _WIDTH, initial_indent="   ", subsequent_indent="   "
            ),
        ]
    return printable("\n".join([*lines, "", *_textbook(ranking), "", subject(first), ending]))


def subject(x: Explanation) -> str:
    return f"Predictions are for the {x.backend} back end on {x.hardware}."


def _textbook(ranking: Ranking) -> Iterator[str]:
    yield "The textbook layouts, in as few micro-batches as fit:"
    rows, seen = [], set()
    for entry in ranking.textbook:
        name, x = entry.name + ", recomputing" * entry.recompute, entry.explanation
        if x is None:
            if (entry.name, entry.obstacle) not in seen:
                rows.append((name, "", "", "", f"Does not apply: {entry.obstacle}"))
            seen.add((entry.name, entry.obstacle))
            continue
        ratio = (
            f"{x.time.total / ranking.best[0].time.total:.2f}x" if entry.fits else "does not fit"
        )
        rows.append((name, duration(x.time.total), size(x.memory), ratio, _flags(x)))
    yield from table(["Layout", ">Step", ">A device", ">Against plan 1", "Flags"], rows)


def _flags(x: Explanation) -> str:
    return " ".join(flag for flag in x.choice.flags if not flag.endswith("=")) or "(no flags)"


def _nothing_fits(x: Explanation, limit: str) -> Iterator[str]:
    stage = max(x.stages, key=lambda stage: stage.memory)
    yield f"No plan for {x.model} fits in {limit} a device. The nearest needs {size(x.memory)}:"
    yield f"   {_flags(x)}"
    yield (
        f"   weights {size(stage.weights)}, optimizer {size(stage.optimizer_state)}, "
        f"activations and gradients {size(stage.activations)}"
    )
    yield "Use more devices or more memory, or make the batch or the model smaller."


def _reason(x: Explanation, first: Explanation) -> str:
    parts, total = vars(x.time), x.time.total
    shares = [f"{seconds / total:.0%} {name}" for name, seconds in parts.items() if seconds]
    reasons = [f"The step is {', '.join(shares)}."]
    if x.repeated_share >= 0.005:
        reasons.append(f"{x.repeated_share:.0%} of its arithmetic is repeated.")
    if x is not first and total > first.time.total:
        worst = max(parts, key=lambda name: parts[name] - getattr(first.time, name))
        extra = duration(parts[worst] - getattr(first.time, worst))
        reasons.append(f"It has {extra} more {worst} than the first.")
    return " ".join(reasons)
