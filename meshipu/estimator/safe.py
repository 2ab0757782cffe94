"""An Estimator, for any model function, that cannot lose or miswire its checkpoints."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.errors import writing
from meshipu.checkpoint.files import PathLike, local_path
from meshipu.checkpoint.restoring import CheckedSaver, cast_initializers, warm_start
from meshipu.compat.estimator import OpenEstimator
from meshipu.errors import UserError, check_count
from meshipu.estimator.arguments import as_json, call_with, parameters_of, warm_start_settings
from meshipu.estimator.batches import is_bad_batch, refusals
from meshipu.estimator.events import EventFile
from meshipu.estimator.features import receiver_like_training
from meshipu.estimator.guard import Guard
from meshipu.estimator.inputs import open_input
from meshipu.estimator.pacing import Pacer, Progress
from meshipu.estimator.run import Run, recorded
from meshipu.estimator.saving import CheckpointHook, data_position, take_over_saving
from meshipu.estimator.untrained import trained_scaffold
from meshipu.runtime.random import pick_seed

logger = logging.getLogger("meshipu")

TRAIN = tf.estimator.ModeKeys.TRAIN

InputFn = Callable[..., Any]
Hooks = Iterable[tf.train.SessionRunHook] | None


class SafeEstimator(OpenEstimator):
    """Runs a model function that builds its own EstimatorSpec, with meshipu's checkpoints.

    Args:
        model_fn: As for `tf.estimator.Estimator`, like the next three.
        warm_start_from: A model folder, a checkpoint, an export or a `WarmStartSettings`. It is
            used until `model_dir` has a checkpoint.
        seed: By default the config's `tf_random_seed`, else the folder's, else a new one.
        steps_per_run: The most training steps in one host call, for a model function that loops
            on the device. By default a call lasts about half a second, or one step if `train`
            is given hooks.
        settings: JSON data to keep in each checkpoint's record.
    """

    def __init__(
        self,
        model_fn: Callable[..., Any],
        model_dir: PathLike | None = None,
        config: Any = None,
        params: Any = None,
        warm_start_from: Any = None,
        *,
        seed: int | None = None,
        steps_per_run: int | None = None,
        settings: Any = None,
    ) -> None:
        self._inner_model_fn = model_fn
        self._steps_per_run = check_count("steps_per_run", steps_per_run)
        self._settings = as_json(settings)
        self._warm_start = warm_start_settings(warm_start_from)
        folder = None if model_dir is None else os.fsdecode(model_dir)
        super().__init__(self._checked_spec, folder, config, {} if params is None else params)
        local_path(self.model_dir)
        config = self.config
        if config.train_distribute or config.eval_distribute:
            raise UserError("The config has a distribution strategy. Use a mesh and a layout.")
        if None not in (seed, config.tf_random_seed) and seed != config.tf_random_seed:
            raise UserError(
                f"seed is {seed}, but the config's tf_random_seed is {config.tf_random_seed}. "
                "Give only one."
            )
        self._given_seed = check_count("seed", config.tf_random_seed if seed is None else seed, 0)
        self._new_seed = pick_seed()
        self._events: EventFile | None = None

    @property
    def seed(self) -> int:
        """The seed that was given, else the one in the folder's record, else a new one."""
        return self._seed_of(None)

    def latest_checkpoint(self) -> str | None:
        """Returns the prefix of the newest intact checkpoint, or None if there are none."""
        return checkpoint.latest(self.model_dir)

    def get_variable_names(self) -> list[str]:
        return [variable.name for variable in checkpoint.inspect(self.model_dir).variables]

    def get_variable_value(self, name: str) -> Any:
        return tf.train.load_variable(checkpoint.find(self.model_dir), name)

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
        """Trains for `steps` more steps, up to step `max_steps`, or until the input runs out.

        Args:
            input_fn: If it takes `step`, it is given the step at which training starts and must
                seek there. Otherwise the batches already taken are skipped.
            on_progress: Called after each host call, before that step is saved.

        Raises:
            CheckpointError: The folder is in use or unwritable, or its checkpoint does not fit.
            NonFiniteError: The loss or a weight is no longer finite.
        """
        steps, max_steps = check_count("steps", steps), check_count("max_steps", max_steps)
        if steps and max_steps:
            raise UserError("Give steps (how many more) or max_steps (where to stop), not both.")
        given_hooks, saving_listeners = list(hooks or ()), list(saving_listeners or ())
        config = self.config
        with contextlib.closing(Guard(config)) as guard:
            resumed = guard.store.resumed
            start = (resumed and resumed.step) or 0
            if max_steps and start >= max_steps:
                return self
            with tf.Graph().as_default() as graph, graph.device(config.device_fn), refusals():
                run = Run.current()
                run.guard = guard
                # A hook expects to see every step, and one that fetched the input would eat it.
                run.steps_per_run = self._steps_per_run or (1 if given_hooks else None)
                with tf.variable_scope(tf.get_variable_scope(), use_resource=True):
                    tf.train.create_global_step()
                seeks = "step" in parameters_of(input_fn)
                run.position = 0 if self._restarts_input(steps) else data_position(resumed)
                # Each pass over an input that has run out gets a shuffle of its own.
                tf.set_random_seed(self.seed + (0 if seeks else start - run.position))
                batch, first_hooks = open_input(self._input(input_fn, TRAIN, start))
                spec = self.model_fn(*batch, TRAIN, config)
                hooks = [*spec.training_chief_hooks, *given_hooks, *spec.training_hooks]
                config, listeners, hooks = take_over_saving(config, hooks)
                guard.store.retain(config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours)
                saving = CheckpointHook(
                    config,
                    spec.scaffold.saver,
                    spec.loss,
                    checkpoint.Record(seed=self.seed, settings=self._settings),
                    None if seeks else batch,
                    dict.fromkeys([*listeners, *saving_listeners]),
                )
                last_step = start + steps if steps else max_steps
                if not (self._events and self._events.is_newest()):
                    self._events = EventFile(guard.store.folder)
                pacer = Pacer(config, spec, last_step, self._events, on_progress)
                with tf.train.SingularMonitoredSession(
                    [*first_hooks, pacer, *hooks, saving],
                    spec.scaffold,
                    config.master,
                    config.session_config,
                    checkpoint_filename_with_path=guard.store.newest,
                ) as session:
                    _take_steps(session, spec.train_op, saving)
        if saving.skipped_everything:  # The last run ended with its input, so a new pass is due.
            self.train(
                input_fn, given_hooks, steps, max_steps, saving_listeners, on_progress=on_progress
            )
        return self

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Hooks = None,
        checkpoint_path: PathLike | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """As Estimator's, on the newest intact checkpoint. With none, it is an error."""
        path = self._checkpoint(checkpoint_path)
        with refusals():
            return super().evaluate(self._from_start(input_fn, path), steps, hooks, path, name)

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: Sequence[str] | None = None,
        hooks: Hooks = None,
        checkpoint_path: PathLike | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[Any]:
        """As Estimator's, on the newest intact checkpoint. With none, it is an error."""
        path = self._checkpoint(checkpoint_path)
        with refusals():
            yield from super().predict(
                self._from_start(input_fn, path), predict_keys, hooks, path, yield_single_examples
            )

    def export_saved_model(
        self,
        export_dir_base: PathLike,
        serving_input_receiver_fn: Callable[[], Any] | None = None,
        assets_extra: Any = None,
        as_text: bool = False,
        checkpoint_path: PathLike | None = None,
        **arguments: Any,
    ) -> bytes:
        """As Estimator's, from the newest intact checkpoint.

        With no `serving_input_receiver_fn`, it takes the features that the checkpoint records.
        """
        path = checkpoint.find(checkpoint_path or self.model_dir)
        receiver_fn = serving_input_receiver_fn or receiver_like_training(path)
        folder = local_path(export_dir_base)

        def receive() -> Any:
            Run.current().checkpoint_path = path
            return receiver_fn()

        with writing("the export", folder):
            folder.mkdir(parents=True, exist_ok=True)
            return super().export_saved_model(
                str(folder), receive, assets_extra, as_text, path, **arguments
            )

    def eval_dir(self, name: str | None = None) -> str:
        """Where evaluation's summaries go: a temporary folder, if the model's takes no more."""
        folder = self.model_dir
        if os.path.isdir(folder) and not (
            os.access(folder, os.W_OK) and shutil.disk_usage(folder).free
        ):
            logger.warning("'%s' is full or read-only, so no summaries go there.", folder)
            return tempfile.mkdtemp()
        return super().eval_dir(name)

    def _seed_of(self, checkpoint_path: str | None) -> int:
        if self._given_seed is not None:
            return self._given_seed
        seed = recorded(self.model_dir, checkpoint_path).seed
        return self._new_seed if seed is None else seed

    def _checkpoint(self, given: PathLike | None) -> str | None:
        return checkpoint.find(given) if given else self.latest_checkpoint()

    def _restarts_input(self, steps: int | None) -> bool:
        """Whether `train(steps=steps)` reads from the start, whatever was taken before."""
        return False

    def _params_in(self, mode: str) -> Any:
        return self.params

    def _inference_scaffold(self, given: tf.train.Scaffold) -> tf.train.Scaffold:
        return trained_scaffold(self.model_dir, given)

    def _input(self, input_fn: InputFn, mode: str, step: int) -> Any:
        params = self._params_in(mode)
        with tf.device("/cpu:0"):
            return call_with(input_fn, step=step, mode=mode, params=params, config=self.config)

    def _from_start(self, input_fn: InputFn, checkpoint_path: str | None) -> InputFn:
        def from_start(mode: str) -> Any:
            Run.current().checkpoint_path = checkpoint_path
            tf.set_random_seed(self._seed_of(checkpoint_path))
            return self._input(input_fn, mode, step=0)

        return from_start

    def _checked_spec(self, features: Any, labels: Any, mode: str, params: Any, config: Any) -> Any:
        run = Run.current()
        run.managed = True
        tf.set_random_seed(self._seed_of(run.checkpoint_path))
        offered = {"labels": labels, "mode": mode, "params": params, "config": config}
        spec = call_with(self._inner_model_fn, features=features, **offered)
        if hasattr(spec, "as_estimator_spec"):
            spec = spec.as_estimator_spec()
        if not isinstance(spec, tf.estimator.EstimatorSpec):
            raise UserError(f"The model function returned {spec!r}, not an EstimatorSpec.")
        if self._warm_start and not (run.checkpoint_path or self.latest_checkpoint()):
            warm_start(self._warm_start)
        cast_initializers(tf.get_default_graph())
        if mode != TRAIN:
            return spec._replace(scaffold=self._inference_scaffold(spec.scaffold))
        saver = spec.scaffold.saver or CheckedSaver(training=True)
        return spec._replace(
            scaffold=tf.train.Scaffold(saver=saver, copy_from_scaffold=spec.scaffold)
        )


def _take_steps(session: Any, train_op: Any, saving: CheckpointHook) -> None:
    try:
        while not session.should_stop():
            session.run(train_op)
    except tf.errors.OpError as error:
        # A step whose batch fails has written nothing. Any other error may have cut one short.
        if is_bad_batch(error):
            saving.rescue(session.raw_session())
        raise
