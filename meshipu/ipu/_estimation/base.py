"""An Estimator whose every host call runs a loop on the IPU device."""

import abc
import contextlib
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.files import PathLike
from meshipu.compat.internals.graphs import set_device
from meshipu.errors import UserError, check_count
from meshipu.estimator import features as feature_records
from meshipu.estimator.arguments import parameters_of
from meshipu.estimator.metrics import Means
from meshipu.estimator.pacing import Progress
from meshipu.estimator.run import Run
from meshipu.estimator.safe import Hooks, InputFn, SafeEstimator
from meshipu.ipu._core import binding, markers, system, tags, tracing
from meshipu.ipu._estimation import accumulation
from meshipu.ipu._estimation.call import Call, Loop, Results
from meshipu.ipu._estimation.supply import Limit, Supply
from meshipu.ipu.config import system_of
from meshipu.ipu.ipu_run_config import IPURunConfig, RunConfig
from meshipu.ipu.scopes import ipu_scope
from meshipu.runtime.devices import device_config

TRAIN = tf.estimator.ModeKeys.TRAIN
EVAL = tf.estimator.ModeKeys.EVAL
PREDICT = tf.estimator.ModeKeys.PREDICT


class LoopEstimator(SafeEstimator, abc.ABC):
    """Sees to devices, input, the global step and results. A subclass traces the loop."""

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None,
        config: Any,
        params: Any,
        warm_start_from: Any,
        seed: int | None,
        settings: Any,
    ) -> None:
        if not isinstance(config, RunConfig):
            raise UserError(
                "`config` must be provided with type `ipu.ipu_run_config.RunConfig`, but it is "
                f"{'None' if config is None else f'a {type(config).__module__} one'}."
            )
        if isinstance(params, dict) and "input_fn" in params:
            raise UserError("['input_fn'] are reserved keys. Leave them out of `params`.")
        parameters_of(model_fn)
        self._user_model_fn = model_fn
        self._options: IPURunConfig = config.ipu_run_config
        given = self._options.ipu_options
        self._system = system.System() if given is None else system_of(given)
        session = device_config({"ipu": sum(self._system.ipus)})
        if config.session_config is not None:
            session.MergeFrom(config.session_config)
        config = config.replace(session_config=session)
        super().__init__(
            self._spec, model_dir, config, params, warm_start_from, seed=seed, settings=settings
        )
        self._care.steps_restart_input = True

    def train(
        self,
        input_fn: InputFn,
        hooks: Hooks = None,
        steps: int | None = None,
        max_steps: int | None = None,
        saving_listeners: Iterable[tf.train.CheckpointSaverListener] | None = None,
        *,
        on_progress: Callable[[Progress], object] | None = None,
    ) -> Self:
        """Trains for `steps` steps from the start of the input, or resumes it up to `max_steps`.

        With neither, it trains until the input runs out.
        """
        self._check_steps(steps)
        hooks = list(hooks or ())
        hooks.append(Limit(None, open_ended=not (steps or max_steps or hooks)))
        return super().train(
            input_fn, hooks, steps, max_steps, saving_listeners, on_progress=on_progress
        )

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Hooks = None,
        checkpoint_path: PathLike | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """Evaluates on `steps` steps' worth of input, or on as much as there is."""
        self._check_steps(steps)
        hooks = list(hooks or ())
        hooks.append(Limit(steps, open_ended=not (steps or hooks)))
        return super().evaluate(input_fn, None, hooks, checkpoint_path, name)

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Sequence[str] | None = None,
        hooks: Hooks = None,
        checkpoint_path: PathLike | None = None,
        yield_single_examples: bool = True,
        num_predictions: int | None = None,
    ) -> Iterator[Any]:
        """Yields results in the input's order, until it or `num_predictions` runs out.

        With one replica each is an example's, or with `yield_single_examples=False` a batch's.
        With several, each is a batch's, or else an iteration's: `[replicas, ...]`.
        """
        check_count("num_predictions", num_predictions, least=0)
        calls = super().predict(input_fn, predict_keys, hooks, checkpoint_path, False)
        with contextlib.closing(calls):
            pieces = (x for rows in calls for x in self._split(rows, yield_single_examples))
            yield from itertools.islice(pieces, num_predictions)

    @abc.abstractmethod
    def _trace(self, call: Call) -> Loop:
        """Builds the loop, inside the compiled program."""

    @abc.abstractmethod
    def _serve(self, features: Any, params: Any, config: Any) -> tf.estimator.EstimatorSpec:
        """Builds the predictions of one batch from plain ops."""

    def _check_steps(self, steps: int | None) -> None:
        length = self._options.iterations_per_loop
        if (check_count("steps", steps) or 0) % length:
            raise UserError(
                f"steps ({steps}) must be a multiple of iterations_per_loop ({length}), such as "
                f"{steps + -steps % length}."  # type: ignore[operator]
            )

    def _check_replication(self, ops: Sequence[tf.Operation]) -> None:
        if self._options.num_replicas > 1 and not markers.meets_replicas(ops):
            raise UserError(
                "This is not a valid replicated training graph: nothing sums or averages over the "
                "replicas, so each would learn alone. Wrap the optimizer in CrossReplicaOptimizer."
            )

    def _split(self, rows: Any, single: bool) -> Iterator[Any]:
        replicas = self._options.num_replicas
        if replicas > 1 and not single:
            return pieces_of(rows, replicas)
        batches = pieces_of(rows)
        return itertools.chain(*map(pieces_of, batches)) if single and replicas == 1 else batches

    def _input(self, input_fn: InputFn, mode: str) -> Any:
        dataset = super()._input(input_fn, mode)
        if not isinstance(dataset, tf.compat.v2.data.Dataset):
            raise UserError(
                f"input_fn must return Dataset, not {type(dataset).__name__}, because the loop "
                "reads its batches for itself. Return the dataset without making an iterator."
            )
        supply = Supply(dataset, self._options, mode == TRAIN)
        # Estimator wants a tensor that comes from an iterator. The model never sees this one.
        return supply.positions

    def _spec(self, features: Any, mode: str, config: Any) -> tf.estimator.EstimatorSpec:
        params, supply = self._params_in(mode), Supply.current()
        with self._seeded_keras():
            if supply is None:
                return self._serving_spec(features, mode, params, config)
            if self._options.ipu_options is not None or system.current().ipus != (1,):
                system.configure(self._system)
            binding.offer_devices(tf.get_default_graph(), config.session_config)
            call = Call(supply, tf.identity(tf.train.get_global_step()), mode, params, config)
            loop = self._compile(call)
        supply.multiple = max(supply.multiple, accumulation.period())
        with tf.control_dependencies(tf.nest.flatten(loop.program)):
            raw = loop.outfeed.dequeue()
            steps = tf.cast(tf.identity(supply.iterations) // supply.step_iterations, tf.int64)
        advance = tf.train.get_global_step().assign(call.first_step + steps, read_value=False)
        fields = loop.finish(Results(raw, self._options.num_replicas, supply.batches))
        hooks = [supply, *loop.hooks]
        if mode == PREDICT:
            fields.update(prediction_hooks=hooks)
        elif mode == EVAL:
            fields.update(
                loss=Means({"loss": fields.pop("losses")}).loss,
                evaluation_hooks=[*hooks, _PassingSteps(advance)],
            )
        else:
            fields.setdefault("loss", tf.reduce_mean(fields.pop("losses")))
            train_op = tf.group(advance, fields.get("train_op", []))
            fields.update(train_op=train_op, training_hooks=hooks)
            self._describe(supply)
        return tf.estimator.EstimatorSpec(mode, scaffold=loop.scaffold, **fields)

    def _compile(self, call: Call) -> Loop:
        traced = []

        def computation() -> Any:
            traced.append(self._trace(call))
            return traced[0].program

        with ipu_scope(f"/device:IPU:{self._options.ordinal}"):
            program = tracing.compile_program(computation, [], self._first_iteration(call))
        return dataclasses.replace(traced[0], program=program)

    def _first_iteration(self, call: Call) -> tf.Tensor:
        """Where random numbers start, so that a resumed run draws those it would have drawn."""
        return call.first_step

    def _serving_spec(self, features: Any, mode: str, params: Any, config: Any) -> Any:
        if mode != PREDICT:
            raise UserError(f"An IPU estimator exports only its predictions, not mode {mode!r}.")
        with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
            spec = self._serve(features, params, config)
        for op in tf.get_default_graph().get_operations():
            if tags.is_ipu(op):  # A server has no such device.
                set_device(op, "")
        return spec

    def _describe(self, supply: Supply) -> None:
        spec, options = supply.element_spec, self._options
        features = spec[0] if isinstance(spec, tuple) else spec
        Run.current().details.update(
            model=getattr(self._user_model_fn, "__name__", None),
            mesh_shape=f"replica:{options.num_replicas},ipu:{options.num_shards}",
            features=feature_records.describe(features),
        )

    @contextlib.contextmanager
    def _seeded_keras(self) -> Iterator[None]:
        """Keras's initializers ignore the graph's seed, and take theirs from Python's generator."""
        if self._care.seed is None:
            yield
            return
        state = random.getstate()
        random.seed(self._care.seed)
        try:
            yield
        finally:
            random.setstate(state)


class _PassingSteps(tf.train.SessionRunHook):
    """Advances the step that an evaluated model sees, and reports that of the checkpoint."""

    def __init__(self, advance: tf.Operation) -> None:
        self._advance, self._step = advance, tf.train.get_global_step()

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._restored = session.run(self._step)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs(self._advance)

    def end(self, session: tf.Session) -> None:
        self._step.load(self._restored, session)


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
