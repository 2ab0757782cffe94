"""Keras 2 layers for IPU programs."""

from meshipu.ipu.keras import layers

__all__ = ["layers"]
