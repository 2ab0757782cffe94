"""How good the planner's predictions are, and how long they take for a very large model.

    python -m benchmarks.planning [large] [gpt] [mnist]

`gpt` and `mnist` really run their layouts. Timing them needs an idle machine; counting their memory
does not. What was measured is kept in --record, so with `--measure` and nothing after it, new
predictions are compared with old runs in seconds.
"""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import gc
import itertools
import json
import multiprocessing
import os
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from meshipu.cli import options
from meshipu.cli.commands import explain, trial
from meshipu.cli.work import jobs
from meshipu.cli.work.job import Job
from meshipu.compat.process import load_tensorflow, prepare_process
from meshipu.cost.hardware import Hardware, Link
from meshipu.ir.layout import Layout
from meshipu.passes.options import GivenOptions
from meshipu.report import profiles, sweep_tables, text
from meshipu.report.explanation import Choice
from meshipu.report.sweep import OK, Sweep, Trial, describe, fields_of

LARGE = [
    "--model=gpt",
    "--params=layers=96,width=12288,heads=96,d_ff=49152,length=2048,vocab=50257",
    "--precision=bfloat16",
    "--batch_size=1536",
]
LARGE_LAYOUT = [
    "--mesh_shape=stage:16,replica:8,model:8",
    "--layout=batch:replica,heads:model,d_ff:model,vocab:model",
    "--micro_batches=192",
]
CLUSTER = Hardware(
    name="imagined accelerators, 8 on a host",
    memory=80e9,
    product_flops=2e14,
    convolution_flops=1.5e14,
    element_flops=2e13,
    memory_bandwidth=1.5e12,
    kernel_latency=5e-6,
    call_latency=2e-5,
    inside_host=Link(2e11, 1e-5),
    between_hosts=Link(2e10, 2e-5),
    devices_per_host=8,
)

_MEGATRON = "heads:m,d_ff:m,vocab:m"
LAYOUTS = {
    "gpt": [
        Choice(),
        Choice(micro_batches=8),
        Choice(recompute=True),
        Choice("r:2", "batch:r"),
        Choice("r:2", "batch:r", shard_state="weights"),
        Choice("m:2", _MEGATRON),
        Choice("m:2", "vocab:m"),
        Choice("m:2", "embed:m"),
        Choice("stage:2", micro_batches=4),
        Choice("r:4", "batch:r", shard_state="optimizer"),
        Choice("r:2,m:2", f"batch:r,{_MEGATRON}"),
        Choice("m:4", "d_ff:m"),
    ],
    "mnist": [
        Choice(),
        Choice(micro_batches=10),
        Choice("r:2", "batch:r"),
        Choice("r:2", "batch:r", shard_state="weights"),
        Choice("m:2", "hidden:m"),
        Choice("m:2", "filters_2:m"),
        Choice("m:2", "rows:m"),
        Choice("stage:2", micro_batches=4),
        Choice("r:4", "batch:r", shard_state="optimizer"),
        Choice("r:2,m:2", "batch:r,hidden:m"),
        Choice("m:4", "hidden:m"),
        Choice("r:8", "batch:r"),
    ],
}


def large(folder: Path) -> None:
    """Times whole commands, the import of TensorFlow included."""
    profile = folder / "cluster.toml"
    profile.write_text(profiles.to_text(CLUSTER))
    print("| 175 billion parameters, 1,024 devices | CPU seconds | Peak GB |\n| --- | --- | --- |")
    for command, own in (("explain", LARGE_LAYOUT), ("plan", ["--devices=1024", "--top=3"])):
        words = [sys.executable, "-m", "meshipu", command, *LARGE, *own, f"--hardware={profile}"]
        with (folder / command).open("w") as output:
            _, status, usage = os.wait4(subprocess.Popen(words, stdout=output).pid, 0)
        if status:
            sys.exit(f"meshipu {command} failed:\n{(folder / command).read_text()}")
        seconds, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
        print(f"| `meshipu {command}` | {seconds:.1f} | {gigabytes:.2f} |", flush=True)
    print(f"\n{(folder / 'plan').read_text()}")


def _job(model: str, choice: Choice) -> Job:
    fields = dataclasses.asdict(choice)
    layout = Layout.parse(fields.pop("mesh_shape"), fields.pop("layout"))
    return jobs.create(
        options.JobOptions(model, seed=0, layout=layout, options=GivenOptions(**fields))
    )


def count_memory(model: str, choices: Sequence[Choice], folder: Path) -> list[int]:
    """Each layout's peak, as a sweep counts it, less what those before it have left behind."""
    trial.count_every_tensor()
    load_tensorflow()
    import tensorflow as tf

    peaks = []
    for number, choice in enumerate(choices):
        gc.collect()
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        peak = trial.peak_memory(_job(model, choice), folder / str(number))
        peaks.append((peak or 0) - before)
    return peaks


class _PausedRun:
    """A training run that waits between its host calls, so that several can take turns."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = concurrent.futures.ThreadPoolExecutor(1)
        self._run = thread.submit(trial.train_until, job, folder, self._pause)
        self._run.add_done_callback(lambda _: self._reports.put(None))
        self._step_seconds()

    def _pause(self, calls: Sequence[Any]) -> bool:
        if len(calls) < trial.WARM_UP_CALLS:
            return False
        self._reports.put(calls[-1])
        return self._orders.get()

    def _step_seconds(self) -> float:
        if (call := self._reports.get()) is None:
            raise RuntimeError("A run has ended early.") from self._run.exception()
        return float(call.seconds / call.steps)

    def take_turn(self) -> float:
        self._orders.put(False)
        return self._step_seconds()

    def close(self) -> None:
        self._orders.put(True)
        self._run.result()


def time_steps(model: str, choices: Sequence[Choice], folder: Path, rounds: int) -> list[Any]:
    """Each layout's step time in each round. A slow spell of the machine thus hits all alike."""
    load_tensorflow()
    with contextlib.ExitStack() as stack:
        runs = [
            stack.enter_context(contextlib.closing(_PausedRun(_job(model, x), folder / str(i))))
            for i, x in enumerate(choices)
        ]
        return list(zip(*([run.take_turn() for run in runs] for _ in range(rounds))))


def profile_text() -> str:
    load_tensorflow()
    from meshipu.report.measuring import measure_hardware

    return profiles.to_text(measure_hardware())


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in a new process, since TensorFlow chooses its allocator once."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(model: str, measured: dict[str, Any], hardware: Hardware) -> None:
    """Prints predictions beside what there is of each layout's times and memory."""
    explainer, trials = explain.explainer(_job(model, Choice()), hardware), []
    for choice in LAYOUTS[model]:
        if found := measured.get(describe(fields_of(choice))):
            x, best = explainer.explain(choice), min(found.get("time", ()), default=None)
            figures = {"step_seconds": best, "memory": found.get("memory")}
            figures |= {"predicted_step_seconds": x.time.total, "predicted_memory": x.total_memory}
            trials.append(Trial(fields_of(choice), OK, **figures))
    sweep = Sweep((), tuple(trials))
    print(f"\n{sweep_tables.to_text(sweep)}")
    if times := [(x.predicted_step_seconds, x.step_seconds) for x in trials if x.step_seconds]:
        chosen, fastest = min(times)[1], min(seconds for _, seconds in times)
        print(
            f"Of {len(times)} layouts of {model}, the first choice takes {text.duration(chosen)}, "
            f"{chosen / fastest - 1:.0%} more than the best."
        )
    if errors := [(x.predicted_memory or 0) / x.memory - 1 for x in trials if x.memory]:
        print(
            f"Memory is within 25% for {sum(abs(x) <= 0.25 for x in errors)} of {len(errors)} "
            f"layouts of {model}. The errors run from {min(errors):+.0%} to {max(errors):+.0%}."
        )


def _arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parts, kinds = ["large", *LAYOUTS], ["time", "memory"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=parts)
    parser.add_argument("--measure", nargs="*", choices=kinds, default=kinds)
    parser.add_argument("--record", type=Path, default=Path("runs/planning.json"))
    parser.add_argument("--rounds", type=int, default=6, help="half a second for each layout")
    parser.add_argument("--layouts", type=int, help="run only the first so many")
    arguments = parser.parse_args(words)
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)!r}")
    if not (arguments.measure or arguments.record.exists()):
        parser.error(f"there is no {arguments.record} yet, so something must be measured")
    return arguments


def main(words: Sequence[str] | None = None) -> None:
    arguments = _arguments(words)
    path, models = arguments.record, [x for x in LAYOUTS if x in arguments.parts]
    record = json.loads(path.read_text()) if path.exists() else {}
    prepare_process()
    with tempfile.TemporaryDirectory() as scratch:
        # First, since a child's peak memory starts at what its parent holds.
        if "large" in arguments.parts:
            large(Path(scratch))
        if not models:
            return
        if "time" in arguments.measure or "hardware" not in record:
            record["hardware"] = _apart(profile_text)
        for model, kind in itertools.product(models, arguments.measure):
            choices, folder = LAYOUTS[model][: arguments.layouts], Path(scratch, model, kind)
            if kind == "time":
                results = _apart(time_steps, model, choices, folder, arguments.rounds)
            else:
                results = _apart(count_memory, model, choices, folder)
            for choice, result in zip(choices, results):
                own = record.setdefault(model, {})
                own.setdefault(describe(fields_of(choice)), {})[kind] = result
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(record, indent=1))
        print(record["hardware"], end="")
        Path(scratch, "here.toml").write_text(record["hardware"])
        load_tensorflow()
        for model in models:
            compare(model, record.get(model, {}), profiles.read(Path(scratch, "here.toml")))


if __name__ == "__main__":
    main()
