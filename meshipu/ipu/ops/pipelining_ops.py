"""Passes micro-batches through stages on several IPUs, with one weight update for each round."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu import _rounds as rounds
from meshipu.ipu import loops
from meshipu.ipu._core import markers
from meshipu.ipu._tracing import arguments, tracing
from meshipu.ipu.gradient_accumulation import GradientAccumulationReductionMethod
from meshipu.ipu.ipu_outfeed_queue import IPUOutfeedMode

__all__ = [
    "OptimizerFunctionOutput",
    "PipelineSchedule",
    "PipelineStageOptions",
    "RecomputationMode",
    "pipeline",
    "recomputation_checkpoint",
]


class _Named(enum.IntEnum):
    def __str__(self) -> str:
        """Programs make the choices of a flag from this. Since Python 3.11 it would be a digit."""
        return f"{type(self).__name__}.{self.name}"


class PipelineSchedule(_Named):
    """The order of the forward and backward passes. All give the same numbers."""

    Grouped = 0
    Interleaved = 1
    Sequential = 2


class RecomputationMode(_Named):
    """How the IPU orders recomputation. Here `allow_recompute` alone decides."""

    Auto = 0
    RecomputeThenBackpropagate = 1
    RecomputeAndBackpropagateInterleaved = 2


@dataclass
class PipelineStageOptions:
    """Options for the IPU's compiler. They change nothing."""

    convolution_options: Mapping[str, str] | None = None
    matmul_options: Mapping[str, str] | None = None
    slice_options: Mapping[str, str] | None = None


@dataclass
class OptimizerFunctionOutput:
    """What a pipeline's `optimizer_function` returns: the optimizer, its loss and its arguments.

    The optimizer is TensorFlow's or Keras's. It trains `variables`, or else those that `tape` has
    watched, or else all trainable ones.
    """

    opt: Any
    loss: Any
    compute_gradients_args: Any = None
    compute_gradients_kwargs: Any = None
    apply_gradients_args: Any = None
    apply_gradients_kwargs: Any = None
    variables: Any = None
    tape: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        kind, description = _FIELD_TYPES[name.rpartition("_")[2]]
        if value is None and kind in (tuple, dict):
            value = kind()
        if not (hasattr(value, "apply_gradients") if name == "opt" else isinstance(value, kind)):
            raise TypeError(f"`{name}` must be a {description}, not a {type(value).__name__}.")
        super().__setattr__(name, value)


_FIELD_TYPES: dict[str, tuple[Any, str]] = {
    "opt": (tf.train.Optimizer, "TensorFlow Optimizer"),
    "loss": (tf.Tensor, "TensorFlow Tensor"),
    "args": (tuple, "tuple"),
    "kwargs": (dict, "dict"),
    "variables": (list | tuple | None, "list of variables"),
    "tape": (tf.GradientTape | None, "GradientTape"),
}


def recomputation_checkpoint(tensors: Any, name: str | None = None) -> Any:
    """An identity. With recomputation on, the backward pass starts again from these tensors."""

    def keep(x: Any) -> Any:
        kept = tf.identity(x, name or "recomputation_checkpoint")
        markers.label(kept.op, markers.Keep())
        return kept

    return tf.nest.map_structure(keep, tensors)


def pipeline(
    computational_stages: Sequence[Any],
    gradient_accumulation_count: Any = None,
    gradient_accumulation_dtype: Any = None,
    repeat_count: Any = 1,
    batch_serialization_iterations: int = 1,
    inputs: Any = None,
    infeed_queue: Any = None,
    outfeed_queue: Any = None,
    optimizer_function: Callable[..., OptimizerFunctionOutput] | None = None,
    device_mapping: Sequence[Any] | None = None,
    pipeline_schedule: PipelineSchedule | None = None,
    recomputation_mode: RecomputationMode | None = None,
    forward_propagation_stages_poplar_options: Sequence[PipelineStageOptions] | None = None,
    backward_propagation_stages_poplar_options: Sequence[PipelineStageOptions] | None = None,
    weight_update_poplar_options: PipelineStageOptions | None = None,
    offload_weight_update_variables: bool | None = None,
    replicated_optimizer_state_sharding: bool = False,
    offload_activations: bool | None = None,
    offload_gradient_accumulation_buffers: bool | None = None,
    replicated_weight_sharding: bool | None = None,
    offload_weights: bool | None = None,
    continuous_weight_updates: bool = False,
    outfeed_loss: bool = False,
    accumulate_outfeed: bool = False,
    accumulate_outfeed_dtype: Any = None,
    outfeed_mask: Sequence[bool] | None = None,
    reduction_method: Any = GradientAccumulationReductionMethod.SUM,
    name: str | None = None,
    *,
    pipeline_depth: Any = None,
) -> Any:
    """Returns an op that runs `repeat_count` rounds of a pipeline.

    In a round, `gradient_accumulation_count` micro-batches pass through all stages with the same
    weights. When training, their gradients are accumulated and then applied once.

    Args:
        computational_stages: Functions, each called once. The first takes `inputs` and an element
            of the infeed; each other takes what the one before returned. A list of functions is one
            stage whose members get the same arguments.
        gradient_accumulation_count: Micro-batches in a round, for each replica. It may be fed.
        gradient_accumulation_dtype: The type of the sums, or a function from a variable to one.
        repeat_count: Rounds in a run.
        batch_serialization_iterations: Multiplies the number of micro-batches.
        inputs: Values that every micro-batch gets. They are read once in a run.
        infeed_queue: Gives each micro-batch its data.
        outfeed_queue: Takes the last stage's outputs for each micro-batch.
        optimizer_function: Takes the last stage's outputs. Without it, nothing is trained.
        device_mapping: Each stage's shard; by default its own. Shards may repeat.
        pipeline_schedule: By default `Grouped`.
        outfeed_loss: Whether the outfeed takes the loss instead of the outputs.
        accumulate_outfeed: Whether the outfeed takes one sum for each round.
        accumulate_outfeed_dtype: The type of that sum, or a function from a tensor to one.
        outfeed_mask: True for each output that the outfeed is not to take.
        reduction_method: How gradients are accumulated.
        name: The name of the returned op.
        pipeline_depth: The older name of `gradient_accumulation_count`.

    The other arguments concern the IPU's compiler and memories, and change nothing.
    """
    if (gradient_accumulation_count is None) == (pipeline_depth is None):
        raise UserError(
            "gradient_accumulation_count must be specified, once: it is the number of "
            "micro-batches in a round. pipeline_depth is its older name."
        )
    if continuous_weight_updates:
        raise NotImplementedError("Continuous weight updates are currently not supported.")
    stages = _stages(computational_stages, device_mapping)
    for direction, options in (
        ("forward", forward_propagation_stages_poplar_options),
        ("backward", backward_propagation_stages_poplar_options),
    ):
        if options is not None and not (_is_list(options) and len(options) == len(stages)):
            raise UserError(
                f"{direction}_propagation_stages_poplar_options must be a list or a tuple with an "
                f"entry for each of the {len(stages)} stages."
            )
    if replicated_optimizer_state_sharding and offload_weight_update_variables is False:
        raise UserError("To be sharded over replicas, optimizer state must be offloaded.")
    schedule = PipelineSchedule(pipeline_schedule or PipelineSchedule.Grouped)
    method = GradientAccumulationReductionMethod.parse(reduction_method)
    if batch_serialization_iterations != 1 and method is not method.SUM:
        raise UserError("batch_serialization_iterations above 1 needs the reduction method SUM.")
    outfeed = rounds.Outfeed(
        outfeed_queue, outfeed_loss, outfeed_mask, accumulate_outfeed, accumulate_outfeed_dtype
    )
    _check_outfeed(outfeed, training=optimizer_function is not None)
    count = gradient_accumulation_count if pipeline_depth is None else pipeline_depth

    def build() -> Any:
        one_round = rounds.Round(
            stages,
            arguments.count(count, "gradient_accumulation_count", 1)
            * arguments.count(batch_serialization_iterations, "batch_serialization_iterations", 1),
            schedule.name.lower(),
            tf.nest.map_structure(tf.convert_to_tensor, arguments.as_list(inputs)),
            infeed_queue,
            outfeed,
            optimizer_function
            and rounds.Training(_checked(optimizer_function), method, gradient_accumulation_dtype),
        )
        return loops.repeat(arguments.count(repeat_count, "repeat_count", 0), one_round.trace)

    return tracing.returnable(tf.group(tracing.on_device(build), name=name or "pipeline"))


def _is_list(x: object) -> bool:
    return isinstance(x, list | tuple)


def _stages(functions: Sequence[Any], mapping: Sequence[Any] | None) -> list[rounds.Stage]:
    if not _is_list(functions):
        raise TypeError("computational_stages argument needs to be a list or a tuple of functions.")
    if len(functions) < 2:
        raise UserError(
            f"Pipeline requires at least two computational stages, but it has {len(functions)}. "
            "For one, use loops.repeat and GradientAccumulationOptimizerV2."
        )
    members = [arguments.as_list(stage) for stage in functions]
    if mapping is None:
        numbers = iter(range(sum(map(len, members))))
        mapping = [[next(numbers) for _ in stage] for stage in members]
    if not _is_list(mapping):
        raise TypeError(f"device_mapping argument needs to be a list or a tuple, not {mapping!r}.")
    shards = [arguments.as_list(entry) for entry in mapping]
    if list(map(len, shards)) != list(map(len, members)):
        raise UserError(
            f"Each stage must be mapped to an IPU, but device_mapping is {list(mapping)} for "
            f"{len(functions)} stages. A stage that is a list of functions takes a list of IPUs."
        )
    return [list(zip(*pair)) for pair in zip(members, shards)]


def _check_outfeed(outfeed: rounds.Outfeed, training: bool) -> None:
    if (outfeed.loss_only or outfeed.mask is not None) and not training:
        raise UserError("An optimizer_function must be provided for outfeed_loss or outfeed_mask.")
    if outfeed.loss_only and outfeed.mask is not None:
        raise UserError("Only one of `outfeed_loss` and `outfeed_mask` can be set.")
    if (outfeed.loss_only or outfeed.summed) and outfeed.queue is None:
        raise UserError("An outfeed_queue must be provided for outfeed_loss or accumulate_outfeed.")
    if outfeed.summed and outfeed.queue._mode is not IPUOutfeedMode.ALL:
        raise UserError("To accumulate the outfeed, it must be in IPUOutfeedMode ALL.")


def _checked(function: Callable[..., Any]) -> Callable[[Sequence[Any]], OptimizerFunctionOutput]:
    def call(outputs: Sequence[Any]) -> OptimizerFunctionOutput:
        result = arguments.call(function, outputs, {}, "optimizer_function")
        if not isinstance(result, OptimizerFunctionOutput):
            raise TypeError(
                "optimizer_function must return OptimizerFunctionOutput(optimizer, loss), not a "
                f"{type(result).__name__}."
            )
        return result

    return call
