"""Hooks for model functions that build their own spec. Each is right in any order, or twice."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.files import checked_path
from meshipu.checkpoint.restoring import cast_initializers, checkpoint_initializers
from meshipu.checkpoint.store import diverged
from meshipu.compat.internals.estimator import is_training_graph
from meshipu.estimator.loop.caller import Caller
from meshipu.estimator.loop.guard import Guard
from meshipu.estimator.loop.notes import Note, Noted, NoteHook
from meshipu.estimator.untrained import untrained
from meshipu.paths import PathLike


class LoweringHook(NoteHook):
    """Readies a lowering's graph for its session, and checks that session's devices."""

    def __init__(self, lowering: Any) -> None:
        super().__init__(_note_on(lowering))
        self._lowering = lowering

    def begin(self) -> None:
        self._lowering.copy_masters_to_slices()
        cast_initializers(tf.get_default_graph())

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        self._lowering.check_devices(session)


class RestoreHook(LoweringHook):
    """Stands where `mtf.MtfRestoreHook` would. There is nothing to copy.

    It orders a hand-made step increment after the updates, checks the session's devices, and lets
    warm starts cast. In a session that no Estimator watches over, it also refuses to evaluate
    untrained weights, and has SIGINT and SIGTERM end training in the usual way, with a save.

    Args:
        lowering: A `meshipu.Lowering`.
        model_dir: Training in such a session locks and repairs this folder before it restores.
    """

    def __init__(self, lowering: Any, model_dir: PathLike | None = None) -> None:
        super().__init__(lowering)
        self._folder = model_dir and str(checked_path(model_dir))
        self._guard: Guard | None = None
        self._fresh: tf.Tensor | None = None

    def begin(self) -> None:
        super().begin()
        if Caller.current().estimator:
            return
        graph = tf.get_default_graph()
        if is_training_graph(graph):
            other = Guard.of_hooks()
            if other is None or (self._folder and not other.store):
                self._guard = Guard.for_hook(self._folder or None)
        elif graph.get_collection(tf.GraphKeys.EVAL_STEP):
            self._fresh = _flag_initialization()

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        super().after_create_session(session, coord)
        is_fresh = self._fresh is not None and session.run(self._fresh)
        if is_fresh and not checkpoint_initializers(session.graph):
            raise untrained("in the Estimator's model_dir")
        if self._guard:
            self._guard.close_with(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        if self._guard:
            self._guard.watch_signals()

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        if self._guard and self._guard.signal:
            run_context.request_stop()


class SaverListener(Noted, tf.train.CheckpointSaverListener):
    """Stands where `mtf.MtfCheckpointSaverListener` would, and refuses to save diverged weights."""

    def __init__(self, lowering: Any) -> None:
        super().__init__(_note_on(lowering))
        self._lowering = lowering
        self._finite: dict[str, tf.Tensor] = {}
        self._exempt: set[str] | None = None

    def begin(self) -> None:
        self._lowering.copy_masters_to_slices()
        if not Caller.current().estimator:
            self._finite = {
                variable.op.name: tf.reduce_all(tf.is_finite(variable))
                for variable in tf.trainable_variables()
                if variable.dtype.is_floating
            }

    def before_save(self, session: tf.Session, global_step_value: int) -> None:
        # One at a time, since each is read whole. The first save comes before any step.
        bad = {name for name, finite in self._finite.items() if not session.run(finite)}
        if self._exempt is None:
            self._exempt = bad
        if turned := sorted(bad - self._exempt):
            raise diverged(f"{turned[0]!r} became NaN or infinite", global_step_value)


def _note_on(lowering: Any) -> Note:
    named = lowering.dimensions.items()
    dimensions = {variable: [name for name, _ in dims] for variable, dims in named}
    return Note(dimensions=dimensions, lowerings=(lowering,))


def _flag_initialization() -> tf.Tensor | None:
    """Returns whether the session has initialized its variables instead of restoring them."""
    if tf.get_collection(tf.GraphKeys.INIT_OP):
        return None
    flag = tf.Variable(True, trainable=False, collections=[], use_resource=True, name="untrained")
    everything = tf.group(tf.global_variables_initializer(), flag.initializer)
    tf.add_to_collection(tf.GraphKeys.INIT_OP, everything)
    return flag.is_initialized()
