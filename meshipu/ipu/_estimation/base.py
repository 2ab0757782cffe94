"""An Estimator whose every host call runs a loop on the IPU device."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError, check_count
from meshipu.estimator.batching.metrics import Means
from meshipu.estimator.loop.evaluation import Evaluate
from meshipu.estimator.loop.notes import Note, NoteHook
from meshipu.estimator.loop.pacing import Progress
from meshipu.estimator.safe import Hooks, InputFn, SafeEstimator
from meshipu.ipu._core import system
from meshipu.ipu._estimation import accumulation
from meshipu.ipu._estimation.call import Call, Results
from meshipu.ipu._estimation.supply import Limit, Supply
from meshipu.ipu._estimation.tracer import EVAL, PREDICT, TRAIN, Tracer
from meshipu.ipu._tracing import binding
from meshipu.paths import PathLike
from meshipu.runtime.devices import device_config


class LoopEstimator(SafeEstimator):
    """Sees to devices, input, the global step and results. Its tracer builds the loop."""

    def __init__(
        self,
        tracer: Tracer,
        model_dir: PathLike | None,
        warm_start_from: Any = None,
        *,
        seed: int | None = None,
        settings: Any = None,
    ) -> None:
        self._tracer, self._options = tracer, tracer.options
        config, params = tracer.config, tracer.params
        session = device_config({"ipu": sum(tracer.system.ipus)})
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
        evaluate: Evaluate | None = None,
        eval_every: int | None = None,
    ) -> Self:
        """Trains for `steps` steps from the start of the input, or resumes it up to `max_steps`.

        With neither, it trains until the input runs out.
        """
        self._check_steps(steps)
        hooks = list(hooks or ())
        hooks.append(Limit(None, open_ended=not (steps or max_steps or hooks)))
        return super().train(
            *(input_fn, hooks, steps, max_steps, saving_listeners),
            on_progress=on_progress,
            evaluate=evaluate,
            eval_every=eval_every,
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
            pieces = (x for rows in calls for x in self._tracer.split(rows, yield_single_examples))
            yield from itertools.islice(pieces, num_predictions)

    def _check_steps(self, steps: int | None) -> None:
        length = self._options.iterations_per_loop
        if (check_count("steps", steps) or 0) % length:
            raise UserError(
                f"steps ({steps}) must be a multiple of iterations_per_loop ({length}), such as "
                f"{steps + -steps % length}."  # type: ignore[operator]
            )

    def _params_in(self, mode: str) -> Any:
        return self._tracer.params_in(mode, self.params)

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
                return self._tracer.serving_spec(features, mode, params, config)
            if self._options.ipu_options is not None or system.current().ipus != (1,):
                system.configure(self._tracer.system)
            binding.offer_devices(tf.get_default_graph(), config.session_config)
            call = Call(supply, tf.identity(tf.train.get_global_step()), mode, params, config)
            loop = self._tracer.compile(call)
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
            note = Note(self._tracer.details(supply), stride=self._tracer.stride(supply))
            fields.update(train_op=train_op, training_hooks=[*hooks, NoteHook(note)])
        return tf.estimator.EstimatorSpec(mode, scaffold=loop.scaffold, **fields)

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
