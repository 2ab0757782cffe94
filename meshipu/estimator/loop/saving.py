"""The hook that saves a training run, as its config and its own saver hooks ask."""

import dataclasses
import logging
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.errors import writing
from meshipu.checkpoint.files import BASENAME
from meshipu.checkpoint.restoring import CheckedSaver, check_restores
from meshipu.checkpoint.retention import Retention
from meshipu.checkpoint.store import diverged
from meshipu.compat.internals import savers
from meshipu.compat.internals.estimator import SaverHook
from meshipu.errors import UserError
from meshipu.estimator.loop.divergence import Stop
from meshipu.estimator.loop.events import EventFile
from meshipu.estimator.loop.guard import Guard
from meshipu.estimator.loop.noise import Noise
from meshipu.estimator.loop.position import Position
from meshipu.paths import as_path

logger = logging.getLogger("meshipu")


class Saving(NamedTuple):
    """All that a program has said about checkpoints, in its config, its spec and its hooks.

    Attributes:
        how: In the terms of a stock saver hook. With no saver, the scaffold's writes.
        scaffold: Its saver restores.
        other_hooks: The hooks that are still to be run.
    """

    how: SaverHook
    retention: Retention
    scaffold: tf.train.Scaffold
    other_hooks: list[Any]

    @classmethod
    def gather(
        cls, config: Any, given: tf.train.Scaffold, hooks: Sequence[Any], listeners: Sequence[Any]
    ) -> "Saving":
        for hook in hooks:
            if not isinstance(hook, tf.train.SessionRunHook):
                raise UserError(f"{hook!r} is among the hooks, but is not a SessionRunHook.")
        taken = {x: SaverHook.of(x) for x in hooks if _saves_in(config.model_dir, x)}
        others = [hook for hook in dict.fromkeys(hooks) if hook not in taken]
        listed = tf.get_collection(tf.GraphKeys.SAVERS)
        every_saver = [given.saver, *listed, *(hook.saver for hook in taken.values())]
        asked = [(config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours)]
        asked += [pair for saver in every_saver for pair in savers.retention_of(saver)]
        # With several in the collection and none in the scaffold, TensorFlow says what is wrong.
        restorer = given.saver or (listed[0] if len(listed) == 1 else None)
        if given.saver or listed:
            check_restores(restorer, training=True)
        else:  # A saver hook for another folder looks for this one.
            keep = dict(zip(("max_to_keep", "keep_checkpoint_every_n_hours"), asked[0]))
            restorer = CheckedSaver(training=True, **keep)
            tf.add_to_collection(tf.GraphKeys.SAVERS, restorer)
        when = config.save_checkpoints_steps, config.save_checkpoints_secs
        how = SaverHook(
            config.model_dir, BASENAME, *when, None, [], config.checkpoint_save_graph_def
        )
        told = [x for hook in taken.values() for x in hook.listeners] + list(listeners)
        told += [x for x in others if isinstance(x, tf.train.CheckpointSaverListener)]
        how = next(iter(taken.values()), how)._replace(listeners=list(dict.fromkeys(told)))
        if steps := [hook.steps for hook in taken.values() if hook.steps]:
            how = how._replace(steps=min(steps))
        savers.give_to(given, restorer)  # Not to a copy, since the program's hooks may hold this.
        return cls(how, Retention.most_generous(asked), given, others)


def _saves_in(folder: str, hook: Any) -> bool:
    """Whether this is one of TensorFlow's saver hooks for `folder`. A subclass may do more."""
    is_stock = type(hook).__module__.startswith("tensorflow")
    if not (is_stock and isinstance(hook, tf.train.CheckpointSaverHook)):
        return False
    theirs, ours = (str(as_path(each)) for each in (SaverHook.of(hook).folder, folder))
    return os.path.realpath(theirs) == os.path.realpath(ours)


class CheckpointHook(tf.train.SessionRunHook):
    """Saves through the folder's store: at the start, whenever a save is due, and at the end.

    Args:
        loss: Training stops, unsaved, when this is not finite.
        events: Flushed before each save, so that a kill leaves no gap in them.
        record: What to record, besides what changes from step to step.
        writes_meta: Whether a `.meta` graph goes beside each checkpoint, if graphs are saved.
    """

    def __init__(
        self,
        guard: Guard,
        saving: Saving,
        loss: tf.Tensor,
        events: EventFile,
        record: checkpoint.Record,
        position: Position,
        noise: Noise,
        writes_meta: bool,
    ) -> None:
        self._guard, self._store, self._loss, self._record = guard, guard.store, loss, record
        self._how, self._scaffold = saving.how, saving.scaffold
        self._position, self._noise, self._events = position, noise, events
        self._writes_meta = writes_meta and saving.how.saves_graph
        self._store.basename = saving.how.basename
        self._store.retain(saving.retention)
        self.calls = self._saved_calls = 0
        self.input_ended = self._is_running = False
        self._saved_at = time.monotonic()

    def begin(self) -> None:
        self._global_step = tf.train.get_global_step()
        self._note_changes()
        for listener in self._how.listeners:
            listener.begin()
        if self._how.saver:
            self._how.saver.build()

    def start(self, session: tf.Session) -> None:
        """Call this once the input is in its place."""
        self._step = self._first_step = int(session.run(self._global_step))
        self._taken, self._finite = self._position.start, self._step
        self._saver = self._how.saver or self._scaffold.saver
        if savers.is_plain(self._saver):  # It may leave some variables out.
            saved, dimensions = savers.saved_by(self._saver), self._record.dimensions
            kept = {name: dimensions[name] for name in dimensions if name in saved}
            self._record = dataclasses.replace(self._record, dimensions=kept)
        self._saved: tuple[int, bool] | None = None
        if resumed := self._store.resumed:
            is_own = as_path(resumed.path).parent == self._store.folder
            if is_own and self._step < (resumed.step or 0):
                raise checkpoint.CheckpointError(
                    f"The program has set the step back to {self._step}, so '{resumed.path}' would "
                    "stay the newest checkpoint. Train in a new folder, and warm-start from this."
                )
            logger.info("Resuming from '%s'.", resumed.path)
            self._saved = (self._step, False) if resumed.step == self._step else None
        if self._how.saves_graph:
            with writing("graph.pbtxt", self._store.folder):
                tf.io.write_graph(session.graph, str(self._store.folder), "graph.pbtxt")
        self._checkpoint(session)

    @property
    def steps(self) -> int:
        """How many have been taken since `start`."""
        return self._step - self._first_step

    @property
    def stop(self) -> Stop:
        saved = self._saved[0] if self._saved else self._first_step
        return Stop(self._step, self._finite, saved, time.monotonic() - self._saved_at)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs:
        self._store.lock.confirm(ask=False)
        self._is_running = True
        return tf.train.SessionRunArgs(self._loss)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        before, self._step = self._step, int(run_context.session.run(self._global_step))
        self.calls, self._is_running = self.calls + 1, False
        self._taken += max(1, self._step - before)
        if not np.isfinite(run_values.results):
            raise diverged(f"the loss is {run_values.results}", self._step, self._store)
        self._finite = self._step
        if self._guard.signal or (self._is_due(before) and self._checkpoint(run_context.session)):
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        self._step = int(session.run(self._global_step))
        if self._is_unsaved():
            self._checkpoint(session)
        if self._guard.signal:
            name, path = self._guard.signal.name, self._store.newest
            logger.warning("Stopped by %s at step %d, saved as '%s'.", name, self._step, path)
            return
        for listener in self._how.listeners:
            listener.end(session, self._step)

    def rescue(self, session: tf.Session) -> None:
        """Saves the steps that were finished before a batch could not be had."""
        if self._position.in_loop and self._is_running:
            return  # The weights may be some way into a loop that the step does not count.
        before, self._step = self._step, int(session.run(self._global_step))
        self._position.rewind(session, self._taken + self._step - before)
        self._checkpoint(session)

    def _is_unsaved(self) -> bool:
        return self._saved != (self._step, self.input_ended) or self.calls != self._saved_calls

    def _is_due(self, before: int) -> bool:
        every, seconds = self._how.steps, self._how.seconds
        if every and self._step // every > before // every:
            return True
        return seconds is not None and time.monotonic() - self._saved_at >= seconds

    def _checkpoint(self, session: tf.Session) -> bool:
        """Saves what is new. Returns whether a listener has asked to stop."""

        def write(prefix: str) -> None:
            self._saver.save(session, prefix, write_meta_graph=self._writes_meta, write_state=False)

        for listener in self._how.listeners:
            listener.before_save(session, self._step)
        if self._is_unsaved():
            record = dataclasses.replace(
                self._record,
                step=self._step,
                draws=self._noise.draws(session),
                **self._position.fields(session, self._step, self.steps, self.input_ended),
            )
            self._events.flush()
            # A program may train without moving the step.
            self._store.save(record, write, changed=self.calls != self._saved_calls)
            self._saved, self._saved_calls = (self._step, self.input_ended), self.calls
            logger.debug("Saved '%s'.", self._store.newest)
        stops = []
        if not self._guard.signal:  # A listener may run a whole evaluation.
            stops = [listener.after_save(session, self._step) for listener in self._how.listeners]
        self._saved_at = time.monotonic()
        return any(stops)

    def _note_changes(self) -> None:
        resumed = self._store.resumed
        if not resumed or not (old := resumed.record):
            return
        for name in ("seed", "batch_size"):
            was, now = getattr(old, name), getattr(self._record, name)
            if None not in (was, now) and was != now:
                logger.warning(
                    "'%s' was trained with %s %d, and goes on with %d, so the run will differ "
                    "from an uninterrupted one.",
                    *(resumed.path, name, was, now),
                )
        if self._record.settings is None:
            self._record = dataclasses.replace(self._record, settings=old.settings)
