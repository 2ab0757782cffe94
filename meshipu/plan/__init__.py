"""Meshes, layouts and programs as plain values. Nothing here needs TensorFlow."""
