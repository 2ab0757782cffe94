"""Decides how one call of `fit`, `evaluate` or `predict` runs, or says why it cannot."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from meshipu.compat.internals.keras import models
from meshipu.errors import UserError
from meshipu.ipu._core import system
from meshipu.ipu._core.placement import Placement, ipus_for
from meshipu.ipu.keras._models import calls, extension
from meshipu.ipu.keras._models.assignment import Step, leaves
from meshipu.ipu.keras._models.options import Options, ReplicatedMetricReductionMethod

_LOG = logging.getLogger("meshipu")
TRAIN, TEST, PREDICT = "train", "test", "predict"


@dataclass(frozen=True)
class Setup:
    """Calls whose setups are equal share a program.

    Attributes:
        stages: The stage of each layer call; none without a pipeline.
        shards: The shard of each stage.
        accumulated: The batches of one replica in a weight update.
        is_inline: Whether the stages are those of `PipelineStage`.
    """

    mode: str
    options: Options
    stages: Sequence[int | None]
    shards: Sequence[int]
    replicas: int
    accumulated: int
    is_inline: bool
    steps: Sequence[Step] = field(compare=False)

    @property
    def averages_logs(self) -> bool:
        return bool(self.shards) and self.options.accumulate_outfeed and self.mode != PREDICT

    @property
    def is_asynchronous(self) -> bool:
        return self.options.asynchronous and not self.averages_logs

    @property
    def metric_reduction(self) -> ReplicatedMetricReductionMethod:
        last = ReplicatedMetricReductionMethod.NONE
        return last if self.shards else self.options.metric_reduction


def decide(model: Any, mode: str, element_spec: Any) -> Setup:
    _check_methods(model, mode)
    if calls.may_hide_stages(model):
        x, _, _ = models.unpack(element_spec)
        tf.function(lambda x: model(x, training=mode == TRAIN)).get_concrete_function(x)
    own = extension.of(model)
    options, steps = own.options, own.assignment.steps(model)
    stages = [step.stage for step in leaves(steps)]
    shards = _shards(model, mode, stages, options) if steps else []
    replicas = _replicas(model, max(shards, default=0) + 1)
    accumulated = _accumulated(model, options, bool(steps)) if mode == TRAIN else 1
    is_inline = own.assignment.stages is None
    setup = Setup(mode, options, stages, shards, replicas, accumulated, is_inline, steps)
    if mode != PREDICT and replicas > 1 and setup.metric_reduction is not options.metric_reduction:
        _LOG.warning("A pipeline logs its last replica, whatever set_replication_options says.")
    return setup


def _check_methods(model: Any, mode: str) -> None:
    if model.run_eagerly:
        raise RuntimeError(
            "Keras models cannot run eagerly on an IPU. Leave out run_eagerly=True, or make the "
            "model outside the strategy's scope to run it on the host."
        )
    for name in (f"make_{mode}_function", *(["train_step"] if mode == TRAIN else [])):
        if models.overrides(model, name):
            raise RuntimeError(
                f"The function `{name}` of {model.name!r} has been overridden, which is not "
                "supported on an IPU. Override compute_loss, or give IPUStrategy.run a loop."
            )


def _shards(model: Any, mode: str, stages: Sequence[Any], options: Options) -> list[int]:
    for name in (f"{mode}_step", *(["call"] if isinstance(model, models.Functional) else [])):
        if models.overrides(model, name):
            raise RuntimeError(
                f"The function `{name}` of {model.name!r} has been overridden, which is not "
                "supported in a pipeline. Move what it adds into layers."
            )
    count = max(stages) + 1
    if empty := sorted(set(range(count)) - set(stages)):
        raise RuntimeError(
            f"Pipeline stages {empty} of {model.name!r} have no layers. Number the stages from 0, "
            "without gaps."
        )
    mapping = list(range(count)) if options.device_mapping is None else options.device_mapping
    if len(mapping) != count:
        raise UserError(
            f"Each stage must be mapped to an IPU, but device_mapping is {mapping} for {count} "
            "stages."
        )
    return mapping


def _replicas(model: Any, shards: int) -> int:
    ipus = len(system.current().span(model.distribute_strategy._device_ordinal))
    try:
        return Placement.of(shards, [""] * ipus).replicas
    except tf.errors.InternalError:
        raise UserError(
            f"Current device has {ipus} IPUs attached, however the current model requires a "
            f"multiple of {ipus_for(shards)} IPUs. Set auto_select_ipus to that, or put several "
            "stages on an IPU with device_mapping."
        ) from None


def _accumulated(model: Any, options: Options, is_pipelined: bool) -> int:
    if is_pipelined and options.pipeline_steps is None:
        raise UserError(
            f"The model {model.name!r} has pipeline stages, however "
            "gradient_accumulation_steps_per_replica has not been set. Give it to "
            "set_pipelining_options."
        )
    if not is_pipelined and options.pipeline_steps and not options.accumulation_steps:
        _LOG.warning(
            "%r has no stages, so set_pipelining_options does not make it accumulate gradients. "
            "Use set_gradient_accumulation_options.",
            model.name,
        )
    count = (options.pipeline_steps if is_pipelined else options.accumulation_steps) or 1
    if (is_pipelined or count > 1) and models.overrides(model.optimizer, "minimize"):
        raise UserError(
            f"{type(model.optimizer).__name__} must not override `minimize` when gradients are "
            "accumulated, since that is never called. Override apply_gradients instead."
        )
    return count
