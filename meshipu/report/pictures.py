"""The pictures of an explanation's page. Their colours are classes of `page.css`."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from xml.etree.ElementTree import Element

from meshipu.ir.timetable import Span
from meshipu.ir.types import Dim
from meshipu.report import text
from meshipu.report.markup import Content, tag

Axes = Sequence[tuple[str, int]]
# The class that gives each mesh axis its colour.
Colours = Mapping[str, str]

PHASES = {"F": "forward", "B": "backward", "FB": "forward and backward"}

_DOTS = "\u22ef"
_MOST_COLUMNS, _MOST_ROWS = 16, 8
_MOST_CUTS = 16
_MOST_SPANS = 6000
_SHORTEST_SIDE, _LONGEST_SIDE = 36, 64


def mesh(axes: Axes, colours: Colours) -> Element:
    """Device numbers in a table whose headings are the axes. A long axis loses its middle."""
    strides = {name: math.prod(n for _, n in axes[i + 1 :]) for i, (name, _) in enumerate(axes)}
    axes = [axis for axis in axes if axis[1] > 1]
    down, across = axes[: len(axes) // 2], axes[len(axes) // 2 :]
    rows, columns = _positions(down, _MOST_ROWS), _positions(across, _MOST_COLUMNS)

    def heading(side: Axes, level: int, at: int | None, **span: int) -> Element:
        name = side[level][0]
        if at is None:
            return tag("th", _DOTS, class_=f"gap {colours[name]}", **span)
        return tag("th", str(at), class_=colours[name], title=f"{name} {at}", **span)

    def device(row: tuple, column: tuple) -> Element:
        position = list(zip((name for name, _ in axes), row + column))
        if None in row + column:
            return tag("td", "\u00b7", class_="gap")
        number = sum(strides[name] * at for name, at in position)
        where = ", ".join(f"{name} {at}" for name, at in position)
        return tag("td", str(number), class_=None if number else "first", title=where or None)

    corner = tag("td", colspan=len(down), rowspan=len(across), class_="gap") if down else None
    top = [
        tag(
            "tr",
            None if level else corner,
            (heading(across, level, at, colspan=n) for at, n in _runs(columns, level).values()),
        )
        for level in range(len(across))
    ]
    runs = [_runs(rows, level) for level in range(len(down))]
    body = [
        tag(
            "tr",
            (
                heading(down, level, own[index][0], rowspan=own[index][1])
                for level, own in enumerate(runs)
                if index in own
            ),
            (device(row, column) for column in columns),
        )
        for index, row in enumerate(rows)
    ]
    return tag("table", top, body, class_="mesh")


def _positions(axes: Axes, most: int) -> list[tuple[int | None, ...]]:
    """The coordinates to show along one side. None stands for those that are left out."""
    if not axes:
        return [()]
    (_, size), inner = axes[0], axes[1:]
    fits = math.prod(n for _, n in axes) <= most
    room = size if fits else max(3, int(most ** (1 / len(axes))))
    shown = [*range(size)] if size <= room else [*range(min(room, 8) - 2), None, size - 1]
    within = _positions(inner, most // len(shown))
    gap = [(None,) * len(inner)]
    return [(at, *rest) for at in shown for rest in (gap if at is None else within)]


def _runs(positions: Sequence[tuple], level: int) -> dict[int, tuple[int | None, int]]:
    """For each place where a heading of `level` starts, its coordinate and its length."""
    runs, start = {}, 0
    for prefix, members in itertools.groupby(positions, lambda position: position[: level + 1]):
        runs[start] = prefix[-1], len(list(members))
        start += runs[start][1]
    return runs


def split(dims: Sequence[Dim], colours: Colours) -> Element:
    """A variable along two of its dimensions, split ones first. The first part is filled."""
    chosen = sorted(range(len(dims)), key=lambda i: (-dims[i].parts, -dims[i].size))[:2]
    *_, down, across = Dim("", 1), Dim("", 1), *(dims[i] for i in sorted(chosen))
    longest = max(down.size, across.size)
    # True proportions would make most matrices a line, and so would every vector be.
    height, width = (
        max(_SHORTEST_SIDE, _LONGEST_SIDE * (dim.size / longest) ** 0.3) if dim.size > 1 else 14.0
        for dim in (down, across)
    )
    held = {
        "width": max(2.0, width * across.local / across.size),
        "height": max(2.0, height * down.local / down.size),
    }

    def cuts(dim: Dim, length: float, line: str) -> Element | None:
        if not dim.axes:
            return None
        every = math.ceil(dim.parts / _MOST_CUTS)
        starts = range(dim.local * every, dim.size, dim.local * every)
        path = "".join(line.format(length * start / dim.size) for start in starts)
        return tag("path", d=path, class_=f"cut {colours[dim.axes[0]]}")

    left, top = (_LONGEST_SIDE + 4 - width) / 2, (_LONGEST_SIDE + 4 - height) / 2
    return tag(
        "svg",
        tag("rect", width=width, height=height, class_="whole"),
        tag("rect", class_="held", **held),
        cuts(across, width, f"M{{:.1f}} 0v{height:.1f}"),
        cuts(down, height, f"M0 {{:.1f}}h{width:.1f}"),
        viewBox=f"{-left:.1f} {-top:.1f} {_LONGEST_SIDE + 4} {_LONGEST_SIDE + 4}",
        aria_hidden="true",
    )


def bar(parts: Sequence[tuple[str, str, float]], full: float) -> Element:
    """Parts side by side, each a class, a tooltip and an amount. `full` would fill the width."""
    pieces = (
        tag("span", class_=colour, title=title, style=f"width:{amount / full:.2%}")
        for colour, title, amount in parts
        if amount
    )
    return tag("div", pieces, class_="bar")


def timetable(spans: Sequence[Span]) -> Content:
    """A row for each stage, along predicted time. A very long step is cut short."""
    stages, length = 1 + max(x.stage for x in spans), max(x.end for x in spans)
    shown = sorted((x for x in spans if x.end > x.start), key=lambda span: span.start)
    end = shown[_MOST_SPANS].start if len(shown) > _MOST_SPANS else length
    row = min(30, max(6, 400 // stages))

    narrowest = end * (0.008 + 0.007 * len(str(max(x.micro_batch for x in spans))))

    def percent(seconds: float) -> str:
        return f"{seconds / end:.3%}" if end else "0%"

    def block(span: Span) -> Iterator[Element]:
        seconds, top = min(span.end, end) - span.start, span.stage * row
        # The last stage goes forward and back in one task, which is listed as its forward pass.
        phase = "FB" if span.stage == stages - 1 else span.phase
        name = f"{PHASES[phase]} on micro-batch {span.micro_batch}"
        yield tag(
            "rect",
            tag("title", f"stage {span.stage}, {name}: {text.duration(span.end - span.start)}"),
            x=percent(span.start),
            y=top,
            width=percent(seconds),
            height=row - min(3, row // 6),
            class_=phase + " odd" * (span.micro_batch % 2),
        )
        if row >= 16 and seconds > narrowest:
            middle = percent(span.start + seconds / 2)
            yield tag(
                "text", str(span.micro_batch), x=middle, y=top + row // 2 + 3, class_="number"
            )

    names = (
        tag("text", f"stage {stage}", x=-8, y=stage * row + row // 2 + 3, text_anchor="end")
        for stage in range(0, stages, math.ceil(16 / row))
    )
    ticks = (
        tag(
            "text",
            text.duration(end * quarter / 4) if quarter else "0",
            x=f"{quarter * 25}%",
            y=stages * row + 14,
            text_anchor={0: "start", 4: "end"}.get(quarter, "middle"),
        )
        for quarter in range(5)
    )
    blocks = map(block, shown[:_MOST_SPANS])
    picture = tag("svg", names, ticks, blocks, height=stages * row + 20, role="img")
    note = f"The picture shows the first {text.duration(end)} of {text.duration(length)}."
    return [
        tag("div", tag("div", picture, class_="timetable"), class_="scroll"),
        tag("p", note, class_="faint") if end < length else None,
    ]
