"""Explains a named model's training step, from the very steps that the engine would run."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.errors import LayoutError, LayoutWarning, UserError
from meshipu.estimator.model import TRAIN, Model, build_model
from meshipu.named import pipelines
from meshipu.named.graph import layout_problems
from meshipu.named.mesh_plan import MeshPlan
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.named.weightless import weightless
from meshipu.plan.footprint import ALLOCATOR_SLACK, Footprint
from meshipu.plan.hardware import Hardware, Hosting, quietest_first
from meshipu.plan.layout import Layout, Mesh, Pairs
from meshipu.plan.passes import Pipelining
from meshipu.plan.program import Instruction, needed
from meshipu.plan.rewrites import Rewrites
from meshipu.plan.schedule import Schedule, steps_for
from meshipu.plan.staging import Outline
from meshipu.plan.timing import Clock, Load, Timer, flops
from meshipu.plan.traffic import traffic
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
        hardware: A `Hardware`, or the path of a profile. By default, this machine's cores at
            assumed speeds.

    `micro_batches`, `schedule`, `recompute` and `shard_state` are as for `Lowering`.
    """
    parsed = Layout.parse(mesh_shape, layout)
    options = Pipelining.parse(micro_batches, schedule, recompute, shard_state)
    return Explainer(model, batch, params, hardware).explain(choice_for(parsed, options))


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
    ) -> None:
        self.hardware: Hardware = resolve(hardware)
        self.name = name or getattr(model, "__name__", "model")
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise UserError("Give the batch as a pair, (features, labels). Labels may be None.")
        with no_collection(), weightless():
            features, labels = tf.nest.map_structure(_placeholder, tuple(batch))
            if isinstance(params, Mapping) and "batch_size" in params:
                params = {**params, "batch_size": tf.nest.flatten(features)[0].shape[0]}
            self._built = built = build_model(model, features, labels, TRAIN, params)
            self._whole = whole = Translation(built.graph, None, TABLE)
            whole.add(built.graph.operations)
        self._updates = list(dict.fromkeys(built.updates))
        self._fetches = [built.loss, *whole.summaries.values()]
        wanted = [*map(whole.writes.__getitem__, self._updates), *map(whole.value, self._fetches)]
        self.program = needed(whole.instructions, wanted)
        self._flops = sum(map(flops, self.program))
        self.roles = dict.fromkeys(whole.stored, "optimizer")
        self.roles.update((v, "weight" if v.trainable else "statistic") for v in built.variables)

    @property
    def operations(self) -> Sequence[Any]:
        return self._built.graph.operations

    @functools.cached_property
    def outline(self) -> Outline:
        return pipelines.outline_of(self._built.graph, self.operations)

    def explain(self, choice: Choice, strict: bool = False) -> Explanation:
        """Raises LayoutError if the engine would. `strict` is as for `Lowering`."""
        layout = Layout.parse(choice.mesh_shape, choice.layout)
        options = Pipelining.parse(*dataclasses.astuple(choice)[2:])
        with no_collection():
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", LayoutWarning)
                if problems := layout_problems(layout, self.operations, strict, warn=True):
                    raise LayoutError(*problems)
                plan = MeshPlan(self._whole, lambda: self.outline, layout, options, {})
            explanation = self._describe(plan, choice, layout, [str(x.message) for x in caught])
            del plan  # Before the collector wakes up and searches it.
        return explanation

    def _describe(
        self, plan: MeshPlan, choice: Choice, layout: Layout, notes: list[str]
    ) -> Explanation:
        mesh = layout.mesh
        scheduler = _Scheduler(Hosting(self.hardware, mesh).rewrites)
        schedule = plan.scheduled(scheduler)
        written = [x for op in self._updates for x in plan.write(op).inputs]
        wanted = plan.provide([*written, *map(plan.value, self._fetches)], alone=True)
        steps = [step.instruction for step in steps_for(schedule.provide(wanted))]
        collectives = traffic(plan.instructions, schedule, wanted, scheduler)
        for op in self._updates:
            write = plan.write(op)
            place = plan.stages[write.attrs["targets"][0][0]]
            steps.append(dataclasses.replace(write, place=place))

        sent: collections.Counter[str] = collections.Counter()
        for collective in collectives:
            sent.update(dict.fromkeys(collective.axes, collective.bytes * collective.times))
        clock = Clock(self.hardware, quietest_first(layout, sent))
        timing = Timer(clock, mesh.stages, scheduler).time(steps, collectives)
        peaks = Footprint(clock, scheduler).peaks(steps, wanted)
        variables = tuple(self._slice(v, read, mesh) for v, read in plan.reads.items())
        held = [[0, 0] for _ in timing.loads]
        for variable in variables:
            held[variable.stage][variable.role == "optimizer"] += variable.bytes
        for stage, own in enumerate(held):
            peaks[stage] += int(ALLOCATOR_SLACK * (sum(own) + peaks[stage]))
        total = mesh.of_one_stage.size * sum(load.flops for load in timing.loads)
        mean, run = Load(), timing.pipeline
        for load in timing.loads:
            mean.add(load, 1 / mesh.stages)
        waiting = 0.0 if clock.hides_waiting else max(timing.seconds - mean.seconds, 0.0)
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
            time=StepTime(mean.compute, mean.communication, mean.overhead, waiting),
            notes=(*notes, *self._caveats(clock.sharers)),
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
        if any(instruction.kind == "loop" for instruction in self.program):
            yield _LOOP_NOTE


class _Scheduler:
    """Schedules each list of instructions once, though traffic, time and memory all ask."""

    def __init__(self, rewrites: Rewrites) -> None:
        self._rewrites = rewrites
        self._schedules: dict[int, Schedule] = {}

    def __call__(self, program: Sequence[Instruction]) -> Schedule:
        if id(program) not in self._schedules:
            self._schedules[id(program)] = Schedule(program, self._rewrites)
        return self._schedules[id(program)]


def _placeholder(x: Any) -> Any:
    if x is None:
        return None
    x = x if isinstance(x, tf.TensorSpec) or tf.is_tensor(x) else np.asarray(x)
    if not tf.TensorShape(x.shape).is_fully_defined():
        raise UserError(f"The batch has a tensor of shape {x.shape}. Give every size.")
    return tf.placeholder(x.dtype, x.shape)
