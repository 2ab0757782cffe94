"""Measures one layout for `meshipu sweep`, which starts this command, and writes JSON to RESULT."""

import contextlib
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from absl import flags

import meshipu
from meshipu.backends import choice
from meshipu.cli import options
from meshipu.cli.work import jobs
from meshipu.cli.work.job import Job
from meshipu.compat.process import load_tensorflow
from meshipu.cost.hardware import machine_memory
from meshipu.cost.room import TooLargeError
from meshipu.report.sweep import OK, OUT_OF_MEMORY

OPERANDS = ("RESULT",)

# The first call compiles, and the second tells the pacer how long a step really takes.
WARM_UP_CALLS = 2
_FEWEST_CALLS = 3
_ENDLESS = 2**31 - 1


class _Enough(Exception):
    """Ends training without the checkpoint that an orderly end would write."""


def define_flags(values: flags.FlagValues) -> None:
    options.define_job(values)
    flags.DEFINE_float("seconds", 0, "How long to time it for.", flag_values=values)
    flags.DEFINE_bool("count", False, "Count its memory instead.", flag_values=values)
    options.accept_training(values)


def run(values: flags.FlagValues, result: str) -> int:
    if values.count:
        count_every_tensor()
    load_tensorflow()
    import tensorflow as tf

    job, folder = jobs.new(options.job(values)), Path(result).with_name("run")
    found: dict[str, Any] = {"status": OK}
    try:
        job.check_training()
        if values.count:
            found["memory"] = peak_memory(job, folder)
        else:
            found |= _time(job, folder, values.seconds)
    except TooLargeError as error:
        found = {"status": OUT_OF_MEMORY, "message": str(error).splitlines()[0]}
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        from meshipu.checkpoint.errors import summarize

        found = {"status": OUT_OF_MEMORY, "message": summarize(error)}
    Path(result).write_text(json.dumps(found), encoding="utf-8")
    return 0


def train_until(
    job: Job, folder: Path, enough: "Callable[[list[meshipu.Progress]], bool]"
) -> list["meshipu.Progress"]:
    """Trains as `meshipu train` does, input included, but without its logs and later saves.

    After each host call, `enough` is shown all calls so far. They are returned too.
    """
    calls: list[meshipu.Progress] = []

    def on_progress(progress: "meshipu.Progress") -> None:
        calls.append(progress)
        if enough(calls):
            raise _Enough

    quiet = dict.fromkeys(("save_checkpoints_secs", "save_summary_steps", "log_step_count_steps"))
    estimator = job.estimator(folder, strict=True, run_options=quiet)
    with contextlib.suppress(_Enough):
        estimator.train(job.training_input, max_steps=_ENDLESS, on_progress=on_progress)
    return calls


def _time(job: Job, folder: Path, seconds: float) -> dict[str, Any]:
    found, started = dict[str, Any](), time.perf_counter()

    def enough(calls: list["meshipu.Progress"]) -> bool:
        found.setdefault("start_seconds", time.perf_counter() - started)
        timed = calls[WARM_UP_CALLS:]
        return len(timed) >= _FEWEST_CALLS and sum(call.seconds for call in timed) >= seconds

    times = [x.seconds / x.steps for x in train_until(job, folder, enough)[WARM_UP_CALLS:]]
    found |= {"step_seconds": statistics.median(times), "fastest": min(times)}
    return found | {"slowest": max(times), "resident_memory": _resident_peak()}


def count_every_tensor() -> None:
    """Chooses a CPU allocator for `peak_memory`, before TensorFlow loads.

    The usual one counts no tensor under 256 KiB, which flatters fine splits. This one has a lock
    that `train` does without, so its times would mislead.
    """
    os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "1"
    os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(machine_memory() // 2**20))


def peak_memory(job: Job, folder: Path) -> int | None:
    """The most bytes of tensors at once, in the steps after the first host call."""
    peaks = []

    def enough(calls: list["meshipu.Progress"]) -> bool:
        peaks.append(_take_peak())
        return len(calls) == _FEWEST_CALLS

    train_until(job, folder, enough)
    return max(filter(None, peaks[1:]), default=None)


def _take_peak() -> int | None:
    """The most bytes of tensors since the last call. All CPU devices share one allocator."""
    import tensorflow as tf

    from meshipu.runtime import servers

    if servers.workers() or choice.resolve(None).name == "xla":  # Others hold the tensors.
        return None
    total = 0
    for device in [gpu.name for gpu in tf.config.list_logical_devices("GPU")] or ["CPU:0"]:
        total += tf.config.experimental.get_memory_info(device)["peak"]
        tf.config.experimental.reset_memory_stats(device)
    return total


def _resident_peak() -> int:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's `ru_maxrss` starts at what the parent process held.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
