"""Prints the tables of docs/pipelines.md. Run it on an otherwise idle machine with two cores.

As in `benchmarks.run`, each contestant lives in its own process, they take turns, and each ratio
is the median over the rounds. Sequential also runs on two cores, to show how much of the gain a
stage's own ops could have had from the second.
"""

import argparse
import contextlib
import functools
import math
import statistics
import sys
from typing import NamedTuple

from benchmarks.contest import launch_on_cores, print_table

MICRO_BATCHES = 8
launch = functools.partial(launch_on_cores, "benchmarks.pipeline_worker")


class Entry(NamedTuple):
    schedule: str
    cores: int
    threads: int


BASE, SEQUENTIAL = Entry("sequential", 1, 1), Entry("sequential", 2, 1)
INTERLEAVED = Entry("interleaved", 2, 1)
ENTRIES = [BASE, SEQUENTIAL, Entry("grouped", 2, 1), INTERLEAVED, Entry("interleaved", 2, 2)]


def time_schedules(rounds: int, trace: str | None) -> None:
    with contextlib.ExitStack() as stack:
        workers = {
            entry: stack.enter_context(launch(**entry._asdict(), micro_batches=MICRO_BATCHES))
            for entry in ENTRIES
        }
        losses = {entry: worker.ask("step", 2)["loss"] for entry, worker in workers.items()}
        if not all(math.isclose(loss, losses[BASE], rel_tol=1e-4) for loss in losses.values()):
            sys.exit(f"The contestants disagree about the second step's loss: {losses}")
        turns = [
            {entry: worker.ask("step", 1)["seconds"] for entry, worker in workers.items()}
            for _ in range(rounds)
        ]
        traces = {
            entry: worker.ask("trace", trace if entry == INTERLEAVED else None)
            for entry, worker in workers.items()
        }
    rows = [
        [
            *map(str, entry),
            f"{statistics.median(turn[entry] for turn in turns) * 1000:.0f}",
            f"{statistics.median(turn[BASE] / turn[entry] for turn in turns):.2f}",
            f"{traces[entry]['overlap']:.0%}",
        ]
        for entry in ENTRIES
    ]
    header = ["Schedule", "Cores", "Threads a kernel", "Step, ms", "Speed-up", "Both stages busy"]
    print_table(header, rows)
    for entry in (SEQUENTIAL, INTERLEAVED):
        print(f"{entry.schedule}\n{traces[entry]['picture']}\n", flush=True)


def measure_memory() -> None:
    counts, rows = (4, 32), []
    for schedule, recompute in (("interleaved", False), ("interleaved", True)):
        rows.append([f"{schedule}{', recomputing' * recompute}"])
        for count in counts:
            with launch(2, schedule=schedule, micro_batches=count, recompute=recompute) as worker:
                rows[-1].append(f"{worker.ask('memory', 2)['mb']:.0f}")
    print_table(["Peak MB, by micro-batches", *map(str, counts)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["speed", "memory"], help="one part of the suite")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--trace", help="a file for Interleaved's trace, in Chrome's format")
    options = parser.parse_args()
    if options.only != "memory":
        time_schedules(options.rounds, options.trace)
    if options.only != "speed":
        measure_memory()


if __name__ == "__main__":
    main()
