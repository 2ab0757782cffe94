"""Some instructions as one function, which XLA compiles once for all devices of a site."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import numpy as jnp

from meshipu.backends.xla import arrays, settings
from meshipu.backends.xla.arrays import Held
from meshipu.backends.xla.collectives import folded
from meshipu.backends.xla.levels import Update
from meshipu.backends.xla.sites import Site
from meshipu.backends.xla.tracing import Scope, Tracer
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType, Symbol, Value


class Body(NamedTuple):
    """What a function computes.

    Attributes:
        totals: For each result that is a running total, its value before.
        updates: Are made after the instructions, in order.
        faults: Those of earlier functions, of which its own takes the first.
        fault: Its own, if the step has checks.
    """

    instructions: Sequence[Instruction]
    results: Sequence[Value]
    totals: Mapping[Value, Value]
    updates: Sequence[Update] = ()
    faults: Sequence[Value] = ()
    fault: Value | None = None

    @property
    def inputs(self) -> list[Value]:
        made = {x for instruction in self.instructions for x in instruction.outputs}
        used = [x for instruction in self.instructions for x in instruction.inputs]
        used += [x for update in self.updates for x in update.given]
        data = (x for x in (*used, *self.results, *self.faults) if x.dtype != DType.TOKEN)
        return [x for x in dict.fromkeys(data) if x.literal is None and x not in made]


class Function:
    """Takes an array for each of `inputs`, and gives one for each of `outputs`.

    Args:
        symbols, checks: As for `Tracer`.

    Attributes:
        replaced: For some outputs, the input whose memory they take. That input is then spent.
    """

    def __init__(
        self,
        body: Body,
        place: int,
        site: Site,
        symbols: Mapping[Symbol, Any],
        checks: Sequence[ops.CheckRange],
    ) -> None:
        self._body, self.place, self.site = body, place, site
        self._symbols, self._checks = symbols, checks
        self.replaced = {**body.totals, **{x.new: x.home.value for x in body.updates}}
        self.replaced |= {body.fault: body.fault} if body.fault else {}
        # JAX pairs spent inputs with outputs of their type, in order.
        self.inputs = list(dict.fromkeys([*self.replaced.values(), *body.inputs]))
        results = (x for x in body.results if x.dtype != DType.TOKEN)
        self.outputs = list(dict.fromkeys([*self.replaced, *results]))
        self.executable: Any = None

    def __call__(self, arguments: Sequence[Held]) -> Sequence[Held]:
        self.compile()
        return self.executable(*arguments) if self.executable else [None] * len(self.outputs)

    def compile(self) -> None:
        """Makes the `executable`, if this host has any of the site's devices."""
        if self.executable is None and arrays.own_rows(self.site):
            sharding = arrays.sharding_of(self.site)
            with settings.lowering():
                lowered = self._jitted(sharding).lower(*self._types(sharding))
            self.executable = lowered.compile(settings.compiler_options(self.site.platform))

    def exported(self, platform: str) -> jax.export.Exported:
        """As StableHLO for "cpu", "cuda" or "tpu". It needs no devices."""
        sharding = arrays.sharding_of(self.site, abstract=True)
        # Only a "gpu" gets cuDNN's kernels, which no export may hold.
        portable = copy.copy(self)
        portable.site = replace(self.site, platform=platform)
        export = jax.export.export(portable._jitted(sharding), platforms=[platform])
        with settings.lowering():
            return export(*self._types(sharding))

    def on_one_device(self, *slices: Any) -> list[Any]:
        """Traces the body."""
        body, tracer = self._body, Tracer(self.site, self._symbols, self._checks)
        scope: Scope = dict(zip(self.inputs, slices))
        for x in body.faults:
            tracer.fault = jnp.where(tracer.fault[0] == 0, scope[x], tracer.fault)
        tracer.run(body.instructions, scope)
        if body.fault:
            tracer.agree()
            scope[body.fault] = tracer.fault
        for target, given, (_, old), new in body.updates:
            operands = (tracer.find(x, scope) for x in given)
            scope[new] = tracer.written(target, scope.get(new, scope[old]), *operands)
        return [jnp.asarray(tracer.find(x, scope)) for x in self.outputs]

    def _types(self, sharding: Any) -> list[jax.ShapeDtypeStruct]:
        shape = self.site.shape
        return [
            jax.ShapeDtypeStruct(shape(x), x.dtype.value, sharding=sharding) for x in self.inputs
        ]

    def _jitted(self, sharding: Any) -> Any:
        def on_a_row(*rows: Any) -> list[Any]:
            function = self.on_one_device
            for axis, size in reversed(self.site.folds.items()):
                function = jax.vmap(function, axis_name=folded(axis), axis_size=size)
            folds = tuple(self.site.folds.values())
            given = (jax.lax.reshape(row, folds + x.shape) for row, x in zip(rows, self.inputs))
            return [y if y.ndim else y[None] for y in function(*given)]

        spec = sharding.spec
        step = jax.shard_map(
            on_a_row, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False
        )
        return jax.jit(step, donate_argnums=range(len(self.replaced)), out_shardings=sharding)
