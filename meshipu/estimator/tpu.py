"""TPUEstimator on our engine: one replica gets each whole batch, and the mesh splits the work.

A program that trains by summing over shards, instead of with a mesh, gets its shards.
"""

import contextlib
import contextvars
import copy
import functools
import inspect
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat import tpu
from meshipu.compat.internals import exporting, graphs
from meshipu.compat.internals.estimator import Overridable, with_signature_of
from meshipu.errors import UserError, check_count
from meshipu.estimator import attached
from meshipu.estimator.loop.guard import Guard
from meshipu.estimator.loop.notes import Course, Note, NoteHook
from meshipu.estimator.shards import Shards
from meshipu.runtime.host_ops import ancestors

TPUEstimator = tf.estimator.tpu.TPUEstimator

_Modes = tf.estimator.ModeKeys
_Feeding = tf.estimator.tpu.InputPipelineConfig
_BATCH_SIZES = {
    _Modes.TRAIN: "train_batch_size",
    _Modes.EVAL: "eval_batch_size",
    _Modes.PREDICT: "predict_batch_size",
}
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_STOCK_ARGUMENTS = inspect.signature(TPUEstimator.__init__)
_in_model_fn = contextvars.ContextVar("in_model_fn", default=False)


@dataclass(frozen=True)
class Context:
    """`params["context"]`: one host, which has `TPUConfig.num_shards` cores, or else one."""

    num_replicas: int
    num_hosts = 1
    current_host = 0

    @property
    def num_of_replicas_per_host(self) -> int:
        return self.num_replicas

    @property
    def device_assignment(self) -> Any:
        return tpu.LogicalAssignment(self.num_replicas)

    def current_input_fn_deployment(self) -> tuple[str, int, int, int]:
        """The input's device, this call's index, the number of calls, and the replicas fed."""
        return _HOST, 0, 1, self.num_replicas

    def device_for_replica(self, replica_id: int) -> tuple[str, int]:
        return _HOST, replica_id

    def tpu_host_placement_function(self, host_id: int) -> str:
        return _HOST


class _NeedsShards(BaseException):
    """A model function sums over shards. Neither it nor stock is to take this for an error."""


class LogicalTPUEstimator(Overridable, tf.estimator.tpu.TPUEstimator):
    """Takes stock's CPU path, and adds what a model function finds on a TPU.

    With `use_tpu` and a config that names a TPU which is not ours to drive, it changes nothing.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        bound = _STOCK_ARGUMENTS.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = {name: value for name, value in bound.arguments.items() if name != "self"}
        config = given["config"]
        self._context: Context | None = None
        self._loop: _Loop | None = None
        self._mode: str | None = None
        self._has_shards = False
        # Stock explains what is wrong with any other config.
        if isinstance(config, tf.estimator.tpu.RunConfig) and (
            not given["use_tpu"] or attached.runs_here(config)
        ):
            if given["use_tpu"]:
                config = tpu.without_tpu(config)
            self._context = Context(config.tpu_config.num_shards or 1)
            self._asked = dict(given)
            for name in _BATCH_SIZES.values() if given["use_tpu"] else ():
                check_count(name, given[name])
            whole_batches = config.tpu_config._replace(
                eval_training_input_configuration=_Feeding.PER_HOST_V1
            )
            given |= dict.fromkeys(("use_tpu", "eval_on_tpu", "export_to_tpu"), False)
            given |= {
                "model_fn": self._on_the_mesh(given["model_fn"]),
                "config": config.replace(tpu_config=whole_batches),
                "export_to_cpu": True,
            }
        super().__init__(**given)

    def train(
        self,
        input_fn: Callable[..., Any],
        hooks: Iterable[Any] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Any = None,
    ) -> Any:
        hooks = list(hooks or ())
        if self._context:
            iterations = self.config.tpu_config.iterations_per_loop
            # Without `use_tpu`, a program that left the default expects its hooks at every step.
            if self._asked["use_tpu"] or iterations != tf.estimator.tpu.TPUConfig()[0]:
                self._loop = _Loop(iterations, self.config, hooks, steps, max_steps)
        try:
            input_fn = self._fed(input_fn, _Modes.TRAIN)
            with contextlib.suppress(_NeedsShards):
                return super().train(input_fn, hooks, steps, max_steps, saving_listeners)
            self._has_shards = True
            return super().train(input_fn, hooks, steps, max_steps, saving_listeners)
        finally:
            self._loop = None

    def evaluate(self, input_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self._fed(input_fn, _Modes.EVAL), *args, **kwargs)

    def predict(self, input_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        return super().predict(self._fed(input_fn, _Modes.PREDICT), *args, **kwargs)

    def _fed(self, input_fn: Callable[..., Any], mode: str) -> Any:
        if not self._context or not callable(input_fn):
            return input_fn
        if self._means_a_tpu(mode) and self._asked[_BATCH_SIZES[mode]] is None:
            raise UserError(f"With use_tpu, TPUEstimator needs its {_BATCH_SIZES[mode]}.")

        def with_context(params: Any, **arguments: Any) -> Any:
            self._mode = mode
            params = _extended(params, context=self._context)
            if not (
                mode == _Modes.TRAIN and self._has_shards and self._feeds(_Feeding.PER_HOST_V2)
            ):
                return input_fn(params=params, **arguments)
            dataset = input_fn(params=self._for_a_shard(params), **arguments)
            if not isinstance(dataset, tf.compat.v2.data.Dataset):
                raise UserError("With PER_HOST_V2, the input function must return a Dataset.")
            return dataset.batch(self._shard_count, drop_remainder=True)

        return with_signature_of(input_fn, with_context)

    def _means_a_tpu(self, mode: str | None) -> bool:
        """Whether the program expects a TPU to run this mode."""
        return bool(self._asked["use_tpu"] and (mode != _Modes.EVAL or self._asked["eval_on_tpu"]))

    def _on_the_mesh(self, model_fn: Callable[..., Any]) -> Any:
        def with_context(params: Any, **arguments: Any) -> Any:
            use_tpu = self._means_a_tpu(self._mode) and not exporting.in_progress.get()
            params, rows = _extended(params, context=self._context, use_tpu=use_tpu), None
            if use_tpu and self._mode == _Modes.PREDICT:
                size = self._asked["predict_batch_size"]
                arguments["features"], rows = _padded(arguments["features"], size)
            outside = _in_model_fn.set(True)
            try:
                if use_tpu and self._mode == _Modes.TRAIN and self._shard_count > 1:
                    spec = self._on_shards(model_fn, params, arguments)
                else:
                    spec = model_fn(params=params, **arguments)
            finally:
                _in_model_fn.reset(outside)
            if use_tpu:
                attached.report_if_idle()
            if isinstance(spec, tf.estimator.tpu.TPUEstimatorSpec):
                spec = _off_the_tpu(spec)
            if rows is not None and isinstance(spec, tf.estimator.EstimatorSpec):
                real = tf.nest.map_structure(lambda x: x[:rows], spec.predictions)
                return spec._replace(predictions=real)
            if self._loop and getattr(spec, "mode", None) == _Modes.TRAIN:
                return self._loop.joined(spec)
            return spec

        return with_signature_of(model_fn, with_context) if callable(model_fn) else model_fn

    @property
    def _shard_count(self) -> int:
        return self._context.num_replicas if self._context else 1

    def _feeds(self, how: int) -> bool:
        return self._asked["config"].tpu_config.per_host_input_for_training == how

    def _for_a_shard(self, params: Any) -> Any:
        size, count = self._asked["train_batch_size"], self._shard_count
        if self._feeds(_Feeding.BROADCAST):
            return params
        if size % count:
            raise UserError(
                f"train_batch_size is {size}, which {count} shards cannot share. Make it a "
                f"multiple of num_shards, such as {size + -size % count}."
            )
        return _extended(params, batch_size=size // count)

    def _on_shards(self, model_fn: Callable[..., Any], params: Any, arguments: Any) -> Any:
        """Builds a training spec. Only building it shows whether it is for a mesh or for shards."""

        def start_again(*_: Any) -> None:
            raise _NeedsShards

        if not self._has_shards:
            with tpu.summing_by(start_again):
                return model_fn(params=params, **arguments)
        params = self._for_a_shard(params)
        given = dict(zip(("features", "labels"), self._asked["batch_axis"] or (0, 0)))
        batch = {name: arguments[name] for name in given if name in arguments}
        axes = {
            name: given[name]
            if tf.nest.is_nested(given[name])
            else tf.nest.map_structure(lambda _, name=name: given[name], x)
            for name, x in batch.items()
        }
        if self._feeds(_Feeding.BROADCAST):
            axes = tf.nest.map_structure(lambda _: None, axes)
        shards = Shards(self._shard_count, batch, axes, self._feeds(_Feeding.PER_HOST_V2))
        with tpu.summing_by(shards.sum, self._shard_count):
            spec = model_fn(params=params, **arguments | shards.first)
        call, tensors = getattr(spec, "host_call", None) or (None, [])
        losses, *each = shards.join([spec.loss, *tf.nest.flatten(tensors)])
        spec = spec._replace(loss=tf.reduce_mean(losses))
        joined = [tf.concat(x, 0) if x[0].shape.rank else x[0] for x in each]
        host_call = call, tf.nest.pack_sequence_as(tensors, joined)
        return spec._replace(host_call=host_call) if call else spec


def logical_estimator(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if issubclass(cls, LogicalTPUEstimator):
        return None
    if cls is TPUEstimator:
        return object.__new__(LogicalTPUEstimator)
    return object.__new__(type(cls.__name__, (cls, LogicalTPUEstimator), {}))


def with_any_topology(arrange: Callable[..., Any]) -> Callable[..., Any]:
    """Mends `auto_logical_to_physical_tpu`: a context cannot know the size of the mesh to come."""

    @functools.wraps(arrange)
    def in_order(logical_shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        if _in_model_fn.get():
            return list(range(math.prod(logical_shape)))
        return arrange(logical_shape, *args, **kwargs)

    return in_order


def _off_the_tpu(spec: Any) -> Any:
    """Converts a `TPUEstimatorSpec`. Its host call reads the step before the step advances."""
    # Stock keeps the host calls of the last spec that was constructed, even after `_replace`.
    has_call = spec.host_call is not None
    spec = tf.estimator.tpu.TPUEstimatorSpec(*spec).as_estimator_spec()
    if not has_call:  # Stock opens summary writers only for that. On a TPU, metrics may write too.
        fields = "training_hooks", "evaluation_hooks", "prediction_hooks"
        hook = tpu.summary_writers_hook()
        spec = spec._replace(**{name: (hook, *getattr(spec, name)) for name in fields})
    if spec.mode == _Modes.EVAL:
        # A metric that is made under a control dependency would repeat it for its final value.
        pairs = [x for x in spec.eval_metric_ops.values() if isinstance(x, tuple)]
        values, updates = ([pair[part] for pair in pairs] for part in (0, 1))
        each_step = set(ancestors(tf.nest.flatten(updates)))
        for op in set(ancestors(tf.nest.flatten(values))) - each_step:
            graphs.remove_control_inputs(op, each_step)
    if spec.mode == _Modes.TRAIN:
        uses = set(tf.train.get_global_step().op.outputs[0].consumers())
        called = tf.nest.flatten(tpu.host_call_ops(spec.training_hooks))
        reads = [op for op in ancestors(called) if op in uses and op.type == "ReadVariableOp"]
        for write in uses.intersection(ancestors([spec.train_op])):
            if write.type.startswith("Assign"):
                graphs.add_control_inputs(write, [x for x in reads if write not in ancestors([x])])
    return spec


def _padded(features: Any, size: int) -> tuple[Any, tf.Tensor | None]:
    """Fills a batch of unknown length with zeros, as a TPU does. Also returns its true length."""
    tensors = tf.nest.flatten(features)
    if not all(isinstance(x, tf.Tensor) and x.shape.rank for x in tensors) or all(
        x.shape[:1].is_fully_defined() for x in tensors
    ):
        return features, None
    rows = tf.shape(tensors[0])[0]
    fits = tf.assert_less_equal(rows, size, message="A batch exceeds predict_batch_size.")

    def pad(x: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([fits]):
            filling = tf.zeros(tf.concat([[size - rows], tf.shape(x)[1:]], 0), x.dtype)
        return tf.ensure_shape(tf.concat([x, filling], 0), [size, *x.shape.as_list()[1:]])

    return tf.nest.map_structure(pad, features), rows


def _extended(params: Any, **entries: Any) -> Any:
    """`params` is a dict, or an object such as TensorFlow 1's `HParams`."""
    params = copy.copy(params)
    for name, value in entries.items():
        if hasattr(params, "set_hparam"):
            setattr(params, name, value)
        else:
            params[name] = value
    return params


class _Loop(NoteHook):
    """Takes all but the last step of each loop, so that other hooks run once a loop, as on a TPU.

    A loop ends early where training stops, where a checkpoint is due, and on a signal.
    """

    def __init__(
        self,
        iterations: int | str,
        config: Any,
        hooks: Sequence[Any],
        steps: int | None,
        max_steps: int | None,
    ) -> None:
        super().__init__(Note(followers=(self._follow,)))
        amount = int(str(iterations).rstrip("smh"))
        unit = {"s": 1, "m": 60, "h": 3600}.get(str(iterations)[-1])
        self._count = math.inf if unit else amount
        self._seconds = amount * unit if unit else math.inf
        self._config, self._hooks = config, list(hooks)
        self._steps, self._max_steps = steps, max_steps

    def joined(self, spec: Any) -> Any:
        """Returns `spec` with this hook, unless its step needs what other hooks feed."""
        self._fetches = [spec.train_op, *tpu.host_call_ops(spec.training_hooks)]
        if any(op.type.startswith("Placeholder") for op in ancestors([spec.train_op])):
            return spec
        self._hooks += [*spec.training_chief_hooks, *spec.training_hooks]
        # Last, since what another hook does before a run has to hold for the whole loop.
        return spec._replace(training_hooks=(*spec.training_hooks, self))

    def begin(self) -> None:
        self._step, guard = tf.train.get_global_step(), Guard.of_hooks()
        # Stock's training loop, which runs with parameter servers, tells of no course.
        self._course = Course(lambda: bool(guard and guard.signal))

    def _follow(self, course: Course) -> None:
        self._course = course

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._start = session.run(self._step)

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        session, deadline = run_context.session, time.monotonic() + self._seconds
        step = session.run(self._step)
        ends = [step + self._count, *tpu.last_steps(self._hooks), self._max_steps or math.inf]
        ends += [self._start + self._steps] if self._steps else []
        ends.append(self._course.last_step or math.inf)
        if period := self._course.save_every or self._config.save_checkpoints_steps:
            ends.append(step + period - step % period)
        for taken in itertools.count(1):
            stopping = run_context.stop_requested or self._course.must_pause()
            if stopping or step + taken >= min(ends) or time.monotonic() >= deadline:
                break
            session.run(self._fetches)
