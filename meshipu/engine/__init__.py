"""Stages, and the one executor that places them on a mesh."""
