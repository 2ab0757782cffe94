"""Compares one step on the devices with the interpreter's, whose program has had no pass."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.contestants.stored_step import StoredStep, inputs_of, starting_values
from benchmarks.gpu import stored
from benchmarks.workloads import GPU_WORKLOADS
from meshipu.ir.interpreter import Outcome, interpret
from meshipu.ir.layout import Layout
from meshipu.ir.program import Program
from meshipu.ir.types import Symbol
from meshipu.passes.options import Context, Options


class Checks:
    """Answers the commands of `benchmarks.gpu`."""

    def devices(self) -> dict[str, Any]:
        first = jax.devices()[0]
        found = {"platform": first.platform, "kind": first.device_kind, "count": jax.device_count()}
        return found | {"version": jax.__version__}

    def compare(
        self, name: str, mesh_shape: str, layout: str, micro_batches: int, devices: int
    ) -> dict[str, Any]:
        whole, values, expected = _reference(name)
        context = Context(Layout.parse(mesh_shape, layout), Options(micro_batches))
        step, runs = StoredStep(GPU_WORKLOADS[name], whole, context, devices), []
        for _ in range(2):
            step.start(values)
            runs.append({Symbol("loss"): np.asarray(step.run(step.batches[0]))} | step.variables())
        wanted = {Symbol("loss"): expected.results[-1]} | expected.written
        repeats = all(runs[0][x].tobytes() == runs[1][x].tobytes() for x in wanted)
        return {"error": largest_error(runs[0], wanted), "repeats": repeats} | step.attention()


@functools.cache
def _reference(name: str) -> tuple[Program, dict[Symbol, np.ndarray], Outcome]:
    workload, whole = GPU_WORKLOADS[name], stored.load(name)
    values = starting_values(workload, whole)
    # From zero, Adam's first step is the gradient's sign, which rounding alone can flip.
    values |= {x: array + 1e-6 for x, array in values.items() if x.name.endswith("/adam_v")}
    batch = dict(zip(inputs_of(whole), workload.batches()[0]))
    return whole, values, interpret(whole, values | batch)


def largest_error(
    found: Mapping[Symbol, np.ndarray], expected: Mapping[Symbol, np.ndarray]
) -> float:
    """Relative to each array's largest entry. Adam's first moments are the gradients, scaled."""
    sizes = {x: np.abs(array).max() for x, array in expected.items()}
    # A key's bias has a gradient of zero, so all that is computed for it is rounding.
    gradients = [x for x in expected if x.name.endswith("/adam_m")]
    least = 0.02 * max(sizes[x] for x in gradients)
    sizes |= {x: max(sizes[x], least) for x in gradients}
    return float(np.max([np.abs(found[x] - expected[x]).max() / sizes[x] for x in expected]))
