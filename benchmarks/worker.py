"""One contestant in a process of its own. With --steps it runs alone, as for a profile."""

import argparse
import dataclasses
import functools
import importlib
import json
import sys
import time
from collections.abc import Callable, Mapping
from importlib.machinery import PathFinder
from typing import Any

from benchmarks.entries import PEERS
from benchmarks.serving import memory_mb, serve
from benchmarks.workloads import WORKLOADS

ENGINES = ("stock", "meshipu", "xla", *PEERS, "torch.compile", "floor")


def load(
    engine: str,
    workload: str,
    mesh_shape: str = "all:1",
    layout: str = "",
    sizes: Mapping[str, Any] | None = None,
) -> Callable[[], Any]:
    """Sets this process up for one engine, imports it, and returns what builds the contestant."""
    job = dataclasses.replace(WORKLOADS[workload], **(sizes or {}))
    layout = layout or f"{job.SPLIT}:all"
    if engine in ("stock", "meshipu", "xla"):
        _load_mesh_tensorflow(engine)
        from benchmarks.contestants.mesh import Mesh

        return functools.partial(Mesh, job, mesh_shape, layout, stock=engine == "stock")
    package, _, mode = engine.partition(".")
    module = {"torch": "pytorch", "jax": "jax_jit", "floor": "floor"}[package]
    devices = int(mesh_shape.removeprefix("all:"))
    build = importlib.import_module(f"benchmarks.contestants.{module}").build
    return functools.partial(build, job, devices, **({"compiled": True} if mode else {}))


class _WithoutPeers(PathFinder):
    """TensorFlow imports the peers that it finds, which would count as its own memory."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> Any:
        return None if fullname in PEERS else super().find_spec(fullname, path, target)


def _load_mesh_tensorflow(engine: str) -> None:
    """Stock has its imports mended and nothing else. meshipu is set up as by its command."""
    if engine != "xla":
        sys.meta_path[sys.meta_path.index(PathFinder)] = _WithoutPeers
    import meshipu

    if engine == "stock":
        from meshipu.compat.mesh_tensorflow import mtf

        # The models import `mtf` from meshipu, which would otherwise correct it.
        vars(meshipu)["mtf"] = mtf
    else:
        from meshipu.backends.choice import choose
        from meshipu.compat.process import load_tensorflow, prepare_process

        prepare_process()
        load_tensorflow()
        _ = meshipu.Lowering
        choose("xla" if engine == "xla" else "tensorflow")


def _run_alone(make: Callable[[], Any], steps: int) -> None:
    imports, contestant = memory_mb("VmRSS"), make()
    contestant.check()
    began, used = time.perf_counter(), time.process_time()
    contestant.step(steps)
    wall, cpu = time.perf_counter() - began, time.process_time() - used
    print(
        f"A step takes {wall / steps * 1000:.1f} ms, and {cpu / steps * 1000:.1f} ms of CPU time. "
        f"The peak is {memory_mb('VmHWM') - imports:.0f} MB beyond the imports."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--mesh_shape", default="all:1", help="all:N stands for N devices")
    parser.add_argument("--layout", default="", help="default: the workload's own split")
    parser.add_argument("--sizes", type=json.loads, help='other sizes, such as {"layers": 40}')
    parser.add_argument("--steps", type=int, help="time so many steps, and take no commands")
    options = vars(parser.parse_args())
    steps = options.pop("steps")
    make = load(**options)
    if steps:
        _run_alone(make, steps)
    else:
        serve(make)


if __name__ == "__main__":
    main()
