"""Runs each layout of a sweep in a process of its own, and keeps the results in a folder."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from meshipu import durable
from meshipu.cli.console import log
from meshipu.cluster import processes
from meshipu.compat.process import load_tensorflow
from meshipu.errors import UserError
from meshipu.report import sweep_plot, sweep_tables
from meshipu.report.explanation import Choice, Explanation
from meshipu.report.sweep import (
    FAILED,
    OK,
    OUT_OF_MEMORY,
    TIMED_OUT,
    Sweep,
    Trial,
    describe,
    fields_of,
)

STATE, TABLE, PLOT = "sweep.json", "sweep.csv", "sweep.svg"
SECONDS, TIMEOUT = 3.0, 600.0

_ERROR = "meshipu: error: "
_SCRATCH = "trial.tmp"


def run_sweep(
    job: Sequence[str],
    layouts: Sequence[Choice | Mapping[str, Any]],
    folder: str | os.PathLike[str],
    *,
    contents: str = "",
    predict: Callable[[Choice], Explanation] | None = None,
    seconds: float = SECONDS,
    timeout: float = TIMEOUT,
    retry: bool = False,
) -> Sweep:
    """Runs the layouts that `folder` has no result for, and returns all that it then holds.

    Args:
        job: The flags of `meshipu train` that say what to train, such as "--model=gpt".
        layouts: Each is a `Choice`, or some of its fields by name.
        folder: Gets the results after each trial, and each trial's log.
        contents: A digest of what those flags name. Results for other contents are refused.
        predict: Explains a layout. It raises UserError for one that cannot run.
        seconds: How long to time each layout for, after its warm-up.
        timeout: The seconds after which a trial is killed, its start included.
        retry: Whether to run again those of `layouts` that did not finish.
    """
    folder = Path(folder)
    with _locked(folder):
        sweep = _resumed(folder, tuple(job), contents)
        trials = {_key(trial.layout): trial for trial in sweep.trials}
        wanted = {_key(fields): fields for fields in map(fields_of, layouts)}
        due = [key for key in wanted if key not in trials or (retry and trials[key].status != OK)]
        if done := len(wanted) - len(due):
            log.info("%s already has %d of the %d layouts.", folder, done, len(wanted))
        # Predictions are made anew, since the hardware profile may have changed.
        trials = {key: _with_prediction(trial, predict) for key, trial in trials.items()}
        sweep = _save(folder, Sweep(sweep.job, tuple(trials.values()), contents))
        for count, key in enumerate(due, start=1):
            log.info("Running %d of %d: %s", count, len(due), describe(wanted[key]))
            log_file = folder / f"trial-{[*trials, key].index(key) + 1}.log"
            trial = _run(job, wanted[key], log_file, seconds, timeout)
            if trial.status != OK:
                log.info("  %s. See %s.", trial.status.capitalize(), log_file)
            trials[key] = _with_prediction(trial, predict)
            sweep = _save(folder, Sweep(sweep.job, tuple(trials.values()), contents))
    return sweep


def _key(layout: Mapping[str, Any]) -> str:
    return json.dumps(layout, sort_keys=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    load_tensorflow()
    from meshipu.checkpoint.lock import FolderLock

    with FolderLock(folder):
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Cannot write in {folder}: {error.strerror}. The results so far are kept."
            ) from error


def _resumed(folder: Path, job: tuple[str, ...], contents: str) -> Sweep:
    if not (folder / STATE).exists():
        for path in (folder / TABLE, folder / PLOT, folder / _SCRATCH, *folder.glob("trial-*.log")):
            if path.exists():
                raise UserError(
                    f"A sweep would replace {path}, and there is no {STATE} to show that one wrote "
                    "it. Move it away, or give another --sweep_dir."
                )
        return Sweep(job)
    stored = Sweep.read(folder / STATE)
    if stored.trials and set(stored.job) != set(job):
        old, new = (
            " ".join(flag for flag in one if flag not in other) or "nothing"
            for one, other in ((stored.job, job), (job, stored.job))
        )
        raise UserError(
            f"{folder} holds a sweep of another job, whose times would not compare: it had {old} "
            f"where this one has {new}. Give another --sweep_dir."
        )
    if stored.contents not in ("", contents) and any(x.status == OK for x in stored.trials):
        raise UserError(
            f"The model's file or its data has changed since the sweep in {folder}, whose times "
            "would not compare. Give another --sweep_dir."
        )
    return Sweep(job, stored.trials)


def _with_prediction(trial: Trial, predict: Callable[[Choice], Explanation] | None) -> Trial:
    if predict is None:
        return trial
    try:
        explanation = predict(trial.choice)
    except UserError as error:
        if trial.status == OK:  # Otherwise its own message says why.
            log.warning("There is no prediction for %s. %s", trial.label, error)
        return dataclasses.replace(trial, predicted_step_seconds=None, predicted_memory=None)
    return dataclasses.replace(
        trial,
        predicted_step_seconds=explanation.time.total,
        predicted_memory=explanation.total_memory,
    )


def _save(folder: Path, sweep: Sweep) -> Sweep:
    """Replaces each file whole, so that a kill leaves the old one or the new one."""
    for name, text in (
        (STATE, json.dumps(sweep.to_dict(), indent=1) + "\n"),
        (TABLE, sweep_tables.to_csv(sweep)),
        (PLOT, sweep_plot.render(sweep)),
    ):
        durable.replace(folder / name, text.encode(errors="backslashreplace"))
    return sweep


def _run(
    job: Sequence[str], layout: Mapping[str, Any], log_file: Path, seconds: float, timeout: float
) -> Trial:
    """Counts memory and times steps in a process each, since counting slows the steps."""
    words = [*job, *(f"--{name}={value}" for name, value in layout.items())]
    log_file.write_bytes(b"")
    counted = _attempt(["--count", *words], layout, log_file, timeout)
    if counted.status != OK:
        return counted
    timed = _attempt([f"--seconds={seconds}", *words], layout, log_file, timeout)
    return dataclasses.replace(timed, memory=counted.memory)


def _attempt(
    words: Sequence[str], layout: Mapping[str, Any], log_file: Path, timeout: float
) -> Trial:
    scratch = log_file.with_name(_SCRATCH)
    shutil.rmtree(scratch, ignore_errors=True)  # A killed sweep leaves it behind.
    scratch.mkdir()
    result = scratch / "result.json"
    try:
        status = _call(["trial", str(result.absolute()), *words], log_file, timeout)
        if status == 0 and result.exists():
            return Trial(layout, **json.loads(result.read_bytes()))
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if status is None:
        return Trial(layout, TIMED_OUT, f"It was still running after --timeout={timeout:g}.")
    if status == -signal.SIGKILL:
        message = "It was killed by SIGKILL, which is how a system frees memory."
        return Trial(layout, OUT_OF_MEMORY, message)
    return Trial(layout, FAILED, _reason(status, log_file.read_text("utf-8", "replace")))


def _call(words: Sequence[str], log_file: Path, timeout: float) -> int | None:
    """Runs `meshipu` and returns its status, or None if time ran out. It leaves no process."""
    with log_file.open("ab") as output:
        child = processes.start(
            [sys.executable, "-P", "-m", "meshipu", *words],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        with contextlib.suppress(OSError):  # If memory runs out, Linux is to kill this one.
            Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
        return child.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _reason(status: int, output: str) -> str:
    if _ERROR in output:
        return output.rpartition(_ERROR)[2].strip()
    last_line = "".join(output.strip().splitlines()[-1:])
    return last_line if status == 1 and last_line else f"It {processes.ending(status)}."
