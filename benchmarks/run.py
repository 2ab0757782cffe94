"""Prints the step times of docs/performance.md. Run it on an otherwise idle machine.

Each workload gets a table, and two last ones gather them. `benchmarks.workloads` gives the
sizes, and `benchmarks.contest` the method. PyTorch and JAX come with the `peers` extra.
"""

import argparse
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.contest import Turns, Worker, on_devices, print_table, require_agreement
from benchmarks.entries import ENTRIES
from benchmarks.workloads import REFERENCE, WORKLOADS

_COLUMNS = ["Speed-up", "Share of rate", "MB"]
_ABSENT = "not installed"


@contextlib.contextmanager
def line_up(
    names: Sequence[str], workload: str, devices: int, **options: Any
) -> Iterator[dict[str, Worker]]:
    """Starts these contestants side by side, and checks that they do the same work."""
    with contextlib.ExitStack() as stack:

        def start(name: str) -> tuple[Worker, dict[str, Any]]:
            process = ENTRIES[name].launch(workload, mesh_shape=f"all:{devices}", **options)
            worker = stack.enter_context(process)
            return worker, worker.ask("check")

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            started = dict(zip(names, pool.map(start, names)))
        require_agreement({name: check for name, (_, check) in started.items()})
        yield {name: worker for name, (worker, _) in started.items()}


def _cells(turns: Turns, name: str, present: Sequence[str]) -> list[str]:
    """The share is the floor's time over the contestant's: how much of NumPy's rate it reaches."""
    if name not in present:
        return [_ABSENT, "", "", ""]
    milliseconds = turns.seconds(name) * 1000
    return [
        f"{milliseconds:.{2 if milliseconds < 10 else 1}f}",
        f"{turns.speed_up(name, over=present[0]):.2f}",
        f"{turns.speed_up(name, over='floor'):.1%}" if "floor" in present else "",
        "" if name == "floor" else f"{turns.beyond_imports_mb(name):.0f}",
    ]


def time_workload(
    workload: str, names: Sequence[str], device_counts: Sequence[int], rounds: int
) -> dict[int, Turns]:
    present = [name for name in names if ENTRIES[name].installed]
    flops = WORKLOADS[workload].flops()
    header, timings = [f"{workload}, {flops / 1e9:.1f} GFLOP"], {}
    rows = {name: [ENTRIES[name].title] for name in names}
    for devices in device_counts:
        with line_up(present, workload, devices) as workers:
            timings[devices] = Turns(workers, rounds)
        header += [f"{on_devices(devices)}, ms", *_COLUMNS]
        for name, row in rows.items():
            row += _cells(timings[devices], name, present)
    if "floor" in rows:
        rates = (f"{flops / turns.seconds('floor') / 1e9:.0f}" for turns in timings.values())
        rows["floor"][0] += f", at {' and '.join(rates)} GFLOP/s"
    print_table(header, list(rows.values()))
    return timings


def print_summary(timings: Mapping[str, Mapping[int, Turns]], names: Sequence[str]) -> None:
    """meshipu's step time and its speed-ups over the others, and then everyone's memory."""
    names = [name for name in names if ENTRIES[name].installed and name != "floor"]
    ours = next((name for name in ("meshipu", "xla") if name in names), names[0])
    others = [name for name in names if name != ours]
    speeds, sizes = [], []
    for workload, own in timings.items():
        for devices, turns in own.items():
            title = f"{workload}, {on_devices(devices)}"
            ratios = (f"{turns.speed_up(ours, over=name):.2f}" for name in others)
            speeds.append([title, f"{turns.seconds(ours) * 1000:.1f}", *ratios])
            sizes.append([title, *(f"{turns.beyond_imports_mb(name):.0f}" for name in names)])
    titles = (ENTRIES[name].title for name in others)
    print_table(["Speed-up", f"{ENTRIES[ours].title}, ms", *titles], speeds)
    print_table(["MB", *(ENTRIES[name].title for name in names)], sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--contestants", nargs="+", choices=ENTRIES, help="speed-ups are over the first"
    )
    parser.add_argument("--devices", type=int, nargs="+", choices=[1, 2], default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    common = options.contestants or [k for k, x in ENTRIES.items() if not x.reference_only]
    if not ENTRIES[common[0]].installed:
        parser.error(f"{common[0]} is {_ABSENT}. Run `pip install '.[peers]'`.")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    timings = {}
    for workload in options.only:
        everyone = WORKLOADS[workload] is REFERENCE and not options.contestants
        names = list(ENTRIES) if everyone else common
        timings[workload] = time_workload(workload, names, options.devices, options.rounds)
    print_summary(timings, common)
    if "torch" in common and max(options.devices) > 1:
        print("PyTorch has no logical CPU devices. It always has all the cores, in one process.")


if __name__ == "__main__":
    main()
