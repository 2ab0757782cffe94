"""meshipu's XLA back end on a stored program, with every pass and without TensorFlow."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.contestants import Contestant
from meshipu import passes
from meshipu.backends.xla import arrays, running, sites
from meshipu.backends.xla import passes as own_passes
from meshipu.backends.xla.step import Step, homes_of
from meshipu.ir import ops
from meshipu.ir.layout import parts_of
from meshipu.ir.program import Program, every_instruction
from meshipu.ir.types import Symbol
from meshipu.passes.options import Context

_PASSES = (
    *own_passes.WHOLE_PASSES,
    *passes.LAYOUT_PASSES,
    *own_passes.LAYOUT_PASSES,
    passes.form_pipelines,
    passes.eliminate_dead_code,
)


def starting_values(workload: workloads.Workload, whole: Program) -> dict[Symbol, np.ndarray]:
    """Those of the weights, and zeros for the optimizer's state."""
    weights = workload.weights()
    return {
        x: workload.draw(x.name).reshape(value.shape)
        if x.name in weights
        else np.zeros(value.shape, np.float32)
        for x, (_, value) in homes_of(whole).items()
    }


def inputs_of(whole: Program) -> list[Symbol]:
    return [x.op.tensor for x in whole.instructions if isinstance(x.op, ops.Input)]


class StoredStep(Contestant):
    """Compiles a whole program for a layout, on at most so many `devices`."""

    def __init__(
        self, workload: workloads.Workload, whole: Program, context: Context, devices: int
    ) -> None:
        super().__init__([dict(zip(inputs_of(whole), x, strict=True)) for x in workload.batches()])
        self._local, mesh = passes.run(_PASSES, whole, context), context.layout.mesh
        real = sites.folding(mesh, sites.fit(mesh, devices))
        self._step = Step(self._local, sites.of_stages(mesh, real, jax.default_backend()), {})
        self._state: dict[Symbol, arrays.Held] = {}
        with jax.enable_x64():
            for function in self._step.functions:
                function.compile()

    def start(self, values: Mapping[Symbol, np.ndarray]) -> None:
        with jax.enable_x64():
            self._state = running.initial_state(self._step, values)

    def run(self, batch: dict[Any, np.ndarray]) -> Any:
        with jax.enable_x64():
            return self._step.run(self._state, batch)[-1].ravel()[0]

    def variables(self) -> dict[Symbol, np.ndarray]:
        found = {}
        for variable, (place, x) in self._step.variables.items():
            site = self._step.sites[place]
            parts = arrays.read(site, x, self._state[variable], parts_of(x.dims, site.mesh))
            found[variable] = sites.join(x, parts)
        return found

    def attention(self) -> dict[str, Any]:
        """How the compiled step computes it."""
        everything = every_instruction(self._local.instructions)
        if not any(isinstance(x.op, ops.AttentionGradient) for x in everything):
            return {"attention": "not fused"}
        calls_cudnn = any("__cudnn$fmha" in x.executable.as_text() for x in self._step.functions)
        return {"attention": "cuDNN" if calls_cudnn else "blocks"}
