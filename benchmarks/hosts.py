"""Prints the weak-scaling table of docs/hosts.md. Run it on an otherwise idle machine.

Each process has one core and a batch of 8. The contestants take turns, and each efficiency is the
median over the rounds of one process's time divided by the contestant's. Processes that never
communicate show how much is lost to the caches and memory that cores share.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks import contest
from benchmarks.contest import Worker, print_table
from meshipu.cluster.processes import own_cores

STEPS_PER_TURN = 3
ALONE = "1 process"


def launch(cores: Sequence[int]) -> contextlib.AbstractContextManager[Worker]:
    """A replica on each core. With several, the controller has no core to itself."""
    count = len(cores)
    launcher = ["launch", f"--processes={count}", "--"] if count > 1 else []
    program = ["run", "-m", "benchmarks.hosts_worker", json.dumps({"replicas": count})]
    return contest.launch(
        ["meshipu", *launcher, *program], preexec_fn=lambda: os.sched_setaffinity(0, cores)
    )


def take_steps(workers: Sequence[Worker], count: int) -> dict[str, float]:
    """The answer of the slowest."""
    with ThreadPoolExecutor(len(workers)) as pool:
        answers = pool.map(lambda worker: worker.ask("step", count), workers)
        return max(answers, key=lambda answer: answer["seconds"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    processes, count = options.processes, STEPS_PER_TURN
    cores = own_cores()[:processes]
    if not 2 <= processes == len(cores):
        sys.exit("This benchmark needs at least 2 processes, and a core for each.")
    with contextlib.ExitStack() as stack:
        singles = [stack.enter_context(launch([core])) for core in cores]
        launched = [stack.enter_context(launch(cores))]
        losses = [take_steps(workers, 3)["loss"] for workers in (singles, launched)]
        if not math.isclose(*losses, rel_tol=1e-4):
            sys.exit(f"The contestants disagree about the third step's loss: {losses}")
        entries = {
            ALONE: singles[:1],
            f"{processes} processes that never communicate": singles,
            f"`launch --processes={processes}`": launched,
        }
        turns = [
            {name: take_steps(workers, count)["seconds"] for name, workers in entries.items()}
            for _ in range(options.rounds)
        ]
    rows = []
    for name in entries:
        milliseconds = statistics.median(turn[name] for turn in turns) / count * 1000
        efficiency = statistics.median(turn[ALONE] / turn[name] for turn in turns)
        rows.append([name, f"{milliseconds:.0f}", f"{efficiency:.0%}"])
    print_table(["gpt, a core and a batch of 8 each", "Step, ms", "Efficiency"], rows)


if __name__ == "__main__":
    main()
