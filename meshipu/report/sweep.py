"""What a sweep has found, as plain data, and the file that keeps it between runs.

Sizes are in bytes and times in seconds.
"""

import dataclasses
import json
import math
import operator
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints

from meshipu.errors import UserError
from meshipu.report.explanation import Choice

FORMAT = "meshipu-sweep"
VERSION = 1

OK, FAILED, TIMED_OUT, OUT_OF_MEMORY = "ok", "failed", "timed out", "out of memory"

_CHOICE_TYPES = get_type_hints(Choice)


@dataclass(frozen=True)
class Trial:
    """One layout's run. A figure is None if it could not be measured or predicted.

    Attributes:
        layout: The fields of `Choice` that were set.
        status: "ok", "failed", "timed out" or "out of memory".
        message: Why it did not finish.
        step_seconds: The median over the timed host calls. `fastest` and `slowest` bound it.
        memory: The peak of all devices' tensors together while steps run.
        resident_memory: The peak of the whole process, with TensorFlow itself and the graph.
        start_seconds: From the loaded model to the end of the first step.
    """

    layout: Mapping[str, Any]
    status: str
    message: str = ""
    step_seconds: float | None = None
    fastest: float | None = None
    slowest: float | None = None
    memory: int | None = None
    resident_memory: int | None = None
    start_seconds: float | None = None
    predicted_step_seconds: float | None = None
    predicted_memory: int | None = None

    @property
    def choice(self) -> Choice:
        return Choice(**self.layout)

    @property
    def label(self) -> str:
        return describe(self.layout)


def fields_of(layout: Choice | Mapping[str, Any]) -> dict[str, Any]:
    """What a trial records of a layout. Of a `Choice`, that is what differs from the default."""
    if isinstance(layout, Choice):
        return {k: v for k, v in vars(layout).items() if v != getattr(Choice, k)}
    return dict(layout)


def describe(layout: Mapping[str, Any]) -> str:
    """A layout in few words, such as "a:2,stage:2 batch:a micro_batches=4"."""
    words = [layout.get("mesh_shape") or "one device", layout.get("layout")]
    for name, value in layout.items():
        if name not in ("mesh_shape", "layout"):
            words.append(name if value is True else f"{name}={value}")
    return " ".join(filter(None, words))


@dataclass(frozen=True)
class Sweep:
    """The trials of one job, in the order in which they were asked for.

    Attributes:
        job: The flags that all trials share.
        contents: A digest of the data and of the model's file, or "" if that is not known.
    """

    job: tuple[str, ...]
    trials: tuple[Trial, ...] = ()
    contents: str = ""

    @property
    def ranked(self) -> list[Trial]:
        """Fastest first; then those that did not finish."""
        return sorted(self.trials, key=lambda trial: trial.step_seconds or math.inf)

    @property
    def rank_correlation(self) -> float | None:
        """Spearman's, of predicted and measured step times. It takes three trials that differ."""
        both = [x for x in self.trials if x.step_seconds and x.predicted_step_seconds]
        measured = _ranks([x.step_seconds for x in both])
        predicted = _ranks([x.predicted_step_seconds for x in both])
        if len(both) < 3 or len(set(measured)) == 1 or len(set(predicted)) == 1:
            return None
        return statistics.correlation(measured, predicted)

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "job": list(self.job),
            "contents": self.contents,
            "rank_correlation": self.rank_correlation,
            "trials": [dataclasses.asdict(trial) for trial in self.trials],
        }

    @classmethod
    def read(cls, path: Path) -> "Sweep":
        """Reads what `to_dict` returned, from a JSON file. Raises UserError for anything else."""
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] != FORMAT:
                raise ValueError(f"its format is {stored['format']!r}")
            version = operator.index(stored["version"])
            if version == VERSION:
                job, trials = tuple(map(str, stored["job"])), tuple(map(_trial, stored["trials"]))
                return cls(job, trials, str(stored.get("contents", "")))
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise UserError(
                f"{path} is damaged, or is no sweep's record: {cause}. Move it away, or give "
                "another --sweep_dir."
            ) from None
        raise UserError(
            f"{path} has version {version}, and this meshipu reads version {VERSION}. Upgrade "
            "meshipu, or give another --sweep_dir."
        )


def _trial(stored: Mapping[str, Any]) -> Trial:
    names = [field.name for field in dataclasses.fields(Trial)]
    trial = Trial(**{name: stored[name] for name in names if name in stored})
    figures = [getattr(trial, name) for name in names[3:]]
    is_sound = (
        trial.status in (OK, FAILED, TIMED_OUT, OUT_OF_MEMORY)
        and isinstance(trial.message, str)
        and all(isinstance(x, _CHOICE_TYPES[name]) for name, x in vars(trial.choice).items())
        and all(x is None or (type(x) in (int, float) and 0 <= x < math.inf) for x in figures)
    )
    if not is_sound:
        raise ValueError(f"the trial of {trial.layout} has an impossible value")
    return trial


def _ranks(values: Sequence[Any]) -> list[float]:
    """Equal values share the mean of their ranks."""
    return [sum(other < x for other in values) + values.count(x) / 2 for x in values]
