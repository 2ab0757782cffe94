"""A sweep as an SVG picture: each layout's measured time and memory, over the predicted ones."""

from collections.abc import Callable, Iterator, Sequence
from xml.etree.ElementTree import Element, tostring

from meshipu.report import text
from meshipu.report.markup import shorten, tag
from meshipu.report.sweep import OK, Sweep, Trial

_WIDTH, _MARGIN, _TOP, _ROW = 880, 24, 108, 58
_PANEL = (_WIDTH - 2 * _MARGIN) // 2
_BAR, _LONGEST_BAR = 12, _PANEL - 90
_MEASURED, _PREDICTED = "#2563b8", "#e9a23b"
_INK, _FAINT, _RULE, _FAULT = "#1b2330", "#5b6675", "#e3e7ec", "#b42318"


def render(sweep: Sweep) -> str:
    trials = sweep.ranked
    height = _TOP + _ROW * len(trials) + _MARGIN // 2
    job = " ".join(sweep.job)
    picture = tag(
        "svg",
        tag("title", f"Measured and predicted costs of {job}"),
        tag("rect", width=_WIDTH, height=height, fill="white"),
        _words(_MARGIN, 32, shorten(job, 90), font_size=15, font_weight=600),
        _legend(sweep),
        (_heading(trial, _TOP + _ROW * row) for row, trial in enumerate(trials)),
        _panel(_MARGIN, "Step time", text.duration, trials, is_time=True),
        _panel(_MARGIN + _PANEL, "Peak memory, all devices", text.size, trials, is_time=False),
        xmlns="http://www.w3.org/2000/svg",
        viewBox=f"0 0 {_WIDTH} {height}",
        width=_WIDTH,
        font_family="system-ui, sans-serif",
        font_size=12,
        fill=_INK,
    )
    return tostring(picture, encoding="unicode") + "\n"


def _words(x: float, y: float, words: str, **style: object) -> Element:
    return tag("text", words, x=x, y=y, **style)


def _legend(sweep: Sweep) -> Iterator[Element]:
    for x, name, colour in ((0, "measured", _MEASURED), (100, "predicted", _PREDICTED)):
        yield tag("rect", x=_MARGIN + x, y=47, width=_BAR, height=_BAR, fill=colour)
        yield _words(_MARGIN + x + 18, 57, name)
    words = "A line spans the fastest and the slowest call."
    if (correlation := sweep.rank_correlation) is not None:
        words += f" Rank correlation of the times: {correlation:.2f}."
    yield _words(_MARGIN + 205, 57, words, fill=_FAINT)


def _heading(trial: Trial, top: int) -> Iterator[Element]:
    yield tag("path", d=f"M{_MARGIN} {top - 8}H{_WIDTH - _MARGIN}", stroke=_RULE)
    label = tag("title", trial.label), shorten(trial.label, 112)
    yield tag("text", *label, x=_MARGIN, y=top + 9, font_family="ui-monospace, monospace")
    if trial.status != OK:
        yield tag(
            "text", tag("title", trial.message), trial.status, x=_MARGIN, y=top + 26, fill=_FAULT
        )


def _panel(
    left: int, title: str, show: Callable[[float], str], trials: Sequence[Trial], is_time: bool
) -> Iterator[Element]:
    """Bars start at zero, and each has its figure beside it, so there is no axis."""
    yield _words(left, _TOP - 16, title, font_weight=600, font_size=13)
    pairs = [
        (x.step_seconds, x.predicted_step_seconds) if is_time else (x.memory, x.predicted_memory)
        for x in trials
    ]
    scale = _LONGEST_BAR / max((x for pair in pairs for x in pair if x), default=1)
    for row, (trial, pair) in enumerate(zip(trials, pairs)):
        for line, (figure, colour) in enumerate(zip(pair, (_MEASURED, _PREDICTED))):
            if figure is None:
                continue
            y, end = _TOP + _ROW * row + 16 + (_BAR + 2) * line, figure * scale
            yield tag("rect", x=left, y=y, width=max(end, 1.0), height=_BAR, fill=colour)
            if is_time and not line and trial.fastest and trial.slowest:
                start, end = trial.fastest * scale, min(trial.slowest * scale, _LONGEST_BAR + 20)
                yield tag(
                    "path", d=f"M{left + start:.1f} {y + _BAR / 2}H{left + end:.1f}", stroke=_INK
                )
            yield _words(left + end + 6, y + 10, show(figure), font_size=11, fill=_FAINT)
