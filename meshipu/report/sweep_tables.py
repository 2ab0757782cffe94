"""A sweep as a table for a terminal, and as CSV."""

import csv
import dataclasses
import io
from collections.abc import Callable

from meshipu.report import text
from meshipu.report.explanation import Choice
from meshipu.report.markup import printable
from meshipu.report.sweep import OK, Sweep, Trial

# A spreadsheet runs a cell that starts with one of these.
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def to_text(sweep: Sweep) -> str:
    """Fastest first. The reasons why layouts did not finish follow the table."""

    def cell(show: Callable[[float], str], figure: float | None) -> str:
        return "-" if figure is None else show(figure)

    rows = [
        (
            cell(text.duration, trial.step_seconds) if trial.status == OK else trial.status,
            cell(text.duration, trial.predicted_step_seconds),
            cell(text.size, trial.memory),
            cell(text.size, trial.predicted_memory),
            printable(trial.label),
        )
        for trial in sweep.ranked
    ]
    lines = text.table([">Step", ">Predicted", ">Memory", ">Predicted", "Layout"], rows)
    if (correlation := sweep.rank_correlation) is not None:
        lines += ["", f"Rank correlation of predicted and measured step times: {correlation:.2f}"]
    for trial in sweep.trials:
        if trial.status != OK:
            lines += ["", printable(f"{trial.label}: {trial.status}. {trial.message}")]
    return "\n".join(lines)


def to_csv(sweep: Sweep) -> str:
    """A row for each trial, in seconds and bytes. What is unknown, or was not set, is empty."""
    options = [field.name for field in dataclasses.fields(Choice)]
    results = [field.name for field in dataclasses.fields(Trial)[1:]]
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*options, *results])
    for trial in sweep.trials:
        cells = [*map(trial.layout.get, options), *(getattr(trial, name) for name in results)]
        writer.writerow([_as_text(x) if isinstance(x, str) else x for x in cells])
    return output.getvalue()


def _as_text(cell: str) -> str:
    cell = printable(" ".join(cell.split()))
    return f"'{cell}" if cell.startswith(_FORMULA) else cell
