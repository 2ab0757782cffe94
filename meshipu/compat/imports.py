"""Makes `tensorflow_estimator` and `mesh_tensorflow` importable on current TensorFlow.

Each patch only adds a name that TensorFlow has dropped. None replaces one that exists.
"""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf
from tensorflow.python.framework import ops
from tensorflow.python.util import tf_export

from meshipu.compat import quiet
from meshipu.compat.patching import supply

OLDEST_TENSORFLOW = (2, 21)
NEWEST_TENSORFLOW = (2, 22)


class Patch(NamedTuple):
    """A missing name, why it is needed, and how to add it."""

    name: str
    reason: str
    add: Callable[[], None]


def _add_module(name: str, module: types.ModuleType) -> None:
    parent, _, leaf = name.rpartition(".")
    sys.modules.setdefault(name, module)
    supply(importlib.import_module(parent), leaf, sys.modules[name])


def _add_stand_in(name: str, **members: Any) -> None:
    if name not in sys.modules and importlib.util.find_spec(name) is None:
        module = types.ModuleType(name)
        vars(module).update(members)
        _add_module(name, module)


def _removed(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"TensorFlow {tf.__version__} no longer has {feature}.")

    return refuse


def _add_conversion_registry() -> None:
    supply(ops, "register_tensor_conversion_function", tf.register_tensor_conversion_function)


def _add_export_names() -> None:
    supply(tf_export, "ESTIMATOR_API_NAME", "estimator")
    for table, suffix in ((tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")):
        attributes = f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}"
        table.setdefault(tf_export.ESTIMATOR_API_NAME, tf_export._Attributes(*attributes))


def _add_coordinator() -> None:
    refuse = _removed("Estimator's distribute coordinator; describe the devices with a mesh")

    _add_stand_in(
        "tensorflow.python.distribute.estimator_training",
        init_run_config=refuse,
        should_run_distribute_coordinator=lambda config: False,
        estimator_train=refuse,
        estimator_evaluate=refuse,
        train_and_evaluate=refuse,
    )


def _add_tpu_embedding() -> None:
    refuse = _removed("TPUEstimator's embedding API")
    optimizers = "Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp StochasticGradientDescent"
    names = [f"{optimizer}Parameters" for optimizer in optimizers.split()]
    names += ["FeatureConfig", "TableConfig", "TPUEmbedding"]
    classes = {name: type(name, (), {"__init__": refuse}) for name in names}
    _add_stand_in("tensorflow.python.tpu.tpu_embedding", **classes)
    _add_stand_in("tensorflow.python.tpu.tpu_embedding_gradient")


def _add_session_support() -> None:
    names = (
        "GracefulShutdownHook ResetComputation ShutdownAllWorkers ShutdownLameWorkers "
        "start_worker_watchdog"
    )
    members = dict.fromkeys(names.split(), _removed("TPUEstimator's worker supervision"))
    _add_stand_in("tensorflow.python.tpu.session_support", **members)


def _add_estimator() -> None:
    for package, api in (
        ("tensorflow", "v2"),
        ("tensorflow.compat.v2", "v2"),
        ("tensorflow.compat.v1", "v1"),
    ):
        source = f"tensorflow_estimator.python.estimator.api._{api}.estimator"
        module = importlib.import_module(source)
        _add_module(f"{package}.estimator", module)


PATCHES = (
    Patch(
        "tensorflow.python.framework.ops.register_tensor_conversion_function",
        "Mesh TensorFlow registers its TPU variables through it on import.",
        _add_conversion_registry,
    ),
    Patch(
        "tensorflow.python.util.tf_export.ESTIMATOR_API_NAME",
        "Every public Estimator symbol is exported under it.",
        _add_export_names,
    ),
    Patch(
        "tensorflow.python.distribute.estimator_training",
        "RunConfig and train_and_evaluate ask it whether a coordinator is in use.",
        _add_coordinator,
    ),
    Patch(
        "tensorflow.python.tpu.tpu_embedding",
        "TPUEstimator imports it and its gradient module, even without embeddings.",
        _add_tpu_embedding,
    ),
    Patch(
        "tensorflow.python.tpu.session_support",
        "TPUEstimator imports it, and calls it only on a TPU.",
        _add_session_support,
    ),
    Patch(
        "tensorflow.compat.v1.estimator",
        "Mesh TensorFlow and its users reach Estimator here and at tf.estimator.",
        _add_estimator,
    ),
)


def check_version(version: str) -> None:
    """Raises ImportError unless this version of TensorFlow is supported."""
    major, minor = (int(part) for part in version.split(".")[:2])
    if not OLDEST_TENSORFLOW <= (major, minor) <= NEWEST_TENSORFLOW:
        oldest, newest = ("{}.{}".format(*v) for v in (OLDEST_TENSORFLOW, NEWEST_TENSORFLOW))
        raise ImportError(
            f"meshipu needs TensorFlow {oldest} to {newest}, but {version} is installed. "
            f"Run: pip install 'tensorflow=={newest}.*' 'tf-keras=={newest}.*'"
        )


@functools.cache
def mend_imports() -> None:
    """Applies every patch, once."""
    check_version(tf.__version__)
    quiet.hide_deprecations()
    for patch in PATCHES:
        patch.add()
