"""Prints the tables of docs/performance.md. Run it on an otherwise idle machine.

Each contestant lives in its own process. They take turns, a few steps at a time, and each ratio
is the median over the rounds, so that a noisy clock affects all of them alike.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

MODEL_PARALLEL = "batch:replica,heads:ipu,d_ff:ipu,vocab:ipu"
STEPS_PER_TURN = {"gpt": 3, "mnist": 20}


class Entry(NamedTuple):
    name: str
    engine: str
    onednn: bool
    transport: str = "auto"


STOCK = Entry("stock as shipped", "stock", False)
MESHIPU = Entry("meshipu", "meshipu", True)
ENTRIES = [
    STOCK,
    Entry("stock, oneDNN on", "stock", True),
    MESHIPU,
    Entry("meshipu, oneDNN as shipped", "meshipu", False),
]
RING = Entry("meshipu, ring transport", "meshipu", True, "ring")


class Worker:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.built = self._receive()

    def ask(self, command: str, argument: Any) -> dict[str, float]:
        print(json.dumps([command, argument]), file=self._process.stdin, flush=True)
        return self._receive()

    def _receive(self) -> dict[str, float]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"A contestant failed: {self._process.args!r}")
        answer: dict[str, float] = json.loads(line)
        return answer


@contextlib.contextmanager
def launch(entry: Entry, workload: str, mesh_shape: str, layout: str) -> Iterator[Worker]:
    environment = {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"}
    environment |= {"TF_CPP_MIN_LOG_LEVEL": "2"}
    environment |= {"TF_ENABLE_ONEDNN_OPTS": "1"} if entry.onednn else {}
    arguments = [entry.engine, workload, mesh_shape, layout, entry.transport]
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.worker", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        text=True,
    ) as process:
        yield Worker(process)


@contextlib.contextmanager
def launch_on_cores(module: str, cores: int, **options: Any) -> Iterator[Worker]:
    """Starts a contestant that takes its options as JSON, and may use only so many cores."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < cores:
        sys.exit(f"This benchmark needs {cores} cores.")
    with subprocess.Popen(
        [sys.executable, "-m", module, json.dumps(options)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"},
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed[:cores]),
    ) as process:
        yield Worker(process)


def time_steps(workload: str, devices: int, rounds: int) -> None:
    entries = ENTRIES if devices == 1 else [*ENTRIES, RING]
    count = STEPS_PER_TURN[workload]
    with contextlib.ExitStack() as stack:
        workers = {
            entry: stack.enter_context(
                launch(entry, workload, f"replica:{devices}", "batch:replica")
            )
            for entry in entries
        }
        for worker in workers.values():
            worker.ask("start", True)
        losses = {entry: worker.ask("step", 2)["loss"] for entry, worker in workers.items()}
        if not all(math.isclose(loss, losses[STOCK], rel_tol=1e-3) for loss in losses.values()):
            sys.exit(f"The contestants disagree about the third step's loss: {losses}")
        turns = [
            {e: worker.ask("step", count) for e, worker in workers.items()} for _ in range(rounds)
        ]
    rows = []
    for entry in entries:
        milliseconds = statistics.median(turn[entry]["seconds"] for turn in turns) / count * 1000
        ratios = [turn[STOCK]["seconds"] / turn[entry]["seconds"] for turn in turns]
        peak = turns[-1][entry]["peak_mb"]
        rows.append(
            [entry.name, f"{milliseconds:.1f}", f"{statistics.median(ratios):.2f}", f"{peak:.0f}"]
        )
    print_table(
        [f"{workload}, {devices} device{'s' * (devices > 1)}", "Step, ms", "Speed-up", "Peak MB"],
        rows,
    )


def time_start(side: int, through_first_step: bool) -> None:
    seconds, rows = {}, []
    for entry in (STOCK, MESHIPU):
        with launch(entry, "gpt", f"replica:{side},ipu:{side}", MODEL_PARALLEL) as worker:
            first_step = worker.ask("start", False)["seconds"] if through_first_step else 0
            seconds[entry] = worker.built["seconds"] + first_step
            share = seconds[entry] / seconds[STOCK]
            rows.append(
                [entry.name, f"{seconds[entry]:.1f}", f"{share:.3f}", f"{worker.built['nodes']:,}"]
            )
    what = "through the first step" if through_first_step else "building"
    print_table([f"gpt, {side}x{side}, {what}", "Seconds", "Share of stock's", "Nodes"], rows)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["gpt", "mnist", "start"], help="one part of the suite")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for workload in STEPS_PER_TURN:
        for devices in (1, 2) if options.only in (None, workload) else ():
            time_steps(workload, devices, options.rounds)
    if options.only in (None, "start"):
        time_start(8, through_first_step=False)
        time_start(4, through_first_step=True)


if __name__ == "__main__":
    main()
