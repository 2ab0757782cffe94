"""Splits a batch over time, and a model over the stages of a pipeline."""
