"""Keras 2 for IPU programs. It is also `keras.ipu`."""

from meshipu.ipu.keras import extensions, layers, losses, optimizers
from meshipu.ipu.keras._classes import refused
from meshipu.ipu.keras._models.calls import PipelineStage
from meshipu.ipu.keras._models.options import ReplicatedMetricReductionMethod
from meshipu.ipu.keras._models.records import (
    FunctionalLayerPipelineStageAssignment,
    FunctionalNestedModelPipelineStageAssignment,
    ModelLayerPipelineStageAssignment,
    NestedModelPipelineStageAssignment,
    SequentialLayerPipelineStageAssignment,
    SequentialNestedModelPipelineStageAssignment,
)

__all__ = [
    "FunctionalLayerPipelineStageAssignment",
    "FunctionalNestedModelPipelineStageAssignment",
    "ModelLayerPipelineStageAssignment",
    "NestedModelPipelineStageAssignment",
    "PipelineStage",
    "ReplicatedMetricReductionMethod",
    "SequentialLayerPipelineStageAssignment",
    "SequentialNestedModelPipelineStageAssignment",
    "extensions",
    "layers",
    "losses",
    "optimizers",
]

_ADVICE = "Make a tf.keras model in an IPUStrategy's scope, and set its options there."
Model, Sequential, PipelineModel, PipelineSequential = (
    refused(f"ipu.keras.{name}", _ADVICE)
    for name in ("Model", "Sequential", "PipelineModel", "PipelineSequential")
)
