"""Exports inference for TensorFlow Serving: a SavedModel that holds its weights, for any CPU."""

from meshipu.ipu.serving._exports import export_keras, export_pipeline, export_single_step

__all__ = ["export_keras", "export_pipeline", "export_single_step"]
