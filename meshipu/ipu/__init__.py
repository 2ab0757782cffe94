"""Graphcore's IPU programming model, on logical devices."""
