"""The real Mesh TensorFlow, imported after the names that it needs have been restored."""

import importlib
from typing import Any

from meshipu.compat.imports import mend_imports
from meshipu.compat.library import mend_library

mend_imports()

mtf: Any = importlib.import_module("mesh_tensorflow")
mend_library(mtf)
