"""The hook that saves a training run, and resumes its input."""

import dataclasses
import logging
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.errors import writing
from meshipu.checkpoint.store import diverged
from meshipu.compat.estimator import listeners_of, saver_hook_settings
from meshipu.errors import UserError
from meshipu.estimator.guard import Guard
from meshipu.estimator.inputs import Skip
from meshipu.estimator.run import Run

logger = logging.getLogger("meshipu")


class CheckpointHook(tf.train.CheckpointSaverHook):
    """Saves through the folder's store, at the start, when `config` says, and at the end.

    It is a CheckpointSaverHook so that Estimator adds no other, and hands it `saving_listeners`.

    Args:
        config: A RunConfig.
        saver: Writes the tensors.
        loss: Training stops, unsaved, when this is not finite.
        record: What to record, besides the step and the data position.
        inputs: The tensors whose pipelines to skip forward; None to leave them be.
        listeners: Told before and after each save.
    """

    def __init__(
        self,
        config: Any,
        saver: tf.train.Saver,
        loss: tf.Tensor,
        record: checkpoint.Record,
        inputs: Any,
        listeners: Iterable[tf.train.CheckpointSaverListener] = (),
    ) -> None:
        super().__init__(config.model_dir, save_steps=1, listeners=list(listeners))
        self._config, self._writer, self._loss = config, saver, loss
        self._record, self._inputs = record, inputs
        self.skipped_everything = False

    def begin(self) -> None:
        run = self._run = Run.current()
        self._own_guard = run.guard is None
        self._guard = run.guard = run.guard or Guard.for_hook(self._config)
        self._store = self._guard.store
        self._resumed = self._store.resumed
        self._position = data_position(self._resumed) if run.position is None else run.position
        self._skipped = 0 if self._inputs is None else self._position
        self._skip = None if run.loop_reads_input else Skip(self._inputs, self._skipped)
        self._record = dataclasses.replace(self._record, **run.details)
        self._global_step = tf.train.get_global_step()
        self._note_changes()
        for listener in listeners_of(self):
            listener.begin()

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        if self._own_guard:
            self._guard.close_with(session)
        self._step = self._first_step = int(session.run(self._global_step))
        self._step_unfinished = False
        self._saved: tuple[int, int] | None = None
        if self._resumed:
            logger.info("Resuming from '%s'.", self._resumed.path)
            if self._resumed.record:
                self._saved = self._step, self._position
        if self._config.checkpoint_save_graph_def:
            with writing("graph.pbtxt", self._store.folder):
                tf.io.write_graph(session.graph, str(self._store.folder), "graph.pbtxt")
        self._checkpoint(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        self._step_unfinished = True
        if self._skip:
            self._skip.run(run_context.session)
            self._skip = None
        self._guard.watch_signals()
        return tf.train.SessionRunArgs(self._loss)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        self._step_unfinished = False
        before = self._step
        self._advance(run_context.session)
        if not np.isfinite(run_values.results):
            raise diverged(f"the loss is {run_values.results}", self._step, self._store)
        if self._guard.signal or (self._is_due(before) and self._checkpoint(run_context.session)):
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        self._advance(session)
        # If the input ran out, the next run starts it afresh.
        if self._step_unfinished or self._run.input_ended:
            self._position = 0
            if self._step == self._first_step:
                self.skipped_everything = bool(self._skipped)
                reason = " after those already taken" if self.skipped_everything else ""
                logger.warning("The input gave no batch%s.", reason)
        if self._saved != (self._step, self._position):
            self._checkpoint(session)
        if self._guard.signal:
            name, path = self._guard.signal.name, self._store.newest
            logger.warning("Stopped by %s at step %d, saved as '%s'.", name, self._step, path)
            return
        for listener in listeners_of(self):
            listener.end(session, self._step)

    def rescue(self, session: tf.Session) -> None:
        """Saves the steps that were finished before a batch could not be had."""
        if self._run.loop_reads_input and self._step_unfinished:
            return  # The weights may be some way into a loop that the step does not count.
        self._advance(session)
        self._checkpoint(session)

    def _advance(self, session: tf.Session) -> None:
        step = int(session.run(self._global_step))
        self._position += step - self._step
        self._step = step

    def _is_due(self, before: int) -> bool:
        if every := self._config.save_checkpoints_steps:
            return self._step // every > before // every
        seconds = self._config.save_checkpoints_secs
        return bool(seconds) and time.monotonic() - self._saved_at >= seconds

    def _checkpoint(self, session: tf.Session) -> bool:
        """Saves what is new. Returns whether a listener has asked to stop."""

        def write(prefix: str) -> None:
            self._writer.save(session, prefix, write_meta_graph=False, write_state=False)

        for listener in listeners_of(self):
            listener.before_save(session, self._step)
        if self._saved != (self._step, self._position):
            record = dataclasses.replace(
                self._record, step=self._step, data_position=self._position
            )
            self._store.save(record, write)
            self._saved = self._step, self._position
            logger.debug("Saved '%s'.", self._store.newest)
        stops = []
        if not self._guard.signal:  # A listener may run a whole evaluation.
            stops = [listener.after_save(session, self._step) for listener in listeners_of(self)]
        self._saved_at = time.monotonic()
        return any(stops)

    def _note_changes(self) -> None:
        if not self._resumed or not (old := self._resumed.record):
            return
        for name in ("seed", "batch_size"):
            was, now = getattr(old, name), getattr(self._record, name)
            if None not in (was, now) and was != now:
                logger.warning(
                    "'%s' was trained with %s %d, and goes on with %d, so the run will differ "
                    "from an uninterrupted one.",
                    *(self._resumed.path, name, was, now),
                )
        if self._record.settings is None:
            self._record = dataclasses.replace(self._record, settings=old.settings)


def data_position(resumed: checkpoint.Contents | None) -> int:
    """Returns the steps' worth of input to skip. A stock checkpoint has taken all of its own."""
    if not resumed:
        return 0
    return resumed.record.data_position if resumed.record else resumed.step or 0


def take_over_saving(config: Any, hooks: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
    """Folds stock saver hooks into the config. Returns it, their listeners and the other hooks."""
    listeners, others = [], []
    for hook in dict.fromkeys(hooks):
        if not isinstance(hook, tf.train.SessionRunHook):
            raise UserError(f"{hook!r} is among the hooks, but is not a SessionRunHook.")
        if not isinstance(hook, tf.train.CheckpointSaverHook):
            others.append(hook)
            continue
        settings = saver_hook_settings(hook)
        folder = settings.pop("model_dir")
        if os.path.realpath(folder) != os.path.realpath(config.model_dir):
            raise checkpoint.CheckpointError(
                f"A saver hook writes to '{folder}', but resuming and evaluating read model_dir, "
                f"'{config.model_dir}'. Use one folder, or drop the hook: it is not needed."
            )
        config = config.replace(**settings)
        listeners += listeners_of(hook)
    return config, listeners, others
