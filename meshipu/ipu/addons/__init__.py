"""What programs import as `ipu_tensorflow_addons`."""

import sys

from meshipu.ipu import keras
from meshipu.ipu.addons import layers

__all__ = ["keras", "layers", "v1"]

# Under TensorFlow 2, the layers for graphs are one level down.
v1 = sys.modules[__name__]
