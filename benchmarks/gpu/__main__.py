"""Checks the XLA back end against the interpreter, then times a GPT-2 step beside its peers."""

import argparse
import contextlib
import importlib.util
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import contest
from benchmarks.workloads import GPU_WORKLOADS

TITLES = {
    "torch": "torch.compile",
    "jax": "JAX by hand",
    "meshipu": "meshipu",
    "unordered": "meshipu, not deterministic",
}
# Two compile at a time. The two for which XLA chooses kernels by timing them never meet.
_QUEUES = ("meshipu", "torch"), ("jax", "unordered")
# The largest error of a check. TF32, which rounds at 5e-4, cannot pass for float32.
TOLERANCES = {"small-float32": 5e-5, "small": 0.1}
# For the first loss, and for what the updates do to it.
_AGREEMENT = 2e-3, 5e-2
# NVIDIA's figures for dense bfloat16, in TFLOP/s, by the name that the driver gives a card.
PEAKS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA B200": 2250,
    "NVIDIA L40S": 362,
}
_BEGAN = time.monotonic()


def _say(text: str) -> None:
    print(f"[{time.monotonic() - _BEGAN:3.0f} s] {text}\n", end="", flush=True)


def _launch(
    engine: str, name: str = "", platform: str = ""
) -> contextlib.AbstractContextManager[contest.Worker]:
    # By default JAX takes three quarters of a GPU's memory, and four processes share this one.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = ["benchmarks.gpu.worker", engine, name, platform]
    return contest.launch(command, env=environment, cwd=Path(__file__).parents[2])


def _layouts(count: int) -> Iterator[tuple[str, str, str, int, int]]:
    """A title, a mesh shape, rules, micro-batches and real devices. Every split is uneven."""
    split = "a:2,b:2", "batch:a,heads:b,d_ff:b,vocab:b"
    yield "1 device", "a:1", "", 1, 1
    yield "4 devices folded onto 1", *split, 1, 1
    if count > 1:
        real = 4 if count >= 4 else 2
        yield f"4 devices on {real}", *split, 1, real
        yield "2 stages on 2 devices", "stage:2", "", 2, 2


def check(worker: contest.Worker, count: int) -> None:
    """Runs every check, and exits if any has failed."""
    failures = 0
    for name, tolerance in TOLERANCES.items():
        for title, *layout in _layouts(count):
            found = worker.ask("compare", name, *layout)
            is_fused = found["attention"] != "not fused"
            holds = found["error"] <= tolerance and found["repeats"] and is_fused
            failures += not holds
            _say(
                f"{'ok' if holds else 'FAILED'}: {GPU_WORKLOADS[name].precision}, {title}. "
                f"Error {found['error']:.1e} (limit {tolerance:g}), two runs "
                f"{'are bit-identical' if found['repeats'] else 'differ'}, "
                f"attention: {found['attention']}."
            )
    if failures:
        sys.exit(f"{failures} of the checks failed, so nothing is timed.")


def race(engines: Sequence[str], name: str, rounds: int, platform: str, card: str) -> None:
    """A contestant that cannot start does not stop the others, but makes the run fail."""
    workers: dict[str, contest.Worker] = {}
    checks: dict[str, Mapping[str, Any]] = {}

    def start(queue: Sequence[str]) -> None:
        for engine in (x for x in queue if x in engines):
            try:
                worker = stack.enter_context(_launch(engine, name, platform))
                checks[engine], workers[engine] = worker.ask("check"), worker
            except SystemExit:
                _say(f"FAILED: {TITLES[engine]} did not start.")
                continue
            losses = ", ".join(f"{x:.4f}" for x in checks[engine]["results"])
            is_ours = engine in ("meshipu", "unordered")
            kernel = f", attention: {worker.ask('attention')['attention']}" if is_ours else ""
            _say(f"{TITLES[engine]} is compiled. Losses {losses}{kernel}.")

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(start, _QUEUES))
        if ready := {x: workers[x] for x in engines if x in workers}:
            contest.require_agreement({TITLES[x]: checks[x] for x in ready}, _AGREEMENT)
            _say("The losses agree. Now the contestants take turns.\n")
            report(contest.Turns(ready, rounds), list(ready), name, card)
    if missing := [TITLES[x] for x in engines if x not in workers]:
        sys.exit(f"These did not start: {'; '.join(missing)}.")


def report(turns: contest.Turns, engines: Sequence[str], name: str, card: str) -> None:
    workload, rows = GPU_WORKLOADS[name], []
    for engine in engines:
        seconds = turns.seconds(engine)
        rate = workload.flops() / seconds / 1e12
        rows.append(
            [
                TITLES[engine],
                f"{seconds * 1000:.1f}",
                f"{workload.batch * workload.length / seconds:,.0f}",
                f"{turns.speed_up(engine, over=engines[0]):.2f}",
                f"{rate / PEAKS[card]:.1%}" if card in PEAKS else "-",
                f"{turns.peak_mb[engine]:.0f}",
            ]
        )
    header = [f"{name} on {card}", "Step, ms", "Tokens a second", "Speed-up", "Share of peak"]
    contest.print_table([*header, "Peak MB"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python3 -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--size", choices=["gpt2", "small"], default="gpt2", help="what is timed")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1.")
    if not importlib.util.find_spec("jax"):
        sys.exit(f"{sys.executable} has no JAX. Name a Python that has, as in PYTHON=python3.12.")
    with _launch("checks") as worker:
        found = worker.ask("devices")
        _say(f"JAX {found['version']} has {contest.on_devices(found['count'])}: {found['kind']}.")
        if found["platform"] != "gpu" and options.size != "small":
            sys.exit("JAX finds no GPU. `python3 -m benchmarks.gpu --size=small` runs on a CPU.")
        check(worker, found["count"])
    # On a CPU there is no deterministic option.
    engines = [x for x in TITLES if x != "unordered" or found["platform"] == "gpu"]
    if not importlib.util.find_spec("torch"):
        _say("PyTorch is not installed, so it is left out.")
        engines.remove("torch")
    race(engines, options.size, options.rounds, found["platform"], found["kind"])


if __name__ == "__main__":
    main()
