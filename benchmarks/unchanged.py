"""Times the reference GPT step three ways: on stock, through our API, and under `meshipu run`.

The third contestant is the first one's command line, with `meshipu run` in place of `python`.
"""

import argparse
import contextlib
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.run import MESHIPU, STEPS_PER_TURN, STOCK, Worker, launch, print_table

UNCHANGED = "stock program under meshipu run"


@contextlib.contextmanager
def launch_unchanged(workload: str, mesh_shape: str, layout: str) -> Iterator[Worker]:
    program = ["-m", "benchmarks.worker", STOCK.engine, workload, mesh_shape, layout, "auto"]
    with subprocess.Popen(
        [sys.executable, "-m", "meshipu", "run", *program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"},
        text=True,
    ) as process:
        yield Worker(process)


def time_steps(devices: int, rounds: int) -> None:
    job, count = ("gpt", f"replica:{devices}", "batch:replica"), STEPS_PER_TURN["gpt"]
    with contextlib.ExitStack() as stack:
        workers = {x.name: stack.enter_context(launch(x, *job)) for x in (STOCK, MESHIPU)}
        workers[UNCHANGED] = stack.enter_context(launch_unchanged(*job))
        starts = {name: worker.ask("start", True)["seconds"] for name, worker in workers.items()}
        losses = {name: worker.ask("step", 2)["loss"] for name, worker in workers.items()}
        if not all(math.isclose(x, losses[STOCK.name], rel_tol=1e-3) for x in losses.values()):
            sys.exit(f"The contestants disagree about the third step's loss: {losses}")
        turns = [
            {name: worker.ask("step", count) for name, worker in workers.items()}
            for _ in range(rounds)
        ]
    rows = []
    for name, worker in workers.items():
        step = statistics.median(turn[name]["seconds"] for turn in turns) / count
        ratio = statistics.median(x[STOCK.name]["seconds"] / x[name]["seconds"] for x in turns)
        start, peak = worker.built["seconds"] + starts[name], turns[-1][name]["peak_mb"]
        rows.append([name, f"{step * 1000:.1f}", f"{ratio:.2f}", f"{start:.1f}", f"{peak:.0f}"])
    title = f"gpt, {devices} device{'s' * (devices > 1)}"
    print_table([title, "Step, ms", "Speed-up", "Through the first step, s", "Peak MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for devices in options.devices:
        time_steps(devices, options.rounds)


if __name__ == "__main__":
    main()
