"""The hook that saves an Estimator's place in its input, which TensorFlow has dropped."""

import logging
import os
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.data.ops import iterator_ops

# With a state file of their own, these are never taken for checkpoints of the model.
_PREFIX, _STATE_FILE = "input.ckpt", "checkpoint_input"


class CheckpointInputPipelineHook(tf.train.SessionRunHook, tf.train.CheckpointSaverListener):
    """Saves the input's iterators whenever `estimator` saves its model, and restores them.

    Where TensorFlow saves the model it is not told when, and keeps the same intervals itself.
    """

    def __init__(self, estimator: Any, external_state_policy: str | None = None) -> None:
        self._config, self._folder = estimator.config, estimator.model_dir
        self._graph = None
        policy = (external_state_policy or "fail").upper()
        self._policy = tf.data.experimental.ExternalStatePolicy[policy]

    def begin(self) -> None:
        if self._graph is tf.get_default_graph():  # As a hook, and again as a listener.
            return
        self._graph = tf.get_default_graph()
        states = [
            iterator_ops._IteratorSaveable(handle, handle.name, self._policy)
            for handle in tf.get_collection(iterator_ops.GLOBAL_ITERATORS)
        ]
        self._saver = tf.train.Saver(
            states, max_to_keep=self._config.keep_checkpoint_max, save_relative_paths=True
        )
        self._step, self._restored = tf.train.get_global_step(), False
        steps, seconds = self._config.save_checkpoints_steps, self._config.save_checkpoints_secs
        self._timer = tf.train.SecondOrStepTimer(seconds, steps) if steps or seconds else None

    def before_run(self, run_context: Any) -> None:
        # Not sooner: the hook that starts the iterators may come after this one.
        if self._restored:
            return
        self._restored, session = True, run_context.session
        step = session.run(self._step)
        if tf.io.gfile.exists(f"{self._path}-{step}.index"):
            self._saver.restore(session, f"{self._path}-{step}")
        elif step:
            logging.getLogger("meshipu").warning(
                "The input's state was not saved at step %d, so it starts from its beginning.", step
            )
        if self._timer:
            self._timer.update_last_triggered_step(step)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = run_context.session.run(self._step)
        if self._timer and self._timer.should_trigger_for_step(step):
            self._timer.update_last_triggered_step(step)
            self._save(run_context.session)

    def after_save(self, session: Any, global_step_value: int) -> None:
        self._timer = None
        if self._restored:
            self._save(session)

    def end(self, session: Any, global_step_value: int | None = None) -> None:
        if self._restored:
            self._save(session)

    @property
    def _path(self) -> str:
        return os.path.join(self._folder, _PREFIX)

    def _save(self, session: Any) -> None:
        self._saver.save(session, self._path, self._step, _STATE_FILE, write_meta_graph=False)
