"""The private names of Estimator, its hooks and Mesh TensorFlow that our estimators rely on."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as v1
from tensorflow.python.training import evaluation, monitored_session, training_util

from meshipu.compat.imports import mend_imports

mend_imports()

# The base of the Estimators of both TensorFlow 1 and 2.
Estimator = v1.estimator.Estimator
# Its private methods that are corrected.
EXPORT, CALL_MODEL_FN = "_export_all_saved_models", "_call_model_fn"
WARM_START = "_maybe_warm_start"
# The base of ours.
EstimatorV2 = tf.estimator.Estimator
# Calls `before_run` and `after_run` of some hooks around each run of a session that exists.
HookedSession = monitored_session._HookedSession


class Overridable:
    """Put before an Estimator among a class's bases, it lets that class override `train` too."""

    def _assert_members_are_not_overridden(self) -> None:
        pass


class OwnInput(Overridable):
    """Also has the class's `_input` call input functions, and makes the step a resource."""

    def _create_global_step(self, graph: tf.Graph) -> Any:
        """TensorFlow 1's default is a reference variable."""
        with v1.variable_scope(v1.get_variable_scope(), use_resource=True):
            return v1.train.create_global_step(graph)

    def _call_input_fn(self, input_fn: Any, mode: str, input_context: Any = None) -> Any:
        with tf.device("/cpu:0"):
            return self._input(input_fn, mode)

    def _input(self, input_fn: Any, mode: str) -> Any:
        raise NotImplementedError


def runs_elsewhere(estimator: Any) -> bool:
    """Whether it trains on a TPU, under a distribution strategy or with parameter servers."""
    on_tpu = getattr(getattr(estimator, "_ctx", None), "_use_tpu", False)
    config = estimator._config
    is_shared = config.num_ps_replicas or config.num_worker_replicas > 1
    return bool(on_tpu or is_shared or config.train_distribute or config.eval_distribute)


def create_global_step(estimator: Any) -> None:
    """Also makes the read of it that stock hooks fetch beside a step."""
    estimator._create_and_assert_global_step(v1.get_default_graph())
    training_util._get_or_create_global_step_read()


def open_input(estimator: Any, input_fn: Any, mode: str) -> tuple[tuple[Any, Any], list[Any]]:
    """Returns an input function's features and labels, and the hooks that start its pipeline."""
    features, labels, hooks = estimator._get_features_and_labels_from_input_fn(input_fn, mode)
    return (features, labels), hooks


def build_evaluation(estimator: Any, input_fn: Any, checkpoint_path: str) -> tuple[Any, ...]:
    """Adds the ops of `evaluate`. Returns its scaffold, a batch's op, the results and the hooks."""
    scaffold, update, results, hooks = estimator._evaluate_build_graph(
        input_fn, [], checkpoint_path
    )
    return scaffold, [update, evaluation._get_or_create_eval_step().assign_add(1)], results, hooks


def warm_start_of(estimator: Any) -> Any:
    return estimator._warm_start_settings


def with_signature_of(function: Callable[..., Any], wrapper: Callable[..., Any]) -> Any:
    """Estimator reads a function's parameters to choose what to pass, and looks through this."""
    return tf.__internal__.decorator.make_decorator(function, wrapper)


class SaverHook(NamedTuple):
    """What a stock CheckpointSaverHook was told."""

    folder: str
    basename: str
    steps: int | None
    seconds: float | None
    saver: Any
    listeners: list[Any]
    saves_graph: bool

    @classmethod
    def of(cls, hook: Any) -> "SaverHook":
        saver = hook._saver or (hook._scaffold and hook._scaffold.saver)
        timer, basename = hook._timer, os.path.basename(hook._save_path)
        when = timer._every_steps, timer._every_secs
        return cls(
            hook._checkpoint_dir, basename, *when, saver, hook._listeners, hook._save_graph_def
        )

    @staticmethod
    def listeners_of(hook: Any) -> list[Any]:
        """A subclass need not have run stock's constructor."""
        return getattr(hook, "_listeners", [])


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
