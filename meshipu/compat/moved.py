"""Private names that programs for TensorFlow 1 import, put back where they were."""

import importlib
from types import ModuleType
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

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
    undos.append(replace(BaseResourceVariable, "initialized_value", _initialized_value))
    return together(*undos, _lend_layers(importlib.import_module("tensorflow.python.keras.layers")))


def _initialized_value(variable: Any) -> Any:
    """Only reference variables have kept this method."""
    if tf.executing_eagerly_outside_functions():
        return variable.read_value()
    with tf.init_scope():
        is_ready = tf.is_variable_initialized(variable)
        return tf.cond(is_ready, variable.read_value, lambda: variable.initial_value)


def _lend_layers(module: ModuleType) -> Undo:
    """TensorFlow's own copy of Keras has kept few layers. Keras 2 loads if another is wanted."""

    def missing(name: str) -> Any:
        if name[:1].isupper() and hasattr(tf.keras.layers, name):
            return getattr(tf.keras.layers, name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    return replace(module, "__getattr__", missing)
