"""The Mesh TensorFlow front end: its corrections, our mesh implementation and the lowering."""

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.named import attach, corrections, library

corrections.apply()
library.apply()
attach.apply()

__all__ = ["mtf"]
