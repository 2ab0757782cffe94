"""Keeps a model of another Keras from running on the host as though it were on IPUs."""

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from meshipu.compat.patching import replace

# The modules that hold the `Model` of Keras 3, and of the remnant inside TensorFlow.
_OTHERS = ("keras.src.models.model", "tensorflow.python.keras.engine.training")
_ADVICE = (
    "IPUStrategy needs Keras 2 (tf_keras). Use `meshipu run`, or call meshipu.activate() before "
    "anything imports TensorFlow or Keras, and leave TF_USE_LEGACY_KERAS unset."
)


class _NoKeras3(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if name == "keras.src":
            raise ImportError(f"Keras 3 is being imported in a strategy's scope. {_ADVICE}")


@contextlib.contextmanager
def other_keras_refused() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, _OTHERS)):
            if not module.__name__.startswith("tf_keras"):
                stack.callback(replace(module.Model, "__init__", _refusing(module.Model.__init__)))
        finder = _NoKeras3()
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), finder)
        stack.callback(sys.meta_path.remove, finder)
        yield


def _refusing(stock: Any) -> Any:
    def initialize(model: Any, *args: Any, **kwargs: Any) -> None:
        if tf.distribute.has_strategy():  # Other threads are not in the scope.
            kind = "Keras 3" if stock.__module__.startswith("keras") else "tensorflow.python.keras"
            raise RuntimeError(f"A {kind} model would run on the host. {_ADVICE}")
        stock(model, *args, **kwargs)

    return initialize
