"""How contestants are compared: a process each, a check that they agree, then turns.

A ratio is the median of each round's, so that a noisy clock affects all contestants alike.
"""

import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_TURN_SECONDS = 0.5


class Worker:
    """A process that runs `benchmarks.serving.serve`. `built` is its answer on being ready."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self._process = process
        self.built = self._receive()

    def ask(self, command: str, *arguments: Any) -> dict[str, Any]:
        print(json.dumps([command, *arguments]), file=self._process.stdin, flush=True)
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        assert self._process.stdout is not None
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"A contestant failed: {self._process.args!r}")
        answer: dict[str, Any] = json.loads(line)
        return answer


@contextlib.contextmanager
def launch(arguments: Sequence[str], **options: Any) -> Iterator[Worker]:
    """Starts `python -m` with these arguments. The options are those of `subprocess.Popen`."""
    command = [sys.executable, "-m", *arguments]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, **options) as process:
        yield Worker(process)


def launch_on_cores(
    module: str, cores: int, **options: Any
) -> contextlib.AbstractContextManager[Worker]:
    """Starts a contestant that takes its options as JSON, and may use only so many cores."""
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < cores:
        sys.exit(f"This benchmark needs {cores} cores.")
    return launch(
        [module, json.dumps(options)],
        env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "2"},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed[:cores]),
    )


def require_agreement(
    checks: Mapping[str, Mapping[str, Any]], tolerances: tuple[float, float] = (1e-5, 5e-3)
) -> None:
    """Exits unless all answers to `check` show the same work as the first.

    Args:
        tolerances: Relative ones, for the first loss and for how far the later ones are from it.
    """
    results = {name: np.array(x["results"]) for name, x in checks.items() if "results" in x}
    names = list(results)
    for name in names[1:]:
        if not _agree(results[name], results[names[0]], *tolerances):
            sys.exit(
                f"Two contestants disagree.\n{names[0]}: {results[names[0]]}\n"
                f"{name}: {results[name]}"
            )


def _agree(found: np.ndarray, expected: np.ndarray, first: float, moves: float) -> bool:
    if expected.dtype.kind == "i":
        return np.array_equal(found, expected)
    # A few updates move a loss so little that a wrong one shows only in the movement itself.
    return math.isclose(found[0], expected[0], rel_tol=first) and np.allclose(
        found[1:] - found[0], expected[1:] - expected[0], rtol=moves, atol=0
    )


class Turns:
    """Times the workers' steps in turn. A turn is as many steps as fill about half a second."""

    def __init__(self, workers: Mapping[str, Worker], rounds: int) -> None:
        counts = {
            name: math.ceil(_TURN_SECONDS / worker.ask("step", 1)["seconds"])
            for name, worker in workers.items()
        }
        self._seconds: dict[str, list[float]] = {name: [] for name in workers}
        self.peak_mb: dict[str, float] = {}
        self._workers = workers
        for _ in range(rounds):
            for name, worker in workers.items():
                answer = worker.ask("step", counts[name])
                self._seconds[name].append(answer["seconds"] / counts[name])
                self.peak_mb[name] = answer["peak_mb"]

    def seconds(self, name: str) -> float:
        """Of one step."""
        return statistics.median(self._seconds[name])

    def beyond_imports_mb(self, name: str) -> float:
        return self.peak_mb[name] - float(self._workers[name].built["before_mb"])

    def speed_up(self, name: str, over: str) -> float:
        return statistics.median(x / y for x, y in zip(self._seconds[over], self._seconds[name]))


def on_devices(count: int) -> str:
    return f"{count} device{'s' * (count > 1)}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)
