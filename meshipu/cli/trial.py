"""Times one layout for `meshipu sweep`, which starts this command, and writes JSON to RESULT."""

import contextlib
import json
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from absl import flags

import meshipu
from meshipu.cli import jobs, options
from meshipu.compat.process import load_tensorflow
from meshipu.report.sweep import OK, OUT_OF_MEMORY

OPERANDS = ("RESULT",)

# The first call compiles, and the second tells the pacer how long a step really takes.
_WARM_UP_CALLS = 2
_FEWEST_CALLS = 3
_ENDLESS = 2**31 - 1


class _Enough(Exception):
    """Ends training without the checkpoint that an orderly end would write."""


def define_flags(values: flags.FlagValues) -> None:
    options.define_job(values)
    flags.DEFINE_float("seconds", 0, "How long to time it for.", flag_values=values)


def run(values: flags.FlagValues, result: str) -> int:
    load_tensorflow()
    import tensorflow as tf

    job = jobs.create(options.job(values))
    job.check_training()
    try:
        found = _measure(job, Path(result).with_name("run"), values.seconds)
    except (MemoryError, tf.errors.ResourceExhaustedError) as error:
        from meshipu.checkpoint.errors import summarize

        found = {"status": OUT_OF_MEMORY, "message": summarize(error)}
    Path(result).write_text(json.dumps(found), encoding="utf-8")
    return 0


def _measure(job: jobs.Job, folder: Path, seconds: float) -> dict[str, Any]:
    """Trains as `meshipu train` does, input included, but without its logs and later saves."""
    calls: list[meshipu.Progress] = []
    found: dict[str, Any] = {"status": OK}
    started = time.perf_counter()

    def on_progress(progress: "meshipu.Progress") -> None:
        calls.append(progress)
        found.setdefault("start_seconds", time.perf_counter() - started)
        if len(calls) == _WARM_UP_CALLS:
            _take_peak()
        timed = calls[_WARM_UP_CALLS:]
        if len(timed) >= _FEWEST_CALLS and sum(call.seconds for call in timed) >= seconds:
            found["memory"] = _take_peak()
            raise _Enough

    quiet = dict.fromkeys(("save_checkpoints_secs", "save_summary_steps", "log_step_count_steps"))
    estimator = job.estimator(folder, strict=True, run_options=quiet)
    with contextlib.suppress(_Enough):
        estimator.train(job.training_input, max_steps=_ENDLESS, on_progress=on_progress)
    times = [call.seconds / call.steps for call in calls[_WARM_UP_CALLS:]]
    found |= {"step_seconds": statistics.median(times), "fastest": min(times)}
    return found | {"slowest": max(times), "resident_memory": _resident_peak()}


def _take_peak() -> int | None:
    """The most bytes of tensors since the last call. All CPU devices share one allocator."""
    import tensorflow as tf

    from meshipu.runtime import servers

    if servers.workers():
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
