"""Times the reference GPT step three ways: on stock, through our API, and under `meshipu run`.

The third contestant is the first one's command line, with `meshipu run` in place of `python`.
"""

import argparse
import contextlib

from benchmarks.contest import Turns, on_devices, print_table, require_agreement
from benchmarks.entries import ENTRIES

STOCK, MESHIPU = ENTRIES["stock"], ENTRIES["meshipu"]
CONTESTANTS = {
    STOCK.title: (STOCK, []),
    MESHIPU.title: (MESHIPU, []),
    "stock program under meshipu run": (STOCK, ["meshipu", "run", "-m"]),
}


def time_steps(devices: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(entry.launch("gpt", runner, mesh_shape=f"all:{devices}"))
            for name, (entry, runner) in CONTESTANTS.items()
        }
        starts = {
            name: sum(
                x["seconds"] for x in (worker.built, worker.ask("start"), worker.ask("step", 1))
            )
            for name, worker in workers.items()
        }
        require_agreement({name: worker.ask("check") for name, worker in workers.items()})
        turns = Turns(workers, rounds)
    rows = [
        [
            name,
            f"{turns.seconds(name) * 1000:.1f}",
            f"{turns.speed_up(name, over=STOCK.title):.2f}",
            f"{starts[name]:.1f}",
            f"{turns.peak_mb[name]:.0f}",
        ]
        for name in workers
    ]
    title = f"gpt, {on_devices(devices)}"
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
