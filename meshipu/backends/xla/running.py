"""Runs a program in this process, with the interface of the interpreter."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from meshipu.backends.xla import arrays, sites
from meshipu.backends.xla.step import Step
from meshipu.ir import ops
from meshipu.ir.interpreter import Outcome, random
from meshipu.ir.layout import Mesh, Part, parts_of
from meshipu.ir.program import Program
from meshipu.ir.types import DType, Symbol


def local_sites(mesh: Mesh) -> list[sites.Site]:
    """Those of each stage, on as many of JAX's default devices as fit."""
    devices = sites.folding(mesh, sites.fit(mesh, jax.device_count()))
    return sites.of_stages(mesh, devices, jax.default_backend())


def initial_state(step: Step, symbols: Mapping[Symbol, Any]) -> dict[Symbol, arrays.Held]:
    """Puts the whole array of each variable on its devices."""
    return {
        variable: arrays.place(step.sites[place], x, symbols[variable])
        for variable, (place, x) in step.variables.items()
    }


def feeds_of(program: Program, symbols: Mapping[Symbol, Any]) -> sites.Feeds:
    """The inputs, and the keys that the interpreter would use."""
    feeds: dict[sites.Source, np.ndarray] = {}
    for op in (x.op for x in program.instructions):
        if isinstance(op, ops.Input):
            feeds[op.tensor] = np.asarray(symbols[op.tensor])
        elif isinstance(op, ops.Key):
            with np.errstate(over="ignore"):
                feeds[op] = np.asarray(random.fold(np.uint64(op.trains), symbols[op.step]))
    return feeds


def run(program: Program, symbols: Mapping[Symbol, Any]) -> Outcome:
    """As `interpret`, for a local program. What it prints goes to stderr."""
    step = Step(program, local_sites(program.mesh or Mesh()), symbols)
    with jax.enable_x64():
        state = initial_state(step, symbols)
        held = step.run(state, feeds_of(program, symbols))
    results = [
        np.array(True) if x.dtype == DType.TOKEN else sites.join(x, step.read(i, held[i]))
        for i, x in enumerate(program.results)
    ]
    written = {}
    for variable in step.written:
        place, x = step.variables[variable]
        parts: list[Part] = parts_of(x.dims, step.sites[place].mesh)
        written[variable] = sites.join(x, arrays.read(step.sites[place], x, state[variable], parts))
    return Outcome(results, written, [])
