"""An explanation as one HTML page. It has no script, and loads nothing."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from meshipu.ir.layout import STAGE_AXIS, Mesh, axes_text, read_axes
from meshipu.ir.types import Dim, volume
from meshipu.report import pictures, text
from meshipu.report.explanation import Explanation, Slice
from meshipu.report.markup import Content, tag
from meshipu.report.pictures import Colours

__all__ = ["render"]

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_AXIS_COLOURS = 6
_TIMES = "\u00d7"
# What does not fit these is folded away.
_CARDS, _TABLE_ROWS = 6, 10


def render(explanation: Explanation) -> str:
    x = explanation
    colours = {name: f"axis{i % _AXIS_COLOURS}" for i, (name, _) in enumerate(x.mesh)}
    title = f"{x.model} on {text.counted(Mesh(x.mesh).size, 'device')}"
    style = Element("style")
    style.text = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    ]
    flags: Content = [[tag("code", flag), " "] for flag in x.choice.flags if not flag.endswith("=")]
    body = [
        tag("header", tag("h1", title), tag("p", flags, class_="flags")),
        _figures(x),
        tag("div", _mesh(x, colours), _splits(x, colours), class_="pair"),
        _timetable(x),
        tag("div", _time(x), _memory(x), class_="pair"),
        _collectives(x, colours),
        _section("Notes", None, (tag("p", note) for note in x.notes)) if x.notes else None,
        tag(
            "footer",
            "One training step, by meshipu explain. Slices and collectives are those of the "
            f"{x.backend} back end. Activations are predicted, and so are times, for {x.hardware}.",
        ),
    ]
    page = tag("html", tag("head", head), tag("body", body), lang="en")
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _section(title: str, summary: Content, *content: Content) -> Element:
    return tag("section", tag("h2", title), summary and tag("p", summary, class_="faint"), content)


def _chip(axis: str, colours: Colours) -> Element:
    return tag("span", axis, class_=f"chip {colours[axis]}")


def _key(entries: Iterable[tuple[str, str]]) -> Element:
    return tag("p", (tag("span", tag("i", class_=c), words) for c, words in entries), class_="key")


def _folded(summary: str, content: Content) -> Element:
    return tag("details", tag("summary", summary), content)


def _figures(x: Explanation) -> Element:
    weights = sum(volume(v.dims) for v in x.variables if v.role == "weight")
    sent = max(
        sum(c.bytes * c.times for c in x.collectives if c.stage == stage)
        for stage in range(len(x.stages))
    )
    count, unit = text.rate(x)
    figures = {
        "Step time, predicted": text.duration(x.time.total),
        f"{unit.title()} a second, {x.share_of_peak:.0%} of peak": count,
        "Device memory, predicted": text.size(x.memory),
        "Most that a device sends": text.size(sent),
        f"Work, {x.repeated_share:.0%} of it repeated": text.amount(x.flops, "FLOP"),
        "Parameters": _in_words(weights),
    }
    entries = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    return tag("dl", entries, class_="figures")


def _in_words(count: int) -> str:
    for power, word in ((12, "trillion"), (9, "billion"), (6, "million")):
        if count >= 0.9995 * 10**power:
            return f"{count / 10**power:.3g} {word}"
    return f"{count:,}"


def _name(name: str) -> Element:
    """A narrow window breaks it after a slash."""
    return tag("code", ([part, tag("wbr")] for part in re.split("(?<=/)", name)))


def _mesh(x: Explanation, colours: Colours) -> Element:
    def purpose(axis: str) -> str:
        if names := [name for name, own in x.rules if axis in read_axes(own)]:
            return f"splits {', '.join(names)}"
        return "cuts the model into a pipeline" if axis == STAGE_AXIS else "splits nothing"

    axes = (
        tag("li", _chip(name, colours), f" {_TIMES}{n:,} {purpose(name)}") for name, n in x.mesh
    )
    return _section(
        "Mesh",
        "Each square is a device, with its number.",
        tag("div", pictures.mesh(x.mesh, colours), class_="scroll"),
        tag("ul", axes, class_="axes"),
    )


def _splits(x: Explanation, colours: Colours) -> Element:
    weights = _cards([v for v in x.variables if v.role != "optimizer"], x, colours)
    state = _cards([v for v in x.variables if v.role == "optimizer"], x, colours)
    folded = {f"{len(weights) - _CARDS} more": weights[_CARDS:], "The optimizer's state": state}
    return _section(
        "Splits",
        "The filled part of a variable is what one device holds. The largest come first.",
        tag("div", weights[:_CARDS], class_="cards"),
        (_folded(name, tag("div", own, class_="cards")) for name, own in folded.items() if own),
    )


def _cards(variables: Sequence[Slice], x: Explanation, colours: Colours) -> list[Element]:
    def dimension(dim: Dim) -> Element:
        if not dim.axes:
            return tag("span", f"{dim.name} {dim.size:,}")
        words = f"{dim.name} {dim.local:,} of {dim.size:,}"
        over = f"over {axes_text(dim.axes)}"
        return tag("span", words, class_=f"parted {colours[dim.axes[0]]}", title=over)

    def card(name: str, stage: str, dims: Sequence[Dim], held: int, copies: int, n: int) -> Element:
        shape: Content = [
            [f" {_TIMES} " if i else "", dimension(dim)] for i, dim in enumerate(dims)
        ]
        facts = [
            f"{n} {_TIMES} {text.size(held)}" if n > 1 else text.size(held),
            f"{copies:,} copies" if copies > 1 else "",
            f"stage {stage}" if len(x.stages) > 1 else "",
        ]
        words = [
            _name(name),
            tag("p", shape or "a scalar"),
            tag("p", ([tag("span", fact), " "] for fact in facts if fact), class_="faint facts"),
        ]
        return tag("div", pictures.split(dims, colours), tag("div", words))

    rows = text.merged(((v.name, v.stage, v.dims, v.bytes, v.copies) for v in variables), False)
    return [card(*row) for row in sorted(rows, key=lambda row: -row[3] * row[5])]


def _timetable(x: Explanation) -> Element | None:
    if x.pipeline is None:
        return None
    count = 1 + max(span.micro_batch for span in x.pipeline.spans)
    summary = text.counted(count, "micro-batch")
    if len(x.stages) > 1:
        summary += (
            f", {x.choice.schedule}, with predicted times. The average stage waits for "
            f"{x.pipeline.idle_share:.0%} of the time"
        )
    return _section(
        "Timetable",
        f"{summary}.",
        pictures.timetable(x.pipeline.spans),
        _key(entry for entry in pictures.PHASES.items() if len(x.stages) > 1 or entry[0] == "FB"),
    )


def _time(x: Explanation) -> Element:
    parts = [
        (f"part{i}", f"{name} {text.duration(seconds)}", seconds)
        for i, (name, seconds) in enumerate(vars(x.time).items())
        if seconds
    ]
    hidden = f" {text.duration(x.hidden_communication)} more of communication is hidden."
    return _section(
        "Step time",
        text.subject(x) + hidden * bool(x.hidden_communication),
        pictures.bar(parts, x.time.total),
        _key(part[:2] for part in parts),
    )


def _memory(x: Explanation) -> Element:
    kinds = {"part0": "weights", "part1": "optimizer state", "part2": "activations"}

    def rows() -> Iterator[Content]:
        for sizes, run in itertools.groupby(
            enumerate(x.stages),
            lambda at: (at[1].weights, at[1].optimizer_state, at[1].activations),
        ):
            first, *others = (number for number, _ in run)
            name = f"stages {first}\u2013{others[-1]}" if others else f"stage {first}"
            parts = [(c, f"{kinds[c]} {text.size(n)}", n) for c, n in zip(kinds, sizes)]
            yield tag("span", name if len(x.stages) > 1 else "", class_="faint")
            yield pictures.bar(parts, x.memory)
            yield tag("span", text.size(sum(sizes)), class_="right")

    fullest = max(x.stages, key=lambda stage: stage.memory)
    sizes = fullest.weights, fullest.optimizer_state, fullest.activations
    return _section(
        "Memory of a device",
        "Activations are the predicted peak, with gradients and buffers."
        + " The key is for the fullest stage." * (len(x.stages) > 1),
        tag("div", rows(), class_="memory" + " dense" * (len(x.stages) > 6)),
        _key((c, f"{kinds[c]} {text.size(n)}") for c, n in zip(kinds, sizes)),
    )


def _collectives(x: Explanation, colours: Colours) -> Element:
    if not x.collectives:
        return _section("Collectives", "There are none.")
    listed = (
        (c.operation, c.stage, c.kind, c.axes, c.tensors, c.bytes, c.times) for c in x.collectives
    )
    merged = [
        (offered * times * count, name, stage, kind, axes, tensors, offered, times * count)
        for name, stage, kind, axes, tensors, offered, times, count in text.merged(listed, False)
    ]
    merged.sort(key=lambda row: -row[0])
    rows = [
        tag(
            "tr",
            tag("td", kind),
            tag("td", ([_chip(axis, colours), " "] for axis in axes)),
            tag("td", _name(name), f" and {tensors - 1} more" * (tensors > 1), class_="wide"),
            (tag("td", cell, class_="right") for cell in (str(stage), f"{n:,}", text.size(each))),
            tag("td", pictures.bar([("part1", text.size(total), total)], merged[0][0])),
        )
        for total, name, stage, kind, axes, tensors, each, n in merged
    ]

    def table(rows: Sequence[Element]) -> Element:
        headings: Content = [
            (tag("th", name) for name in ("Kind", "Axis", "Operation")),
            (tag("th", name, class_="right") for name in ("Stage", "Times", "Each sends")),
            tag("th", "In a step"),
        ]
        return tag("div", tag("table", tag("tr", headings), rows, class_="list"), class_="scroll")

    rest = rows[_TABLE_ROWS:]
    return _section(
        "Collectives",
        "The most bytes come first. A * stands for the numbers of repeated layers.",
        table(rows[:_TABLE_ROWS]),
        _folded(f"{len(rest)} more", table(rest)) if rest else None,
    )
