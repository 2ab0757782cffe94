"""Prints the speed table of docs/sparse.md. Run it on an idle machine with two cores.

Each sparse layer takes turns with a dense one, a few steps at a time, and each ratio is the median
over the rounds, so that a noisy clock affects both alike.
"""

import argparse
import itertools
import statistics
from collections.abc import Mapping
from typing import Any

from benchmarks.contest import Worker, launch_on_cores, print_table

STEPS_PER_TURN = 3
DENSITIES = {16: (0.01, 0.05, 0.2, 0.4), 1: (0.01, 0.05, 0.1)}


def launch(block: int, density: float) -> Any:
    return launch_on_cores("benchmarks.sparse_worker", 2, block=block, density=density)


def compare(dense: Worker, sparse: Worker, rounds: int) -> tuple[float, float, float]:
    """The dense and the sparse step in milliseconds, and the speed-up."""
    turns = [
        [worker.ask("step", STEPS_PER_TURN)["seconds"] for worker in (dense, sparse)]
        for _ in range(rounds)
    ]
    dense_step, sparse_step = (statistics.median(x) / STEPS_PER_TURN * 1000 for x in zip(*turns))
    return dense_step, sparse_step, statistics.median(a / b for a, b in turns)


def break_even(speed_ups: Mapping[float, float]) -> str:
    """Interpolates the sparse step's time between the densities on either side."""
    for (low, faster), (high, slower) in itertools.pairwise(speed_ups.items()):
        if faster > 1 >= slower:
            return f"about {low + (high - low) * (1 - 1 / faster) / (1 / slower - 1 / faster):.0%}"
    return "a density that was not measured"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", type=int, choices=DENSITIES, help="only this block size")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    rows = []
    with launch(1, 1) as dense:
        for block in [options.block] if options.block else DENSITIES:
            name, speed_ups = f"{block}x{block}", {}
            for density in DENSITIES[block]:
                with launch(block, density) as sparse:
                    *times, speed_ups[density] = compare(dense, sparse, options.rounds)
                figures = [f"{step:.1f}" for step in times] + [f"{speed_ups[density]:.2f}"]
                rows.append([name, f"{density:.0%}", *figures])
            rows.append([name, f"dense wins from {break_even(speed_ups)}", "", "", ""])
    print_table(["Block", "Density", "Dense step, ms", "Sparse step, ms", "Speed-up"], rows)


if __name__ == "__main__":
    main()
