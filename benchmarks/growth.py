"""Shows how costs grow: start-up and memory at ten times the layers, and at ten times the steps."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.contest import on_devices, print_table
from benchmarks.entries import ENTRIES
from benchmarks.serving import memory_mb
from benchmarks.workloads import REFERENCE

FACTOR = 10
# Freed blocks come and go between steps, so each figure is the median of several readings.
_READINGS = 5


def costs_of_depth(layers: int, devices: int) -> dict[str, float]:
    """Of the reference GPT with this many layers. Memory counts from after the imports."""
    mesh_shape, sizes = f"all:{devices}", {"layers": layers}
    with ENTRIES["meshipu"].launch("gpt", mesh_shape=mesh_shape, sizes=sizes) as worker:
        built, nodes = worker.built, worker.ask("nodes")["nodes"]
        answers = [built, worker.ask("start", False), worker.ask("step", 1)]
        later = worker.ask("step", 2)
    return {
        "Model and lowering, s": built["seconds"],
        "Through the first step, s": sum(x["seconds"] for x in answers),
        "Through the first step, s of CPU time": sum(x["cpu_seconds"] for x in answers),
        "Nodes": nodes,
        "Memory to build, MB": built["peak_mb"] - built["before_mb"],
        "Memory to train, MB": later["peak_mb"] - built["before_mb"],
    }


def costs_of_command(layers: int, devices: int) -> dict[str, float]:
    """Of two steps of a narrow GPT and its evaluation, from the start of the process to its end."""

    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    with tempfile.TemporaryDirectory() as folder:
        params = f"layers={layers},width=32,d_ff=64"
        command = _training(folder, devices, params=params, train_steps=2)
        started, used = time.perf_counter(), cpu_seconds()
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        costs = {"Seconds": time.perf_counter() - started, "CPU seconds": cpu_seconds() - used}
    if done.returncode:
        sys.exit(f"Training failed:\n{done.stderr}")
    return costs


def _training(folder: str, devices: int, **flags: object) -> list[str]:
    flags |= {"model_dir": folder, "mesh_shape": f"all:{devices}", "layout": "batch:all"}
    words = [f"--{name}={value}" for name, value in flags.items()]
    return [sys.executable, "-m", "meshipu", "train", "--model=gpt", *words]


def session_memory(marks: Sequence[int], devices: int) -> list[float]:
    """What a session that trains the reference GPT holds as it nears each of these steps."""
    held, taken = [], 0
    with ENTRIES["meshipu"].launch("gpt", mesh_shape=f"all:{devices}") as worker:
        worker.ask("start")
        for mark in marks:
            readings = [worker.ask("step", 1)["resident_mb"] for _ in range(mark - taken)]
            held.append(statistics.median(readings[-_READINGS:]))
            taken = mark
    return held


def command_memory(marks: Sequence[int], devices: int) -> list[float]:
    """What `meshipu train` holds just after each of these steps, while it logs and saves."""
    with tempfile.TemporaryDirectory() as folder:
        steps = {"train_steps": 2 * marks[-1], "log_every": 10, "save_every": marks[0]}
        command = _training(folder, devices, batch_size=8, **steps)
        with (
            tempfile.TemporaryFile("w+") as log,
            subprocess.Popen(command, stdout=log, stderr=log) as process,
        ):
            readings: dict[int, list[float]] = {mark: [] for mark in marks}
            try:
                while len(readings[marks[-1]]) < _READINGS:
                    time.sleep(0.1)
                    if process.poll() is not None:
                        log.seek(0)
                        sys.exit(f"Training ended early:\n{log.read()}")
                    step = _last_step(Path(folder, "metrics.jsonl"))
                    for mark in marks:
                        if step > mark and len(readings[mark]) < _READINGS:
                            readings[mark].append(memory_mb("VmRSS", process.pid))
            finally:
                process.kill()
    return [statistics.median(own) for own in readings.values()]


def _last_step(metrics: Path) -> int:
    finished_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return json.loads(finished_lines[-1])["step"] if finished_lines else 0


def _print_growth(header: Sequence[str], pairs: Mapping[str, Sequence[float]]) -> None:
    rows = [
        [name, *(f"{x:,.{1 if x < 100 else 0}f}" for x in (low, high)), f"{high / low:.2f}"]
        for name, (low, high) in pairs.items()
    ]
    print_table([*header, "Ratio"], rows)


def print_layers(devices: int) -> None:
    depths = REFERENCE.layers, FACTOR * REFERENCE.layers
    shallow, deep = (costs_of_depth(layers, devices) for layers in depths)
    _print_growth(
        [f"gpt, {on_devices(devices)}", *(f"{layers} layers" for layers in depths)],
        {name: (shallow[name], deep[name]) for name in shallow},
    )


def print_command(devices: int) -> None:
    depths = 4, FACTOR * 4
    shallow, deep = (costs_of_command(layers, devices) for layers in depths)
    _print_growth(
        [f"`meshipu train`, {on_devices(devices)}", *(f"{layers} layers" for layers in depths)],
        {name: (shallow[name], deep[name]) for name in shallow},
    )


def print_steps(devices: int) -> None:
    runs = {
        "The reference GPT in a session": (session_memory, 20),
        "`meshipu train --model=gpt --batch_size=8`": (command_memory, 200),
    }
    _print_growth(
        [f"Resident MB, {on_devices(devices)}", "After N steps", f"After {FACTOR} N"],
        {f"{k}, N = {n}": measure([n, FACTOR * n], devices) for k, (measure, n) in runs.items()},
    )


def main() -> None:
    parts = {"layers": print_layers, "command": print_command, "steps": print_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--devices", type=int, nargs="+", choices=[1, 2], default=[1])
    options = parser.parse_args()
    for part in options.only:
        for devices in options.devices:
            parts[part](devices)


if __name__ == "__main__":
    main()
