"""Turns a named model function into an Estimator's model function."""

import dataclasses
import logging
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.backends import choice
from meshipu.compat.internals.estimator import hide_missing_params_warning
from meshipu.errors import LayoutWarning, UserError, check_count
from meshipu.estimator.batching import batches, inputs, padding
from meshipu.estimator.batching import features as feature_records
from meshipu.estimator.batching.examples import Examples
from meshipu.estimator.batching.metrics import WEIGHT, Means
from meshipu.estimator.hooks import LoweringHook
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.care import recorded
from meshipu.estimator.loop.noise import drawing_ops
from meshipu.estimator.loop.notes import Gauge, Note, NoteHook, Stride
from meshipu.estimator.model import (
    EVAL,
    PREDICT,
    TRAIN,
    BuiltModel,
    Model,
    add_training,
    call_model,
    examples_first,
    gradient_norm,
    model_arguments,
    widen,
)
from meshipu.estimator.tpu import Context
from meshipu.ir.layout import Layout, Pairs
from meshipu.named import mtf
from meshipu.named.lowering import Lowering
from meshipu.named.mesh_impl import MeshImpl
from meshipu.named.room import require_room, require_weights
from meshipu.passes.options import Options
from meshipu.runtime.devices import full_name
from meshipu.runtime.random import pick_seed

logger = logging.getLogger("meshipu")


def model_fn(
    model: Model,
    mesh_shape: Pairs = None,
    layout: Pairs = None,
    *,
    seed: int | None = None,
    batch_size: int | None = None,
    strict: bool = False,
    skip_input: bool = True,
    micro_batches: int | None = None,
    schedule: str | None = None,
    recompute: bool = False,
    shard_state: str | None = None,
    backend: str | None = None,
) -> Callable[..., Any]:
    """Returns a `model_fn` for an Estimator or a TPUEstimator, with its hooks wired.

    The mesh is folded onto the devices that the Estimator's session has, and a default session
    has one CPU device. `meshipu.run_config(mesh_shape)` gives it one for each mesh device.

    Args:
        model: A function of `mesh` and any of `features`, `labels`, `mode` and `params`, that
            returns a `ModelOutput`. Its features and labels have a static batch size.
        mesh_shape: Such as "replica:2,ipu:2". None is one device.
        layout: Such as "batch:replica,hidden:ipu".
        seed: By default the config's `tf_random_seed`, else the folder's, else a new one.
        batch_size: Needed only if neither the input's shape nor its `.batch(n)` gives it.
        strict: Whether a rule for a dimension that the model lacks is an error, or a warning.
        skip_input: False leaves the input where it starts, even if it is the one last read.

    `micro_batches`, `schedule`, `recompute`, `shard_state` and `backend` are as for `Lowering`.
    """
    model_arguments(model)
    options = _Options(
        model,
        Layout.parse(mesh_shape, layout),
        check_count("seed", seed, least=0),
        check_count("batch_size", batch_size),
        strict,
        skip_input,
        Options.parse(micro_batches, schedule, recompute, shard_state),
        choice.check(backend),
    )

    def named_model_fn(features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        batch = tf.nest.map_structure(_as_tensor, (features, labels))
        builder = _SpecBuilder(options, batch, mode, params, config)
        spec = {TRAIN: builder.train, EVAL: builder.evaluate, PREDICT: builder.predict}[mode]()
        return _for_tpu_estimator(spec) if hasattr(config, "tpu_config") else spec

    hide_missing_params_warning()
    return named_model_fn


@dataclasses.dataclass(frozen=True)
class _Options:
    model: Model
    layout: Layout
    seed: int | None
    batch_size: int | None
    strict: bool
    skip_input: bool
    compiler: Options
    backend: str | None


class _SpecBuilder:
    """Builds the spec for one mode in the current graph."""

    def __init__(self, options: _Options, batch: Any, mode: str, params: Any, config: Any) -> None:
        is_for_a_tpu = isinstance(params, Mapping) and params.get("use_tpu")
        if is_for_a_tpu and not isinstance(params.get("context"), Context):
            raise UserError(
                "Stock's TPUEstimator cannot put this model on a TPU. Use `meshipu run` or "
                "meshipu.activate() on the TPU's own host, with the xla back end. Or make the "
                "TPUEstimator with use_tpu=False and export_to_tpu=False."
            )
        self._options, self._batch, self._mode = options, batch, mode
        self._params = params
        self._caller = Caller.current()
        self._record = recorded(config.model_dir, self._caller.checkpoint_path)
        seeds = options.seed, tf.get_default_graph().seed, self._record.seed, pick_seed()
        self._seed = next(seed for seed in seeds if seed is not None)
        tf.set_random_seed(self._seed)
        # A server has one device, and none of the session options of training.
        self._exporting = mode == PREDICT and inputs.are_fed(batch) and not self._caller.keeps_mesh
        self._size = self._batch_size()
        if self._exporting:
            self._impl = MeshImpl([], [], [full_name("cpu:0")], backend="tensorflow")
        else:
            mesh, rules = options.layout.mesh.axes, options.layout.rules
            session, backend = config.session_config, options.backend
            self._impl = MeshImpl(mesh, rules, session_config=session, backend=backend)
        self._hooks: list[tf.train.SessionRunHook] = []

    def train(self) -> tf.estimator.EstimatorSpec:
        if self._caller.position and not self._options.skip_input:
            self._caller.position.leave_to_input()
        varying = batches.static_size(self._batch) is None
        batch = batches.pad(self._batch, self._size) if varying else self._batch
        built = self._call(batch)
        losses = widen(built.output.loss)
        loss = self._masked_mean(built, batch, losses) if varying else mtf.reduce_mean(losses)
        built = add_training(dataclasses.replace(built, loss=loss))
        norm, wanted = gradient_norm(built), tf.placeholder_with_default(False, [], "measures")
        lowering = self._lower(built)
        fetches = [loss, *lowering.summaries.values()]
        require_room(lowering, built.updates, fetches)
        length = self._loop_length()
        train_op, values = lowering.train_step(
            built.updates, fetches, length, sometimes=(wanted, [norm])
        )
        for name, value in zip(lowering.summaries, values[1:]):
            tf.summary.scalar(name, value)
        served = getattr(self._options.model, "served_features", lambda features: features)
        details = {
            "batch_size": self._size,
            "seed": self._seed,
            "model": getattr(self._options.model, "__name__", None),
            "mesh_shape": str(self._options.layout.mesh),
            "layout": self._options.layout.rules_text,
            "features": feature_records.describe(served(self._batch[0])),
        }
        stride = Stride(self._caller.steps_per_run, lambda steps: {length: steps})
        added = set(built.graph.all_variables).difference(built.variables)
        note = Note(
            details,
            stride=None if length is None else stride,
            gradient_norm=Gauge(values[-1], wanted),
            tokens=_tokens_in(batch),
            optimizer_state=tuple(variable.get_master().op.name for variable in added),
        )
        hooks = [*self._hooks, NoteHook(note)]
        return tf.estimator.EstimatorSpec(
            TRAIN, loss=values[0], train_op=train_op, training_hooks=hooks
        )

    def evaluate(self) -> tf.estimator.EstimatorSpec:
        means = Means(batches.every_example(self._scores, self._batch, self._size, any_size=False))
        return tf.estimator.EstimatorSpec(
            EVAL,
            loss=means.loss,
            eval_metric_ops=means.metric_ops,
            evaluation_hooks=[*self._hooks, means],
        )

    def predict(self) -> tf.estimator.EstimatorSpec:
        predictions = batches.every_example(
            self._predictions, self._batch, self._size, any_size=self._exporting
        )
        hooks = [*self._hooks, NoteHook(Note({"batch_size": self._size}))]
        return tf.estimator.EstimatorSpec(
            PREDICT, predictions=dict(predictions), prediction_hooks=hooks
        )

    def _loop_length(self) -> tf.Tensor | None:
        """Returns how many steps the training op should take, or None for one step and no loop.

        Call it once the model is built.
        """
        most = self._caller.steps_per_run
        # In a loop, random ops would draw other numbers after a resume.
        if most == 1 or drawing_ops():
            return None
        if summaries := tf.get_collection(tf.GraphKeys.SUMMARIES):
            # Fetched beside the loop, a summary of the input would take a batch away from it.
            if most is None:
                return None
            raise UserError(
                f"The TensorFlow summary {summaries[0].op.name!r} cannot be computed inside an "
                f"on-device loop of steps_per_run={most}. Use mtf.scalar_summary, "
                "or leave steps_per_run out."
            )
        return tf.placeholder_with_default(1, [], name="steps_per_run")

    def _batch_size(self) -> int:
        given = self._options.batch_size
        static = batches.static_size(self._batch)
        seen = static or inputs.dataset_batch_size(self._batch)
        if self._mode == TRAIN and given and seen and given != seen:
            # A pipeline may add rows after `.batch(n)`, so only a static size rules out more.
            if not static and given > seen:
                logger.warning("batch_size is %d, though the input is batched by %d.", given, seen)
                return given
            raise UserError(
                f"batch_size is {given}, but the input function gives batches of {seen}. "
                "Make them equal, or leave batch_size out."
            )
        in_params = self._params.get("batch_size") if isinstance(self._params, Mapping) else None
        if size := seen or given or in_params or self._record.batch_size:
            return int(size)
        if inputs.are_fed(self._batch):
            return 1
        raise UserError(
            "A model needs a fixed batch size, and the input's first dimension has none. End the "
            "input function with dataset.batch(n), or pass batch_size."
        )

    def _call(self, batch: Any) -> BuiltModel:
        params = self._params
        if isinstance(params, Mapping) and "batch_size" in params:
            params = {**params, "batch_size": batches.static_size(batch) or self._size}
        features, labels = batch
        return call_model(self._options.model, features, labels, self._mode, params)

    def _lower(self, built: BuiltModel) -> Lowering:
        require_weights(built.graph, self._impl)
        meshes = {built.mesh: self._impl}
        compiler = Options() if self._exporting else self._options.compiler
        options = {"seed": self._seed, **dataclasses.asdict(compiler)}
        if self._hooks:  # A further copy of the model, which has nothing new to warn of.
            with warnings.catch_warnings(action="ignore", category=LayoutWarning):
                return Lowering(built.graph, meshes, **options)
        lowering = Lowering(built.graph, meshes, strict=self._options.strict, **options)
        self._hooks.append(LoweringHook(lowering))
        if self._mode != TRAIN and len(set(self._impl.devices)) > 1:
            self._hooks.append(inputs.ReadFirst(self._batch))
        for variable in built.variables:
            if not variable.trainable:  # A warm start tells these from the optimizer's.
                tf.add_to_collection(tf.GraphKeys.MODEL_VARIABLES, variable.get_master())
        return lowering

    def _export(self, built: BuiltModel, tensors: Mapping[str, Any]) -> Any:
        lowering = self._lower(built)
        if not self._exporting:  # Another machine may serve it.
            require_room(lowering, [], tensors.values())
        return lowering.export_to_tf_tensor(tensors)

    def _masked_mean(self, built: BuiltModel, padded: Any, losses: Any) -> Any:
        """Averages over the real examples of a padded batch, or refuses a batch that is short."""
        examples = Examples(built.graph, padded, self._size)
        entries = built.padded.values if built.padded else losses
        real, axis = batches.count(self._batch), examples.axis(entries)
        if axis is not None and examples.apart([entries, *built.output.updates]):
            weights = tf.sequence_mask(real, self._size, losses.dtype) / tf.cast(real, losses.dtype)
            batch = entries.shape.dims[axis]
            shares = mtf.import_tf_tensor(built.mesh, weights, [batch])

            def mean(x: Any) -> Any:
                return mtf.reduce_sum(mtf.reduce_mean(x, output_shape=[batch]) * shares)

            return padding.over(*map(mean, built.padded.parts())) if built.padded else mean(losses)
        complaint = (
            f"training needs {self._size}: the loss is a scalar or combines examples, so padding "
            "would change it. Batch with drop_remainder=True, or return a loss for each example."
        )
        with tf.control_dependencies(
            [batches.require(tf.equal(real, self._size), real, complaint)]
        ):
            one = tf.cast(tf.identity(real) // self._size, losses.dtype)
        return mtf.reduce_mean(losses) * mtf.import_tf_tensor(built.mesh, one, [])

    def _scores(self, batch: Any) -> batches.Rows:
        built, size = self._call(batch), batches.static_size(batch) or self._size
        examples = Examples(built.graph, batch, size)
        loss = built.padded.values if built.padded else built.output.loss
        scores = {"loss": loss, **(built.output.metrics or {})}
        independent = examples.apart(scores.values())
        for name, x in list(scores.items()):
            labels = padding.labels_of(x) or (built.padded and built.padded.labels)
            if labels and padding.same_entries(x, labels):
                scores[name], scores[WEIGHT + name] = padding.Padded(widen(x), labels).parts()
        for name, x in scores.items():
            axis = examples.axis(x)
            kept = [] if axis is None else [x.shape.dims[axis]]
            scores[name] = mtf.reduce_mean(widen(x), output_shape=kept)
        exported = self._export(built, scores)
        rows = {name: tf.broadcast_to(exported[name], [size]) for name in scores}
        return batches.Rows(rows, independent)

    def _predictions(self, batch: Any) -> batches.Rows:
        built, size = self._call(batch), batches.static_size(batch) or self._size
        examples = Examples(built.graph, batch, size)
        independent = examples.apart((built.output.predictions or {}).values())
        predictions = examples_first(built.output, examples, size)
        exported = self._export(built, predictions)
        rows = {
            name: tf.ensure_shape(exported[name], x.shape.to_integer_list)
            for name, x in predictions.items()
        }
        return batches.Rows(rows, independent)


def _tokens_in(batch: Any) -> int | None:
    """A language model's batch has integer tokens `[batch, length]`, and a label for each."""
    features, labels = batch
    tokens: Any = features.get("tokens") if isinstance(features, Mapping) else features
    pair = tokens, labels
    if not all(isinstance(x, tf.Tensor) and x.dtype.is_integer and x.shape.rank == 2 for x in pair):
        return None
    return labels.shape.num_elements() if tokens.shape == labels.shape else None


def _as_tensor(x: Any) -> Any:
    return tf.constant(x) if isinstance(x, np.ndarray) else x


def _for_tpu_estimator(spec: tf.estimator.EstimatorSpec) -> Any:
    return tf.estimator.tpu.TPUEstimatorSpec(
        spec.mode,
        predictions=spec.predictions or None,
        loss=spec.loss,
        train_op=spec.train_op,
        eval_metrics=(lambda: spec.eval_metric_ops, []) if spec.mode == EVAL else None,
        export_outputs=spec.export_outputs,
        scaffold_fn=lambda: spec.scaffold,
        training_hooks=spec.training_hooks,
        evaluation_hooks=spec.evaluation_hooks,
        prediction_hooks=spec.prediction_hooks,
    )
