"""Prints what device loops and replicas gain. Run it on an idle machine with two cores."""

import argparse
import contextlib
import math
import statistics
import sys
from collections.abc import Mapping
from typing import Any

from benchmarks.contest import launch_on_cores, print_table

SMALL = {"widths": [32, 64, 10], "batch": 32, "replicas": 1, "threads": 0, "cores": 2}
LARGE = {"widths": [1024] * 4, "batch": 1024, "steps_per_run": 4, "threads": 1}

LOOPS = {
    "plain TensorFlow, a run for each step": SMALL | {"steps_per_run": 0},
    "`loops.repeat(1)`, a run for each step": SMALL | {"steps_per_run": 1},
    "`loops.repeat(1000)`": SMALL | {"steps_per_run": 1000},
}
REPLICAS = {
    "1 replica, 1 core": LARGE | {"replicas": 1, "cores": 1},
    "1 replica, 2 cores": LARGE | {"replicas": 1, "cores": 2},
    "2 replicas, 2 cores": LARGE | {"replicas": 2, "cores": 2},
}


def compare(
    title: str,
    entries: Mapping[str, dict[str, Any]],
    steps: int,
    rounds: int,
    module: str = "benchmarks.ipu_worker",
) -> None:
    """Times `steps` steps of each entry in each round. The first entry is the baseline."""
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(launch_on_cores(module, **options))
            for name, options in entries.items()
        }
        losses = {name: worker.ask("step", steps)["loss"] for name, worker in workers.items()}
        base, *_ = entries
        alike = [name for name in entries if entries[name]["replicas"] == 1]
        if not all(math.isclose(losses[name], losses[base], rel_tol=1e-3) for name in alike):
            sys.exit(f"The contestants disagree about the loss: {losses}")
        turns = [
            {name: worker.ask("step", steps)["seconds"] for name, worker in workers.items()}
            for _ in range(rounds)
        ]
    rows = []
    for name, options in entries.items():
        milliseconds = statistics.median(turn[name] for turn in turns) / steps * 1000
        gain = statistics.median(turn[base] / turn[name] for turn in turns) * options["replicas"]
        rows.append([name, f"{milliseconds:.3g}", f"{gain:.2f}"])
    print_table([title, "Step, ms", "Examples a second, relative"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["loops", "replicas"], help="one part of the suite")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.only != "replicas":
        compare("Small MLP", LOOPS, 1000, options.rounds)
    if options.only != "loops":
        compare("Large MLP", REPLICAS, 4, options.rounds)


if __name__ == "__main__":
    main()
