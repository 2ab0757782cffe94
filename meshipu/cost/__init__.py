"""Predicts time and memory, and searches layouts. It needs no TensorFlow."""
