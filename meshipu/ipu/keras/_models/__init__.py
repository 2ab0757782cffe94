"""Runs Keras models on IPUs. `meshipu.ipu.keras` exports what is public."""
