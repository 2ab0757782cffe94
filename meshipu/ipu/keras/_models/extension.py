"""What a model gains by being made in an IPUStrategy's scope: its state, and its new methods."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from meshipu.compat.internals.keras import models
from meshipu.ipu.keras._models import calls, records
from meshipu.ipu.keras._models.assignment import Assignment
from meshipu.ipu.keras._models.options import Options, ReplicatedMetricReductionMethod

_LOG = logging.getLogger("meshipu")
_ATTRIBUTE = "_ipu_extension"


class Extension:
    """One model's state.

    Attributes:
        saved_steps: The `steps_per_execution` that the model was saved with, if it was loaded.
        asynchronous: For each mode, whether the latest run in it has asynchronous callbacks.
    """

    def __init__(self) -> None:
        self.options, self.assignment = Options(), Assignment()
        self.saved_steps: int | None = None
        self.asynchronous: dict[str, bool] = {}


def extend(model: Any) -> None:
    vars(model).setdefault(_ATTRIBUTE, Extension())


def is_extended(model: Any) -> bool:
    return _ATTRIBUTE in getattr(model, "__dict__", ())


def of(model: Any) -> Extension:
    return vars(model)[_ATTRIBUTE]


def write(model: Any) -> dict[str, Any] | None:
    """What is saved with a model, if it has anything to save."""
    if not is_extended(model):
        return None
    entry = of(model).options.to_config()
    if (stages := of(model).assignment.saved(model)) is not None:
        entry["stages"] = stages
    elif of(model).assignment.had_tags or calls.has_tags(model):
        entry["stages_in_call"] = True
    # Keras leaves it out of most files, but it has to be a multiple of the accumulation count.
    if (steps := models.steps_per_execution(model)) > 1:
        entry["steps_per_execution"] = steps
    return entry or None


def read(model: Any, entry: Mapping[str, Any]) -> None:
    if not is_extended(model):
        return
    fields, own = dict(entry), of(model)
    own.assignment.stages = fields.pop("stages", None)
    own.assignment.had_tags = fields.pop("stages_in_call", False)
    own.saved_steps = fields.pop("steps_per_execution", None)
    own.options = Options.from_config(fields)


class Methods:
    """Each becomes a method of the extended models."""

    def set_gradient_accumulation_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        gradient_accumulation_reduction_method: Any = "sum",
        use_v2_gradient_accumulation_optimizer: bool = False,
        **kwargs: Any,
    ) -> None:
        """Has `fit` update the weights once in several steps, unless the model has stages.

        Args:
            gradient_accumulation_steps_per_replica: How many. None keeps the earlier number.
            gradient_accumulation_reduction_method: "sum", "mean" or "running_mean". This and
                `set_pipelining_options` set the same one, at every call.
            use_v2_gradient_accumulation_optimizer: Both of the IPU's give the same weights.
            **kwargs: Those of `GradientAccumulationOptimizerV2`, such as `dtype`.
        """
        of(self).options = of(self).options.with_accumulation(
            gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method, kwargs
        )

    def set_pipelining_options(
        self,
        gradient_accumulation_steps_per_replica: int | None = None,
        device_mapping: list[int] | None = None,
        accumulate_outfeed: bool | None = None,
        gradient_accumulation_reduction_method: Any = "sum",
        **pipelining_kwargs: Any,
    ) -> None:
        """Says how a model with stages runs. None keeps the earlier value.

        Args:
            gradient_accumulation_steps_per_replica: The batches in a round. `fit` needs it.
            device_mapping: Each stage's IPU; by default its own.
            accumulate_outfeed: Whether the logs are the mean of a round's running values.
            gradient_accumulation_reduction_method: As in `set_gradient_accumulation_options`.
            **pipelining_kwargs: Those of `pipelining_ops.pipeline`, such as `pipeline_schedule`.
        """
        of(self).options = of(self).options.with_pipeline(
            gradient_accumulation_steps_per_replica,
            device_mapping,
            accumulate_outfeed,
            gradient_accumulation_reduction_method,
            pipelining_kwargs,
        )

    def set_replication_options(self, replicated_metric_reduction_method: Any = "NONE") -> None:
        """Logs the last replica's metrics, or the "LIST", "SUM" or "MEAN" of all replicas'."""
        method = ReplicatedMetricReductionMethod.parse(replicated_metric_reduction_method)
        of(self).options = dataclasses.replace(of(self).options, metric_reduction=method)

    def set_asynchronous_callbacks(self, asynchronous: bool = False) -> None:
        """Has a second thread call the batch hooks for each step and replica, after the fact."""
        of(self).options = dataclasses.replace(of(self).options, asynchronous=bool(asynchronous))

    def set_infeed_queue_options(self, **kwargs: Any) -> None:
        """Replaces the keywords of the `IPUInfeedQueue` that brings the data."""
        of(self).options = of(self).options.with_infeed(kwargs)

    def set_outfeed_queue_options(self, **kwargs: Any) -> None:
        """Replaces the keywords of the `IPUOutfeedQueue` that takes the results."""
        of(self).options = of(self).options.with_outfeed(kwargs)

    def get_pipeline_stage_assignment(self) -> list[Any]:
        """A new list with a record for each layer call, in the order in which they are made."""
        if of(self).assignment.is_stale:
            _LOG.warning("Layers have been added or removed, so set the stage assignment again.")
        return of(self).assignment.get(self)

    def set_pipeline_stage_assignment(self, pipeline_stage_assignment: list[Any]) -> None:
        """Takes those records with their stages. A Sequential model also takes just the stages."""
        of(self).assignment.set(self, pipeline_stage_assignment)

    def reset_pipeline_stage_assignment(self) -> None:
        """Makes it a model without stages."""
        of(self).assignment.reset()

    def print_pipeline_stage_assignment_summary(
        self: Any, line_length: int | None = None, print_fn: Callable[[str], Any] | None = None
    ) -> None:
        """Prints a table of the layer calls and their stages."""
        for line in records.table(of(self).assignment.get(self), self.name, line_length or 89):
            (print_fn or print)(line)

    def export_for_ipu_serving(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "export_for_ipu_serving embeds a Poplar executable. Use model.export(directory), whose "
            "SavedModel any TensorFlow Serving loads."
        )
