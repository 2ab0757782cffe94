"""Turns traced IPU programs into programs of the engine. Nothing here is public."""
