"""Lets an export take any number of examples, though its spec was wired for one batch size."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.estimator.batching import batches
from meshipu.runtime.host_ops import Replay, ancestors
from meshipu.runtime.variables import SlicedVariable

_Outputs = tf.estimator.export


def for_any_batch(build: Callable[[Any], Any], features: Any) -> Any:
    """Returns the spec `build(features)`, with its outputs computed a batch at a time.

    That is if the features have any number of rows, and every output has the same fixed number.
    """
    flat = [x for x in tf.nest.flatten(features) if isinstance(x, tf.Tensor)]
    if not flat or batches.static_size(flat) is not None:
        return build(features)
    seen = tf.nest.map_structure(_passed_through, features)
    inputs = [x for x in tf.nest.flatten(seen) if isinstance(x, tf.Tensor)]
    spec = build(seen)
    signatures = {name: _tensors_of(each) for name, each in (spec.export_outputs or {}).items()}
    has_mesh = any(isinstance(x, SlicedVariable) for x in tf.global_variables())
    if not (has_mesh and all(signatures.values())):
        return spec
    outputs = {x.name: x for tensors in signatures.values() for x in tensors.values()}
    sizes = {x.shape.as_list()[0] if x.shape.rank else None for x in outputs.values()}
    is_static = all(x.shape.is_fully_defined() for x in outputs.values())
    reached = {x.op for x in inputs}.intersection(ancestors(outputs.values()))
    if len(sizes) != 1 or not (size := sizes.pop()) or not (is_static and reached):
        return spec

    def repeat(batch: Any) -> batches.Rows:
        if batches.static_size(batch) != size:
            raise ValueError(f"The model's batch has {size} examples.")
        replay = Replay({x.op: tf.identity(new).op for x, new in zip(inputs, batch)})
        values = {name: tf.ensure_shape(replay(x), x.shape) for name, x in outputs.items()}
        return batches.Rows(values, independent=False)

    try:
        rows = batches.every_example(repeat, flat, size, any_size=True)
    except ValueError:  # The outputs' rows are not the examples, or the ops cannot be repeated.
        return spec
    return spec._replace(
        export_outputs={
            name: _like(spec.export_outputs[name], {k: rows[x.name] for k, x in tensors.items()})
            for name, tensors in signatures.items()
        }
    )


def _passed_through(x: Any) -> Any:
    return tf.identity(x) if isinstance(x, tf.Tensor) else x


def _tensors_of(output: Any) -> Mapping[str, tf.Tensor]:
    if type(output) is _Outputs.PredictOutput:
        return output.outputs
    if type(output) in (_Outputs.ClassificationOutput, _Outputs.RegressionOutput):
        fields = {name: getattr(output, name, None) for name in ("scores", "classes", "value")}
        return {name: x for name, x in fields.items() if x is not None}
    return {}


def _like(output: Any, tensors: Mapping[str, tf.Tensor]) -> Any:
    kind = type(output)
    return kind(dict(tensors)) if kind is _Outputs.PredictOutput else kind(**tensors)
