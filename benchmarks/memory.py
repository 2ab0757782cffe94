"""Prints the tables of docs/memory.md. It needs Linux, and 12 GB of free memory.

Each row is measured in new processes, since a peak is never lowered.
"""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path

from benchmarks.contest import print_table

PROCESSES = 4
# 101 million parameters, and so few tokens that activations do not count.
LARGE = {"layers": 8, "width": 1024, "heads": 16, "d_ff": 4096, "length": 16}
# Few parameters, and so many tokens that little else counts.
LONG = {"layers": 12, "width": 128, "heads": 4, "d_ff": 512, "length": 256}

_WORKER = str(Path(__file__).with_name("memory_worker.py"))


def sharded(level: str | None) -> dict:
    """Starts, saves, resumes and saves again on workers. The controller's figures come last.

    Without sharding every worker holds everything, so one stands for them all.
    """
    launch = ["launch", f"--processes={PROCESSES if level else 1}", "--", "run", _WORKER]
    return _run(launch, params=LARGE, batch_size=4, steps=[2, 1], options={"shard_state": level})


def recomputed(on: bool) -> dict:
    return _run(["run", _WORKER], params=LONG, batch_size=32, steps=[4], options={"recompute": on})


def growth(result: dict) -> list[int]:
    """How far each process's peak lies above its size before there was a model."""
    return [peak - idle for peak, idle in zip(result["peak"], result["idle"])]


def _run(command: list[str], **arguments: object) -> dict:
    words = [sys.executable, "-m", "meshipu", *command, json.dumps(arguments)]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def _require_same_losses(results: dict) -> None:
    first, *others = (result["losses"] for result in results.values())
    if not all(math.isclose(*pair, abs_tol=1e-4) for own in others for pair in zip(own, first)):
        sys.exit(f"The rows disagree about the losses: {[first, *others]}")


def _mb(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def compare_sharding() -> None:
    results = {level: sharded(level) for level in (None, "optimizer", "weights")}
    _require_same_losses(results)
    rows = [
        [
            level or "none",
            f"{_mb(max(x['held']))} ({max(x['held']) / x['state']:.0%})",
            _mb(max(x["peak"][:-1])),
            _mb(max(growth(x)[:-1])),
            _mb(growth(x)[-1]),
            f"{x['seconds']:.1f}",
        ]
        for level, x in results.items()
    ]
    header = ["shard_state", "State, MB", "Peak, MB", "Growth, MB", "Controller's growth, MB"]
    print_table([*header, "Step, s"], rows)


def compare_recomputing() -> None:
    results = {on: recomputed(on) for on in (False, True)}
    _require_same_losses(results)
    rows = [
        ["on" if on else "off", _mb(x["peak"][0]), _mb(growth(x)[0]), f"{x['seconds']:.1f}"]
        for on, x in results.items()
    ]
    print_table(["recompute", "Peak, MB", "Growth, MB", "Step, s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sharding", "recompute"], help="one part of the suite")
    only = parser.parse_args().only
    if only != "recompute":
        compare_sharding()
    if only != "sharding":
        compare_recomputing()


if __name__ == "__main__":
    main()
