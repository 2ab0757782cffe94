"""Private names that programs for TensorFlow 1 import, put back where they were."""

import importlib
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.patching import Undo, replace, together

# Below `tensorflow.python`: each module's lost names, with their names in `compat.v1`.
_MOVED = {
    "framework.ops": {x: x for x in ("IndexedSlices", "Tensor")},
    "ops.array_ops": {x: x for x in ("stack", "unstack")},
    "ops.control_flow_ops": {x: x for x in ("Assert", "case", "cond", "switch_case", "while_loop")},
    "ops.variable_scope": {"variable": "Variable"},
    "ops.variables": {"VariableV1": "Variable"},
}


def put_back() -> Undo:
    undos = []
    for path, names in _MOVED.items():
        module = importlib.import_module(f"tensorflow.python.{path}")
        lost = [name for name in names if not hasattr(module, name)]
        undos += [replace(module, name, getattr(tf, names[name])) for name in lost]
    return together(*undos, _lend_layers(importlib.import_module("tensorflow.python.keras.layers")))


def _lend_layers(module: ModuleType) -> Undo:
    """TensorFlow's own copy of Keras has kept few layers. Keras 2 loads if another is wanted."""

    def missing(name: str) -> Any:
        if name[:1].isupper() and hasattr(tf.keras.layers, name):
            return getattr(tf.keras.layers, name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    return replace(module, "__getattr__", missing)
