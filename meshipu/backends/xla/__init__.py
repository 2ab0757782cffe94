"""Compiles a local program once, for all devices, with JAX as the binding to XLA.

Nothing here imports TensorFlow. `backends/bridge` lets TensorFlow's sessions drive it.
"""
