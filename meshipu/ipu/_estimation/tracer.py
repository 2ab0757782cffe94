"""Makes an IPU estimator's loop of its model function. Each kind of function has a subclass."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.graphs import set_device
from meshipu.errors import UserError
from meshipu.estimator.arguments import parameters_of
from meshipu.estimator.batching import features as feature_records
from meshipu.estimator.loop.notes import Stride
from meshipu.ipu._core import markers, system, tags
from meshipu.ipu._estimation.call import Call, Loop
from meshipu.ipu._estimation.supply import Supply
from meshipu.ipu._tracing import tracing
from meshipu.ipu.config import system_of
from meshipu.ipu.ipu_run_config import IPURunConfig, RunConfig
from meshipu.ipu.scopes import ipu_scope

TRAIN = tf.estimator.ModeKeys.TRAIN
EVAL = tf.estimator.ModeKeys.EVAL
PREDICT = tf.estimator.ModeKeys.PREDICT


class Tracer(abc.ABC):
    """All that differs between IPU estimators. It keeps nothing about any one graph.

    Attributes:
        config: The estimator's, like `params`.
        options: The config's IPU part.
        system: The IPUs that the options ask for.
    """

    def __init__(self, model_fn: Callable[..., Any], config: Any, params: Any) -> None:
        if not isinstance(config, RunConfig):
            raise UserError(
                "`config` must be provided with type `ipu.ipu_run_config.RunConfig`, but it is "
                f"{'None' if config is None else f'a {type(config).__module__} one'}."
            )
        if isinstance(params, dict) and "input_fn" in params:
            raise UserError("['input_fn'] are reserved keys. Leave them out of `params`.")
        parameters_of(model_fn)
        self._model_fn, self.config, self.params = model_fn, config, params
        self.options: IPURunConfig = config.ipu_run_config
        given = self.options.ipu_options
        self.system = system.System() if given is None else system_of(given)

    def params_in(self, mode: str, params: Any) -> Any:
        """What input and model functions are given. `params` is a copy, and may be changed."""
        return params

    def compile(self, call: Call) -> Loop:
        traced = []

        def computation() -> Any:
            traced.append(self._trace(call))
            return traced[0].program

        with ipu_scope(f"/device:IPU:{self.options.ordinal}"):
            program = tracing.compile_program(computation, [], self._first_iteration(call))
        return dataclasses.replace(traced[0], program=program)

    def serving_spec(self, features: Any, mode: str, params: Any, config: Any) -> Any:
        if mode != PREDICT:
            raise UserError(f"An IPU estimator exports only its predictions, not mode {mode!r}.")
        with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
            spec = self._serve(features, params, config)
        for op in tf.get_default_graph().get_operations():
            if tags.is_ipu(op):  # A server has no such device.
                set_device(op, "")
        return spec

    def details(self, supply: Supply) -> dict[str, Any]:
        """Fields of the checkpoint's record."""
        spec, options = supply.element_spec, self.options
        features = spec[0] if isinstance(spec, tuple) else spec
        return {
            "model": getattr(self._model_fn, "__name__", None),
            "mesh_shape": f"replica:{options.num_replicas},ipu:{options.num_shards}",
            "features": feature_records.describe(features),
        }

    def stride(self, supply: Supply) -> Stride:
        return Stride(supply.steps)

    def split(self, rows: Any, single: bool) -> Iterator[Any]:
        """Cuts one host call's predictions into what `predict` yields."""
        replicas = self.options.num_replicas
        if replicas > 1 and not single:
            return pieces_of(rows, replicas)
        batches = pieces_of(rows)
        return itertools.chain(*map(pieces_of, batches)) if single and replicas == 1 else batches

    @abc.abstractmethod
    def _trace(self, call: Call) -> Loop:
        """Builds the loop, inside the compiled program."""

    @abc.abstractmethod
    def _serve(self, features: Any, params: Any, config: Any) -> tf.estimator.EstimatorSpec:
        """Builds the predictions of one batch from plain ops."""

    def _first_iteration(self, call: Call) -> tf.Tensor:
        """Where random numbers start, so that a resumed run draws those it would have drawn."""
        return call.first_step

    def _check_replication(self, ops: Sequence[tf.Operation]) -> None:
        if self.options.num_replicas > 1 and not markers.meets_replicas(ops):
            raise UserError(
                "This is not a valid replicated training graph: nothing sums or averages over the "
                "replicas, so each would learn alone. Wrap the optimizer in CrossReplicaOptimizer."
            )


def pieces_of(arrays: Any, size: int | None = None) -> Iterator[Any]:
    """Cuts a nest of arrays into its rows, or into runs of `size` rows. Scalars stay whole."""
    flat = tf.nest.flatten(arrays)
    lengths = {len(x) if x.ndim else None for x in flat}
    if len(lengths) > 1:
        shapes = tf.nest.map_structure(lambda x: str(list(x.shape)), arrays)
        raise UserError(
            f"The predictions of a batch have the shapes {shapes}. Give each a row for every "
            "example, or pass yield_single_examples=False."
        )
    if (length := lengths.pop()) is None:
        yield arrays
        return
    for start in range(0, length, size or 1):
        rows = slice(start, start + size) if size else start
        yield tf.nest.pack_sequence_as(arrays, [x[rows] for x in flat])
