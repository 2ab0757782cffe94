"""Fused attention. `recognition` and `masks` are the pass, which needs no JAX."""
