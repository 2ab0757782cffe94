"""Turns variables into constants, and wraps such a graph as a SavedModel."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.framework import convert_to_constants

SavedModel: Any = saved_model_pb2.SavedModel


def freeze_graph(graph_def: Any, outputs: Sequence[str], values: Mapping[str, Any]) -> Any:
    """Each variable's node becomes a constant of the same name. `values` has one for each."""

    def run(reads: Sequence[str]) -> list[Any]:
        return [values[x.removesuffix(":0").removesuffix("/Read/ReadVariableOp")] for x in reads]

    # TensorFlow uses the session for nothing but these reads.
    session = types.SimpleNamespace(run=run)
    return convert_to_constants.convert_variables_to_constants_from_session_graph(
        session, graph_def, list(outputs)
    )


def freeze_function(concrete: Any) -> Any:
    """The same for a function that was traced eagerly. It returns another."""
    return convert_to_constants.convert_variables_to_constants_v2(
        concrete, lower_control_flow=False
    )


def saved_model(graph_def: Any, signatures: Mapping[str, Any]) -> bytes:
    """The contents of `saved_model.pb`, which is all that a graph without variables needs."""
    about = {"tags": [tf.saved_model.SERVING], "tensorflow_version": tf.__version__}
    meta = tf.MetaGraphDef(meta_info_def=about, graph_def=graph_def, signature_def=signatures)
    model = SavedModel(saved_model_schema_version=1, meta_graphs=[meta])
    return bytes(model.SerializeToString())
