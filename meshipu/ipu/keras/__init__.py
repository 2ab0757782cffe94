"""Keras 2 layers for IPU programs."""

from meshipu.ipu.keras import layers, losses, optimizers

__all__ = ["layers", "losses", "optimizers"]
