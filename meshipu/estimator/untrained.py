"""Keeps fresh weights from being evaluated, or used to predict, as though they were trained."""

import logging
import zlib
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.restoring import checkpoint_initializers
from meshipu.runtime.host_ops import ancestors
from meshipu.runtime.variables import SlicedVariable

logger = logging.getLogger("meshipu")


def untrained(where: str) -> checkpoint.CheckpointError:
    return checkpoint.CheckpointError(
        f"There is no checkpoint {where}, so the weights are untrained. Train first, check that "
        "training saves to that folder, or pass checkpoint_path."
    )


def watched_for_weights(spec: Any, model_dir: str) -> Any:
    """For a spec with no checkpoint to restore: objects unless something else loads weights."""
    if spec.scaffold.init_fn:
        return spec
    watch = _Watch(model_dir)
    field = "prediction_hooks" if spec.mode == tf.estimator.ModeKeys.PREDICT else "evaluation_hooks"
    return spec._replace(
        scaffold=tf.train.Scaffold(init_fn=watch.note_weights, copy_from_scaffold=spec.scaffold),
        **{field: (*getattr(spec, field), watch)},
    )


class _Watch(tf.train.SessionRunHook):
    """Sees whether a warm start or a hook has changed the weights, before they are first used."""

    def __init__(self, model_dir: str) -> None:
        self._model_dir = model_dir
        self._fresh: list[int] = []

    def begin(self) -> None:
        is_warm = checkpoint_initializers(tf.get_default_graph())
        self._weights = [] if is_warm else tf.trainable_variables()

    def note_weights(self, scaffold: tf.train.Scaffold, session: tf.Session) -> None:
        self._fresh = self._checksums(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        fresh, self._fresh = self._fresh, []
        if not fresh or fresh != self._checksums(run_context.session):
            return
        if any(map(_is_blank, self._weights)):
            raise untrained(f"in '{self._model_dir}'")
        logger.warning(
            "There is no checkpoint in '%s', so the weights are the program's own constants.",
            self._model_dir,
        )

    def _checksums(self, session: tf.Session) -> list[int]:
        return [zlib.crc32(np.asarray(session.run(x)).tobytes()) for x in self._weights]


def _is_blank(variable: Any) -> bool:
    """Off a mesh, a program may bring trained weights as the constants that initialize them."""
    if isinstance(variable, SlicedVariable):
        return True
    kinds = (op.type for op in ancestors([variable.initializer]))
    return any("Random" in kind or "Truncated" in kind for kind in kinds)
