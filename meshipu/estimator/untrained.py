"""Keeps fresh weights from being evaluated, or used to predict, as though they were trained."""

import logging
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import checkpoint
from meshipu.checkpoint.restoring import CheckedSaver, checkpoint_initializers

logger = logging.getLogger("meshipu")


def trained_scaffold(
    model_dir: str, given: tf.train.Scaffold | None = None, *, only_warn: bool = False
) -> tf.train.Scaffold:
    """Returns a scaffold that restores with checks, and objects to starting from nothing."""

    def init_fn(scaffold: tf.train.Scaffold, session: tf.Session) -> None:
        # Estimator found no checkpoint, but it has only looked at the state file.
        if newest := checkpoint.latest(model_dir):
            scaffold.saver.restore(session, newest)
        elif given and given.init_fn:
            given.init_fn(session)
        elif not only_warn:
            refuse_untrained(session.graph, f"in '{model_dir}'")
        elif not checkpoint_initializers(session.graph):
            logger.warning(
                "There is no checkpoint in '%s', so the weights are untrained.", model_dir
            )

    saver = None if given and given.saver else CheckedSaver()
    return tf.train.Scaffold(init_fn=init_fn, saver=saver, copy_from_scaffold=given)


def refuse_untrained(graph: Any, where: str) -> None:
    """Raises, unless a warm start has given the variables their values."""
    if not checkpoint_initializers(graph):
        raise checkpoint.CheckpointError(
            f"There is no checkpoint {where}, so the weights are untrained. Train first, check "
            "that training saves to that folder, or pass checkpoint_path."
        )
