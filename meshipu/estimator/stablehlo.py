"""Exports a named model's predictions as StableHLO, which runs without TensorFlow."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.backends.bridge import XlaBackend
from meshipu.backends.bridge.calls import Calls, to_stablehlo
from meshipu.errors import UserError, import_extra
from meshipu.estimator.batching import features as feature_records
from meshipu.estimator.batching.examples import Examples
from meshipu.estimator.model import PREDICT, Model, call_model, examples_first
from meshipu.ir import ops
from meshipu.ir.program import needed
from meshipu.named.compiled import Compiled
from meshipu.named.table import TABLE
from meshipu.named.translation import Translation
from meshipu.named.weightless import weightless
from meshipu.passes.options import Context
from meshipu.runtime.host_ops import ancestors

FORMAT, VERSION = "meshipu.stablehlo", 1


def files(model: Model, params: Any, checkpoint_path: str) -> dict[str, bytes]:
    """Those of an export, by name. docs/formats.md describes them."""
    import_extra("jax", "xla", "An export as StableHLO")
    record = checkpoint.read_record(checkpoint_path)
    if not (record and record.features):
        raise UserError(f"'{checkpoint_path}' does not record the shapes of its features.")
    size = params.get("batch_size") if isinstance(params, Mapping) else None
    with weightless():
        features = feature_records.placeholders(record.features, size=size or record.batch_size)
        return _files(model, features, params, tf.train.load_checkpoint(checkpoint_path))


def _files(model: Model, features: Any, params: Any, reader: Any) -> dict[str, bytes]:
    from meshipu.backends.xla.exporting import export_function

    named = features if isinstance(features, dict) else {"features": features}
    size = next(iter(named.values())).shape[0]
    built = call_model(model, features, None, PREDICT, params)
    predictions = examples_first(built.output, Examples(built.graph, (features, None), size), size)
    whole = Translation(built.graph, built.graph.operations, None, TABLE).finish(
        predictions.values()
    )
    request = Compiled(whole, Context(), XlaBackend()).request([], predictions.values(), alone=True)
    instructions = needed(request.program.instructions, request.program.results)
    for x in (x for x in instructions if isinstance(x.op, ops.Print | ops.Write)):
        raise UserError(
            f"Operation {x.origin.name!r} is a {x.op.name}, which StableHLO cannot hold."
        )
    calls = Calls(whole.symbols)
    calls.add(instructions)
    inputs = list(dict.fromkeys(x.op.tensor for x in instructions if isinstance(x.op, ops.Input)))
    prepare = _as_function(list(named.values()), [whole.symbols[x] for x in inputs], reader)
    specs = [tf.TensorSpec.from_tensor(x) for x in named.values()]
    prepared = to_stablehlo(prepare, specs, "the TensorFlow ops that come before the model")
    read = {v for x in instructions if isinstance(x.op, ops.Read) for v in x.op.variables}
    stored = {x: v.get_master().name.removesuffix(":0") for v, x in whole.variables.items()}
    shapes = {stored[x]: v.shape.to_integer_list for v, x in whole.variables.items() if x in read}
    weights = {name: _weight(reader, name, shape) for name, shape in shapes.items()}
    exported, signature = export_function(
        request.program, calls.symbols, prepared, inputs, list(named), stored, weights, predictions
    )
    np.savez(packed := io.BytesIO(), **weights)  # type: ignore[arg-type]
    about = json.dumps({"format": FORMAT, "version": VERSION, **signature}, indent=1)
    return {
        "model.jax": bytes(exported.serialize()),
        "model.mlirbc": exported.mlir_module_serialized,
        "weights.npz": packed.getvalue(),
        "signature.json": f"{about}\n".encode(),
    }


def _weight(reader: Any, name: str, shape: list[int]) -> np.ndarray:
    """NumPy's files have no bfloat16, and float32 holds it exactly."""
    if (found := reader.get_variable_to_shape_map().get(name)) != shape:
        own = "no such variable" if found is None else f"shape {found}"
        raise UserError(
            f"The model has a variable {name!r} of shape {shape}, but the checkpoint has {own}. "
            "Export with training's settings."
        )
    value = np.asarray(reader.get_tensor(name))
    return value.astype(np.float32) if value.dtype.name == "bfloat16" else value


def _as_function(
    features: Sequence[tf.Tensor], wanted: Sequence[tf.Tensor], reader: Any
) -> Callable[..., list[tf.Tensor]]:
    """The ops that lead from the features to `wanted`, with constants for their variables."""
    variables = {x.op for x in tf.global_variables()}
    reads = {
        x.outputs[0]: _weight(reader, x.inputs[0].op.name, x.outputs[0].shape.as_list())
        for x in ancestors(wanted)
        if x.type == "ReadVariableOp" and x.inputs[0].op in variables
    }
    names = [tf.identity(x).name for x in wanted]
    definition = tf.get_default_graph().as_graph_def()

    def run(*given: tf.Tensor) -> list[tf.Tensor]:
        swaps = {x.name: y for x, y in zip(features, given)}
        swaps |= {x.name: tf.cast(tf.constant(value), x.dtype) for x, value in reads.items()}
        return list(tf.import_graph_def(definition, swaps, names))

    whole = tf.wrap_function(run, [tf.TensorSpec.from_tensor(x) for x in features])
    return whole.prune(list(whole.inputs[: len(features)]), list(whole.outputs))
