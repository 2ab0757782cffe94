"""Fused attention. `passes/attention` finds it in a program."""
