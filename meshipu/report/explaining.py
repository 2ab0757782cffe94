"""Explains a named model's training step, from the very steps that the back end would run."""

import collections
import dataclasses
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.backends import choice as backends
from meshipu.backends.bridge.calls import Calls
from meshipu.cost.clock import Clock, Load
from meshipu.cost.hardware import Hardware, Hosting, quietest_first
from meshipu.cost.traffic import bytes_by_axis
from meshipu.errors import LayoutError, LayoutWarning, UserError, import_extra
from meshipu.estimator.model import TRAIN, Model, build_model
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.layout import Layout, Mesh, Pairs
from meshipu.ir.program import Program, needed
from meshipu.ir.types import BATCH
from meshipu.named.compiled import Compiled
from meshipu.named.graph import layout_problems
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.named.weightless import weightless
from meshipu.passes import compile_program
from meshipu.passes.options import Context, Options
from meshipu.report.explanation import (
    Choice,
    Explanation,
    Pipeline,
    Slice,
    Stage,
    StepTime,
    choice_for,
)
from meshipu.report.garbage import no_collection
from meshipu.report.profiles import Profile, resolve

__all__ = ["explain"]

_LOOP_NOTE = (
    "The step has an mtf.while_loop. Its body is counted once, however often it runs, and its "
    "collectives are not listed."
)


def explain(
    model: Model,
    batch: tuple[Any, Any],
    mesh_shape: Pairs = None,
    layout: Pairs = None,
    *,
    params: Any = None,
    hardware: Profile = None,
    backend: str | None = None,
    micro_batches: int | None = None,
    schedule: str | None = None,
    recompute: bool = False,
    shard_state: str | None = None,
) -> Explanation:
    """Says what one training step would hold, compute and send. It allocates and runs nothing.

    Args:
        model: A named model function.
        batch: `(features, labels)`: arrays or `tf.TensorSpec`s, or any nest of them. Only their
            shapes and types are used.
        mesh_shape: Such as "replica:2,ipu:2". None is one device.
        layout: Such as "batch:replica,hidden:ipu".
        params: Passed to the model.
        hardware: A `Hardware`, the path of a profile, or a name such as "h100". By default, this
            machine's cores at assumed speeds.
        backend: "tensorflow" or "xla". By default the process's, or else "xla" for accelerators.

    `micro_batches`, `schedule`, `recompute` and `shard_state` are as for `Lowering`.
    """
    parsed = Layout.parse(mesh_shape, layout)
    options = Options.parse(micro_batches, schedule, recompute, shard_state)
    explainer = Explainer(model, batch, params, hardware, backend=backend)
    return explainer.explain(choice_for(parsed, options))


class Explainer:
    """Builds a model's training step once, to explain it under any number of choices.

    Attributes:
        program: The whole instructions that a step needs.
        roles: What each variable is for.
    """

    def __init__(
        self,
        model: Model,
        batch: tuple[Any, Any],
        params: Any = None,
        hardware: Profile = None,
        name: str | None = None,
        backend: str | None = None,
    ) -> None:
        self.hardware: Hardware = resolve(hardware)
        usual = "tensorflow" if self.hardware.shared_cores else "xla"
        self.backend = backends.BACKENDS[backends.check(backend) or backends.chosen() or usual]
        self.name = name or getattr(model, "__name__", "model")
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise UserError("Give the batch as a pair, (features, labels). Labels may be None.")
        with no_collection(), weightless():
            features, labels = tf.nest.map_structure(_placeholder, tuple(batch))
            if isinstance(params, Mapping) and "batch_size" in params:
                params = {**params, "batch_size": tf.nest.flatten(features)[0].shape[0]}
            self._built = built = build_model(model, features, labels, TRAIN, params)
            translation = Translation(built.graph, built.graph.operations, None, TABLE)
        self._updates, self._fetches = built.updates, [built.loss, *translation.summaries.values()]
        self.whole = whole = translation.finish(self._fetches)
        results = [
            whole.program.results[whole.positions[x]] for x in (*built.updates, *self._fetches)
        ]
        self._step = whole.program.with_results(results)
        self.program = needed(self._step.instructions, results)
        self._flops = sum(x.flops for x in self.program)
        fed = (x.output.dims for x in self.program if isinstance(x.op, ops.Input))
        sizes = {dim.name: dim.size for dims in fed for dim in dims}
        leading = (n for x in tf.nest.flatten(features) if x is not None for n in x.shape[:1])
        self._examples = sizes.get(BATCH) or int(next(leading, 1))
        self._tokens = self._examples * sizes["length"] if "length" in sizes else None
        self.roles = dict.fromkeys(whole.variables, "optimizer")
        self.roles.update((v, "weight" if v.trainable else "statistic") for v in built.variables)

    @property
    def operations(self) -> Sequence[Any]:
        return self._built.graph.operations

    def explain(self, choice: Choice, strict: bool = False) -> Explanation:
        """Raises LayoutError if `Lowering` would. `strict` is as for that."""
        context = _context(choice)
        layout = context.layout
        with no_collection():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", LayoutWarning)
                self._require_fit(layout, strict)
                compiled = Compiled(self.whole, context, self.backend)
            explanation = self._describe(compiled, choice, layout, [str(x.message) for x in caught])
            del compiled  # Before the collector wakes up and searches it.
        return explanation

    def local_program(self, choice: Choice, strict: bool = False) -> Program:
        """What each device runs in a step, before the back end's own passes on a local program."""
        context = _context(choice)
        self._require_fit(context.layout, strict)
        with no_collection():
            return compile_program(self.backend.prepare(self._step, context), context)

    def lowered(self, choice: Choice, platform: str) -> list[Any]:
        """A step on the xla back end: a `jax.export.Exported` for each of its functions."""
        import_extra("jax", "xla", "StableHLO")
        from meshipu.backends.xla.exporting import lower

        context = _context(choice)
        self._require_fit(context.layout, strict=True)
        with no_collection():
            compiled = Compiled(self.whole, context, backends.BACKENDS["xla"])
            program, writes, fetched = compiled.request(self._updates, self._fetches, alone=True)
            program = program.with_results([*(x.output for x in writes), *fetched])
            calls = Calls(self.whole.symbols)
            calls.add(needed(program.instructions, program.results))
            return lower(program, calls.symbols, platform)

    def _require_fit(self, layout: Layout, strict: bool) -> None:
        if problems := layout_problems(layout, self.operations, strict, warn=True):
            raise LayoutError(*problems)

    def _describe(
        self, compiled: Compiled, choice: Choice, layout: Layout, notes: list[str]
    ) -> Explanation:
        mesh = layout.mesh
        plan = self.backend.plan(compiled.local, Hosting(self.hardware, mesh))
        plan.prepare(compiled.training())
        request, writes, _ = compiled.request(self._updates, self._fetches, alone=True)
        collectives = plan.traffic(request)
        clock = Clock(self.hardware, quietest_first(layout, bytes_by_axis(collectives)))
        timing, predicted, slack = plan.predict(request, writes, clock)
        peaks = collections.Counter(predicted)
        variables = tuple(self._slice(v, read, mesh) for v, read in compiled.reads.items())
        held = [[0, 0] for _ in timing.loads]
        for variable in variables:
            held[variable.stage][variable.role == "optimizer"] += variable.bytes
        for stage, own in enumerate(held):
            peaks[stage] += int(slack * (sum(own) + peaks[stage]))
        total = mesh.of_one_stage.size * sum(load.flops for load in timing.loads)
        mean, run = Load(), timing.pipeline
        for load in timing.loads:
            mean.add(load, 1 / mesh.stages)
        waits = mesh.stages > 1 and not clock.hides_waiting
        waiting = max(timing.seconds - mean.seconds, 0.0) if waits else 0.0
        time = StepTime(mean.compute, mean.communication, mean.overhead, waiting)
        return Explanation(
            model=self.name,
            choice=choice,
            mesh=mesh.axes,
            rules=layout.rules,
            hardware=self.hardware.name,
            variables=variables,
            stages=tuple(
                Stage(held[stage][0], held[stage][1], peaks[stage], load.flops)
                for stage, load in enumerate(timing.loads)
            ),
            flops=total,
            repeated_share=max(1 - self._flops / total, 0.0) if total else 0.0,
            collectives=tuple(collectives),
            pipeline=run and Pipeline(run.spans, run.idle_share, run.peak_activations),
            time=time,
            notes=(*notes, *self._caveats(clock.sharers)),
            backend=self.backend.name,
            hidden_communication=mean.hidden,
            examples_per_second=self._examples / time.total,
            tokens_per_second=self._tokens and self._tokens / time.total,
            share_of_peak=self._flops / (time.total * clock.peak_flops),
        )

    def _slice(self, variable: Any, read: Instruction, mesh: Mesh) -> Slice:
        x = read.output
        copies = mesh.of_one_stage.size // math.prod(dim.parts for dim in x.dims)
        role = self.roles[variable]
        return Slice(variable.name, role, x.dtype, x.dims, read.place, x.bytes, copies)

    def _caveats(self, sharers: int) -> Iterator[str]:
        if sharers > 1:
            yield (
                f"{sharers} logical devices share one host's cores and memory, so they add no "
                "speed to that of its cores, and work that they repeat slows them down."
            )
        if any(isinstance(instruction.op, ops.Loop) for instruction in self.program):
            yield _LOOP_NOTE


def _context(choice: Choice) -> Context:
    options = Options.parse(*dataclasses.astuple(choice)[2:])
    return Context(Layout.parse(choice.mesh_shape, choice.layout), options)


def _placeholder(x: Any) -> Any:
    if x is None:
        return None
    x = x if isinstance(x, tf.TensorSpec) or tf.is_tensor(x) else np.asarray(x)
    if not tf.TensorShape(x.shape).is_fully_defined():
        raise UserError(f"The batch has a tensor of shape {x.shape}. Give every size.")
    return tf.placeholder(x.dtype, x.shape)
