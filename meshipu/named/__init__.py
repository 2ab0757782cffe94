"""The Mesh TensorFlow front end: its corrections, our mesh implementation and the lowering."""

from meshipu.compat.mesh_tensorflow import mtf

__all__ = ["mtf"]
