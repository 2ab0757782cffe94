"""Runs IPU models: the mesh's axis `replica` counts replicas, and its axis `ipu` their shards."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.backends import choice
from meshipu.cli.recipes import TrainingLoop
from meshipu.cli.work.job import Job, Part, in_order
from meshipu.data import Documents, Examples
from meshipu.data.examples import map_arrays
from meshipu.errors import UserError, suggest
from meshipu.estimator.arguments import call_with
from meshipu.ipu._core.placement import ipus_for
from meshipu.ipu._estimation.base import LoopEstimator
from meshipu.ipu._estimation.room import bytes_of
from meshipu.ipu._estimation.tracer import PREDICT, TRAIN, Tracer
from meshipu.ipu._stepwise import StepwiseModelTracer, StepwisePipelineTracer
from meshipu.ipu.config import IPUConfig
from meshipu.ipu.ipu_run_config import IPURunConfig, RunConfig
from meshipu.ir.layout import Mesh
from meshipu.paths import AnyPath
from meshipu.runtime.devices import assign_devices, device_config

_AXES = ("replica", "ipu")
# Steps in a host call of evaluation or prediction: it hides the call's cost, and fits in memory.
_STEPS_AHEAD = 16


@dataclass(frozen=True)
class IpuJob(Job):
    """A job whose function is the `model_fn` of an IPUEstimator or an IPUPipelineEstimator."""

    def __post_init__(self) -> None:
        kind = f"Model {self.name} is an IPU model, since it takes no `mesh`."
        if self.layout.rules:
            raise UserError(
                f"{kind} It has no named dimensions, so drop --layout. "
                "--mesh_shape=replica:2,ipu:2 gives it two replicas of two shards."
            )
        for axis in self.layout.mesh.sizes:
            if axis not in _AXES:
                raise UserError(
                    f"{kind} Its mesh has the axes 'replica' and 'ipu' (for shards or pipeline "
                    f"stages), and no {axis!r}.{suggest(axis, _AXES)}"
                )
        if choice.chosen() == "xla":
            raise UserError(f"{kind} Its ops are TensorFlow's, so drop --backend=xla.")
        if self.loss_scale:
            raise UserError(f"{kind} It scales its own loss, so drop --loss_scale.")
        if self.options.settled.shard_state:
            raise UserError(f"{kind} Each of its replicas holds all state, so drop --shard_state.")
        for name in ("schedule", "recompute"):
            if self.options.arguments[name] and not self._is_pipeline:
                raise UserError(f"Model {self.name} is not a pipeline, so drop --{name}.")
        if self.recipe.loop and self._is_pipeline:
            raise UserError(f"Model {self.name} is a pipeline, so it cannot bring a `loop` too.")
        for name in self._provided.keys() & self.params.keys():
            raise UserError(
                f"The command sets params[{name!r}] for an IPU model. Take it out of the recipe."
            )

    @property
    def takes_labels(self) -> bool:
        return self._is_pipeline or super().takes_labels

    def announce(self) -> str:
        count = self._provided["replicas"] * ipus_for(self._provided["shards"])
        assign_devices(mesh := Mesh((("ipu", count),)), None, device_config(mesh.axes))
        return "tensorflow"

    def estimator(self, model_dir: AnyPath, run_options: Any = None, **arguments: Any) -> Any:
        arguments.pop("strict", None)  # There are no rules to be strict about.
        provided = self._provided
        replicas, ipus = provided["replicas"], ipus_for(provided["shards"])
        options = IPUConfig()
        options.auto_select_ipus = replicas * ipus
        options.allow_recompute = bool(self.options.recompute)
        config = RunConfig(IPURunConfig(_STEPS_AHEAD, options, replicas, ipus), **run_options or {})
        common = self.function, config, {**self.params, **provided}
        tracer: Tracer
        if self._is_pipeline:
            tracer = StepwisePipelineTracer(*common, self.options.schedule)
        else:
            tracer = StepwiseModelTracer(*common, self._checked_loop if self.recipe.loop else None)
        return LoopEstimator(tracer, str(model_dir), seed=self.seed, **arguments)

    def check_training(self) -> None:
        replicas, parts = self._size("replica"), self._parts
        micro_batches = self.options.settled.micro_batches
        if self.batch_size % parts:
            raise UserError(
                f"--batch_size={self.batch_size} does not divide into {parts} equal parts "
                f"(replica:{replicas} times --micro_batches={micro_batches}). An IPU model needs "
                f"that: try --batch_size={self.batch_size + -self.batch_size % parts}."
            )
        super().check_training()

    def weigh(self, batch: Any, training: bool) -> tuple[int, int]:
        with tf.Graph().as_default() as graph:
            tf.train.create_global_step()
            features, labels = (map_arrays(tf.constant, x) for x in batch)
            alone = {"batch_size": tf.nest.flatten(features)[0].shape[0], "micro_batches": 1}
            params = {**self.params, **self._provided, **alone, "replicas": 1}
            labels, mode = (labels, TRAIN) if training else (None, PREDICT)
            given = {"features": features, "labels": labels, "mode": mode, "params": params}
            spec = call_with(self.function, **given, config=None)
            passed = (features, labels) if training else (features,)
            for stage in getattr(spec, "computational_stages", ()):
                passed = stage(*passed) if isinstance(passed, list | tuple) else stage(passed)
            return sum(map(bytes_of, tf.global_variables())), len(graph.get_operations())

    def training_input(self, step: int) -> Any:
        # The order is one long series, so a step's micro-batches are the parts of its batch.
        whole = self.train.training_dataset(self.seed, self.batch_size, step)
        return whole.rebatch(self._provided["batch_size"], drop_remainder=True)

    def ordered_input(self, parts: Sequence[Part], labelled: bool) -> Any:
        # A loop's batches all have one size, so only a divisor reaches every example exactly once.
        held = [x.in_memory() if isinstance(x, Documents) else x for x in parts]
        total = sum(map(len, held))
        largest = min(total, self._provided["batch_size"])
        size = next(size for size in range(largest, 0, -1) if total % size == 0)
        if not labelled:
            held = [Examples(part.features, None, part.source) for part in held]
        return in_order(held, self.batch_size).rebatch(size, drop_remainder=True)

    @property
    def _is_pipeline(self) -> bool:
        return "features" not in inspect.signature(self.function).parameters

    @property
    def _parts(self) -> int:
        return self._size("replica") * self.options.settled.micro_batches

    @property
    def _provided(self) -> dict[str, int]:
        return {
            "batch_size": max(1, self.batch_size // self._parts),
            "micro_batches": self.options.settled.micro_batches,
            "replicas": self._size("replica"),
            "seed": self.seed,
            "shards": self._size("ipu"),
        }

    def _size(self, axis: str) -> int:
        return self.layout.mesh.sizes.get(axis, 1)

    def _checked_loop(self, *arguments: Any) -> TrainingLoop | None:
        assert self.recipe.loop, "The caller has checked."
        loop = self.recipe.loop(*arguments)
        if not isinstance(loop, TrainingLoop | None):
            raise UserError(
                f"The loop of model {self.name} returned {loop!r}. Return "
                "meshipu.TrainingLoop(program, losses)."
            )
        return loop
