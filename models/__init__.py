"""Example models, written on the public API alone."""
