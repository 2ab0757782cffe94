"""The checks, or one contestant, in a process of its own. It takes the arguments of `build`."""

import sys
from typing import Any
from unittest import mock

from benchmarks.contestants import Contestant
from benchmarks.serving import serve
from benchmarks.workloads import GPU_WORKLOADS


def build(engine: str, name: str, platform: str) -> Any:
    if engine == "checks":
        from benchmarks.gpu.checks import Checks

        return Checks()
    if engine == "torch":
        from benchmarks.contestants.pytorch import Compiled

        return Compiled(GPU_WORKLOADS[name], on_gpu=platform == "gpu")
    if engine == "jax":
        from benchmarks.contestants.jax_jit import build_mixed

        return _OnJax(build_mixed(GPU_WORKLOADS[name]))
    return _OnJax(_stored_step(name, deterministic=engine == "meshipu"))


def _stored_step(name: str, deterministic: bool) -> Contestant:
    from benchmarks.contestants.stored_step import StoredStep, starting_values
    from benchmarks.gpu import stored
    from meshipu.backends.xla import settings
    from meshipu.passes.options import Context

    workload, whole, usual = GPU_WORKLOADS[name], stored.load(name), settings.compiler_options

    def unordered(platform: str) -> dict[str, Any]:
        return {key: x for key, x in usual(platform).items() if "deterministic" not in key}

    if unordered("gpu") == usual("gpu"):
        raise LookupError("The back end has no deterministic option to turn off.")
    with mock.patch.object(settings, "compiler_options", usual if deterministic else unordered):
        step = StoredStep(workload, whole, Context(), devices=1)
    step.start(starting_values(workload, whole))
    return step


class _OnJax:
    """Reports the peak of the device's memory, if it has its own, in place of the process's."""

    def __init__(self, contestant: Contestant) -> None:
        self._contestant = contestant

    def __getattr__(self, command: str) -> Any:
        return getattr(self._contestant, command)

    def step(self, count: int) -> dict[str, Any]:
        import jax

        answer, memory = self._contestant.step(count), jax.devices()[0].memory_stats()
        return answer | ({"peak_mb": memory["peak_bytes_in_use"] / 2**20} if memory else {})


if __name__ == "__main__":
    serve(lambda: build(*sys.argv[1:]))
