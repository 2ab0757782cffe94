"""The private names of Estimator, its hooks and Mesh TensorFlow that our estimators rely on."""

import functools
import logging
from typing import Any

import tensorflow as tf
from tensorflow.python.training import training_util

from meshipu.compat.imports import mend_imports

mend_imports()


class OpenEstimator(tf.estimator.Estimator):
    """An Estimator whose subclasses may override `train`, `evaluate` and the rest."""

    def _assert_members_are_not_overridden(self) -> None:
        pass


def listeners_of(hook: tf.compat.v1.train.CheckpointSaverHook) -> list[Any]:
    """The hook's own list, to which `Estimator.train` appends its `saving_listeners`."""
    return hook._listeners


def saver_hook_settings(hook: tf.compat.v1.train.CheckpointSaverHook) -> dict[str, Any]:
    """Returns what a stock saver hook was told, as arguments of a RunConfig."""
    settings = {"model_dir": hook._checkpoint_dir}
    if hook._timer._every_steps:
        settings["save_checkpoints_steps"] = hook._timer._every_steps
    else:
        settings["save_checkpoints_secs"] = hook._timer._every_secs
    if hook._saver is not None:
        settings["keep_checkpoint_max"] = hook._saver._max_to_keep or 0
        settings["keep_checkpoint_every_n_hours"] = hook._saver._keep_checkpoint_every_n_hours
    return settings


def is_training_graph(graph: tf.Graph) -> bool:
    """Whether an Estimator or a training hook has prepared `graph` for training."""
    evaluating = graph.get_collection(tf.compat.v1.GraphKeys.EVAL_STEP)
    return bool(graph.get_collection(training_util.GLOBAL_STEP_READ_KEY)) and not evaluating


@functools.cache
def hide_missing_params_warning() -> None:
    """Our model function takes `params` since TPUEstimator insists, not since it needs any."""

    def is_wanted(record: logging.LogRecord) -> bool:
        unneeded = "params are not passed" in str(record.msg)
        return not (unneeded and "named_model_fn" in record.getMessage())

    logging.getLogger("tensorflow").addFilter(is_wanted)


def imported_tensor(import_operation: Any) -> tf.Tensor:
    """The TensorFlow tensor that `mtf.import_tf_tensor` was given."""
    return import_operation._tf_tensor


def shifted_dimension(shift_operation: Any) -> Any:
    return shift_operation._dim
