"""Tells whether an Estimator is calling a model function in order to export it."""

import contextvars
import functools
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.imports import mend_imports
from meshipu.compat.patching import Undo, replace

in_progress = contextvars.ContextVar("exporting", default=False)


def watch() -> Undo:
    mend_imports()
    stock = tf.estimator.Estimator._add_meta_graph_for_mode

    @functools.wraps(stock)
    def add_meta_graph(*args: Any, **kwargs: Any) -> Any:
        before = in_progress.set(True)
        try:
            return stock(*args, **kwargs)
        finally:
            in_progress.reset(before)

    return replace(tf.estimator.Estimator, "_add_meta_graph_for_mode", add_meta_graph)
