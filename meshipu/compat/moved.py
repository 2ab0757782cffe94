"""Private names that programs for TensorFlow 1 import, put back where they were."""

import importlib
import pkgutil
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

from meshipu.compat.aliases import alias_modules
from meshipu.compat.patching import Undo, replace, supply, together

_PRIVATE = "tensorflow.python"


def _public(names: str, below: str = "") -> dict[str, str]:
    return {name: f"tensorflow.compat.v1:{below}{name}" for name in names.split()}


# Below `tensorflow.python`: each module's lost names, with where they are now.
_MOVED = {
    "framework.graph_util": _public("convert_variables_to_constants", "graph_util."),
    "framework.ops": {
        **_public("IndexedSlices Tensor convert_to_tensor_or_indexed_slices"),
        "IndexedSlicesValue": f"{_PRIVATE}.framework.indexed_slices:IndexedSlicesValue",
    },
    "ops.array_ops": _public("stack unstack"),
    "ops.control_flow_ops": _public("Assert case cond switch_case while_loop"),
    "ops.random_ops": _public("random_crop"),
    "ops.variable_scope": {
        **_public("disable_resource_variables enable_resource_variables"),
        "variable": "tensorflow.compat.v1:Variable",
    },
    "ops.variables": {
        "RefVariable": f"{_PRIVATE}.ops.ref_variable:RefVariable",
        "VariableV1": "tensorflow.compat.v1:Variable",
    },
    "pywrap_tensorflow": _public("NewCheckpointReader", "train."),
}
_MOVED_MODULES = {
    "tensorflow.pywrap_tensorflow": f"{_PRIVATE}.pywrap_tensorflow",
    f"{_PRIVATE}.distribute.distribution_strategy_context": f"{_PRIVATE}.distribute.distribute_lib",
    f"{_PRIVATE}.training.gen_training_ops": f"{_PRIVATE}.ops.gen_training_ops",
    f"{_PRIVATE}.training.tracking": f"{_PRIVATE}.trackable",
    f"{_PRIVATE}.training.training_ops": f"{_PRIVATE}.ops.gen_training_ops",
    # TensorFlow's own `layers.normalization` looks here.
    "tf_keras.legacy_tf_layers": "tf_keras.src.legacy_tf_layers",
}


def put_back() -> Undo:
    return together(
        *(
            supply(importlib.import_module(f"{_PRIVATE}.{path}"), name, pkgutil.resolve_name(home))
            for path, names in _MOVED.items()
            for name, home in names.items()
        ),
        replace(BaseResourceVariable, "initialized_value", _initialized_value),
        alias_modules(_MOVED_MODULES),
    )


def _initialized_value(variable: Any) -> Any:
    """Only reference variables have kept this method."""
    if tf.executing_eagerly_outside_functions():
        return variable.read_value()
    with tf.init_scope():
        is_ready = tf.is_variable_initialized(variable)
        return tf.cond(is_ready, variable.read_value, lambda: variable.initial_value)
