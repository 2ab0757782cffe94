"""Prints how `fit` on IPUs compares with plain Keras. Run it on an idle machine with two cores."""

import argparse

from benchmarks.ipu import LARGE, REPLICAS, SMALL, compare

_WORKER = "benchmarks.keras_worker"

SMALL_FITS = {
    "plain Keras, `steps_per_execution=2000`": SMALL | {"steps_per_run": 2000, "plain": True},
    "plain Keras, 100": SMALL | {"steps_per_run": 100, "plain": True},
    "plain Keras, 1": SMALL | {"steps_per_run": 1, "plain": True},
    "one IPU, 2000": SMALL | {"steps_per_run": 2000},
    "one IPU, 1": SMALL | {"steps_per_run": 1},
}
_WHOLE_MACHINE = LARGE | {"replicas": 1, "cores": 2, "threads": 0}
LARGE_FITS = {
    "plain Keras, `steps_per_execution=4`": _WHOLE_MACHINE | {"plain": True},
    "one IPU, 4": _WHOLE_MACHINE,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["plain", "replicas"], help="one part of the suite")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.only != "replicas":
        compare("Small MLP", SMALL_FITS, 2000, options.rounds, _WORKER)
        compare("Large MLP", LARGE_FITS, 12, options.rounds, _WORKER)
    if options.only != "plain":
        compare("Large MLP", REPLICAS, 12, options.rounds, _WORKER)


if __name__ == "__main__":
    main()
