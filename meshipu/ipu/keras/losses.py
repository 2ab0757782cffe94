"""Losses that need more than labels and predictions, and are therefore layers."""

from meshipu.ipu.keras.layers.ctc import CTCLoss

__all__ = ["CTCLoss"]
