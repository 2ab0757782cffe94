"""Checks that a named model trains the same way under other layouts as on one device."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.backends import choice
from meshipu.errors import UserError, check_count
from meshipu.estimator.batching.batches import refusals
from meshipu.estimator.model import TRAIN, Model, add_training, call_model, optimizer_of, widen
from meshipu.ir.layout import Layout
from meshipu.named import mtf
from meshipu.named.checking.check import compare, default_tolerance
from meshipu.named.checking.layouts import covering_layouts
from meshipu.named.checking.report import CheckReport
from meshipu.named.checking.step import LoweredStep, Step
from meshipu.named.corrections.indices import checked_indices
from meshipu.passes.options import Options

logger = logging.getLogger("meshipu")
# As many as a generated layout may have.
_DEVICES = 8


def check_layouts(
    model: Model,
    batches: Iterable[tuple[Any, Any]],
    layouts: Sequence[tuple[Any, Any]] | None = None,
    *,
    params: Any = None,
    seed: int = 0,
    tolerance: float | None = None,
    check_indices: bool = False,
    micro_batches: int | None = None,
    schedule: str | None = None,
    recompute: bool = False,
    shard_state: str | None = None,
    backend: str | None = None,
) -> CheckReport:
    """Trains `model` on one device and under each layout, and compares the steps.

    Args:
        model: A named model function.
        batches: One `(features, labels)` pair for each step: NumPy arrays, or any nest of them.
        layouts: `(mesh_shape, layout)` pairs. By default, a few that split every dimension.
        params: Passed to the model.
        seed: Fixes the initial weights and dropout.
        tolerance: The largest relative difference allowed. By default 1e-4, or 2e-2 if the model
            uses float16, or 1e-1 if it uses bfloat16.
        check_indices: Whether to refuse an index out of range in gathers of activations too.
        backend: As for `MeshImpl`.

    `micro_batches`, `schedule`, `recompute` and `shard_state` are as for `Lowering`. They apply
    to each layout, and not to the one device.
    """
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise UserError(f"The tolerance must be a positive number, not {tolerance}.")
    if check_count("seed", seed, least=0) is None:
        raise UserError("A check needs a seed, so that every layout draws the same numbers.")
    count = batches.cardinality() if isinstance(batches, tf.compat.v2.data.Dataset) else 0
    if count == tf.data.INFINITE_CARDINALITY:
        raise UserError("The batches never end. Give one for each step, as by dataset.take(3).")
    options = Options.parse(micro_batches, schedule, recompute, shard_state)
    wanted = None if layouts is None else [_parse(pair) for pair in layouts]
    batches = list(batches)
    arrays = _arrays(batches)

    def build() -> Step:
        with checked_indices() if check_indices else contextlib.nullcontext():
            return _build_step(model, batches[0], params)

    # JAX's number of CPU devices is fixed by its first mesh, which is not to be the smallest.
    choice.resolve(backend).expect(max((x.mesh.size for x in wanted or ()), default=_DEVICES))
    one = LoweredStep(build, Layout(), seed, Options(), backend)
    tolerance = tolerance or default_tolerance(one.step.mesh.graph)
    wanted = covering_layouts(one.step.mesh.graph) if wanted is None else wanted
    if not wanted or any(layout.mesh.size == options.micro_batches == 1 for layout in wanted):
        raise UserError(
            "There is nothing to compare one device with. Give a mesh of several devices, or a "
            "model that has a dimension to split."
        )
    results = []
    for layout in wanted:
        logger.info("Checking %s on the mesh %s.", layout.rules_text or "no rules", layout.mesh)
        with refusals():
            results.append(
                compare(one, LoweredStep(build, layout, seed, options, backend), arrays, tolerance)
            )
    return CheckReport(len(batches), seed, tolerance, tuple(results))


def _parse(pair: Any) -> Layout:
    if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
        raise UserError(f"Give each layout as a pair like ('x:2', 'batch:x'), not as {pair!r}.")
    return Layout.parse(*pair)


def _arrays(batches: Sequence[Any]) -> list[list[np.ndarray]]:
    if not batches or not all(isinstance(b, tuple | list) and len(b) == 2 for b in batches):
        raise UserError("Give the batches as a list of one or more (features, labels) pairs.")
    arrays = [[np.asarray(x) for x in tf.nest.flatten(b) if x is not None] for b in batches]
    shapes = [[x.shape for x in batch] for batch in arrays]
    for number, found in enumerate(shapes, 1):
        if found != shapes[0]:
            raise UserError(
                f"Batch {number} has the shapes {found}, but the first has {shapes[0]}."
            )
    return arrays


def _build_step(model: Model, batch: Any, params: Any) -> Step:
    def placeholder(x: Any) -> tf.Tensor | None:
        return None if x is None else tf.placeholder(np.asarray(x).dtype, np.shape(x))

    features, labels = inputs = tf.nest.map_structure(placeholder, batch)
    built = call_model(model, features, labels, TRAIN, params)
    optimizer = _GivenGradients(optimizer_of(built.output))
    output = dataclasses.replace(built.output, optimizer=optimizer)
    loss = mtf.reduce_mean(widen(output.loss))
    built = add_training(dataclasses.replace(built, output=output, loss=loss))
    return Step(
        mesh=built.mesh,
        inputs=[x for x in tf.nest.flatten(inputs) if x is not None],
        loss=loss,
        gradients=built.gradients,
        given_gradients=optimizer.given,
        use_given=optimizer.use_given,
        updates=built.updates,
        statistics=frozenset(v.name for v in built.variables if not v.trainable),
    )


class _GivenGradients:
    """An optimizer whose gradients can be swapped for fed ones."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.use_given = tf.placeholder(tf.bool, [])
        self.given: dict[str, tf.Tensor] = {}
        if hasattr(optimizer, "gradients"):
            self.gradients = optimizer.gradients

    def apply_grads(self, grads: Sequence[Any], variables: Sequence[Any]) -> Any:
        use_given = mtf.import_tf_tensor(grads[0].mesh, self.use_given)
        chosen = []
        for grad, variable in zip(grads, variables):
            sizes = grad.shape.to_integer_list
            given = tf.placeholder_with_default(tf.zeros(sizes, grad.dtype), sizes)
            self.given[variable.name] = given
            chosen.append(
                mtf.where(use_given, mtf.import_tf_tensor(grad.mesh, given, grad.shape), grad)
            )
        return self._optimizer.apply_grads(chosen, variables)
