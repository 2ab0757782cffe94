"""Leads the import paths that Keras 2.6 had to `tf_keras`."""

import builtins
import importlib
import pkgutil
import sys
from collections.abc import Container, Mapping, Sequence
from types import ModuleType
from typing import Any

import tensorflow as tf

from meshipu.compat.aliases import alias_modules
from meshipu.compat.keras import is_keras_2_chosen
from meshipu.compat.patching import Undo, replace, together
from meshipu.compat.tf1 import is_library

# TensorFlow's own copy, which has lost most of its layers and all of `datasets`.
_REMNANT = "tensorflow.python.keras"
_ROOTS = ("tf_keras", "tf_keras.api._v1.keras", "tf_keras.api._v2.keras")
_OPTIMIZERS = "tf_keras.src.optimizers"
_NEW_IN_KERAS_3 = ("KerasTensor", "Layer", "Variable", "config", "ops", "random", "tree")
_FOR_KERAS_3 = ". This is Keras 2. For Keras 3, set TF_USE_LEGACY_KERAS=0 in the shell."
_RENAMED = {
    "tf_keras.optimizer_v1": f"{_OPTIMIZERS}.optimizer_v1",
    "tf_keras.optimizer_v2": f"{_OPTIMIZERS}.legacy",
    f"{_OPTIMIZERS}.legacy.learning_rate_schedule": (
        f"{_OPTIMIZERS}.schedules.learning_rate_schedule"
    ),
    f"{_OPTIMIZERS}.legacy.utils": f"{_OPTIMIZERS}.utils",
}


def lead_to_keras_2(ipu: str) -> Undo:
    """Makes `keras`, `tensorflow.keras` and `tensorflow.python.keras` one Keras.

    Args:
        ipu: The module that is to be its `ipu`.
    """
    if not is_keras_2_chosen():
        return together()
    paths = {f"{root}.ipu": ipu for root in _ROOTS} | _RENAMED | _private_modules()
    paths["tensorflow.keras"] = _ROOTS[-1]
    if "keras" not in sys.modules:  # A Keras 3 that is loaded has to find its own modules.
        paths["keras"] = "tf_keras"
    packages = map(importlib.import_module, (*_ROOTS, *(f"{x}.utils" for x in _ROOTS[:2])))
    return together(
        replace(tf, "keras", vars(tf)["keras"]),  # Importing `tensorflow.keras` overwrites it.
        alias_modules(paths),
        *(_load_on_use(package, paths) for package in packages),
        replace(sys.modules["tensorflow.python"], "keras", _InPlaceOfRemnant(_REMNANT)),
        _divert_imports(),
    )


def _private_modules() -> dict[str, str]:
    """Modules such as `keras.engine`, which have since moved below `src`."""
    found = {}
    for package in ("", ".layers", ".utils"):
        public = importlib.import_module(f"tf_keras{package}")
        private = importlib.import_module(f"tf_keras.src{package}")
        for _, name, _ in pkgutil.iter_modules(private.__path__):
            if name not in vars(public):
                found[f"{public.__name__}.{name}"] = f"{private.__name__}.{name}"
                if package == ".utils":
                    found[f"{_ROOTS[1]}.utils.{name}"] = f"{private.__name__}.{name}"
    return found


def _load_on_use(package: ModuleType, paths: Container[str]) -> Undo:
    # The packages under `api` have a wrapper that looks names up in the real module.
    module = vars(package).get("_tfmw_wrapped_module", package)

    def missing(name: str) -> ModuleType:
        if f"{module.__name__}.{name}" not in paths:
            advice = _FOR_KERAS_3 if name in _NEW_IN_KERAS_3 else ""
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}{advice}")
        return importlib.import_module(f"{module.__name__}.{name}")

    return replace(module, "__getattr__", missing)


def _roots() -> list[str]:
    """Where to look for a name. Programs that build graphs mean TensorFlow 1's layers."""
    earlier = [] if tf.compat.v1.executing_eagerly_outside_functions() else [_ROOTS[1]]
    return [*earlier, "tf_keras", "tf_keras.src"]


class _InPlaceOfRemnant(ModuleType):
    def __getattr__(self, name: str) -> Any:
        roots = map(sys.modules.get, _roots())
        return getattr(next((x for x in roots if hasattr(x, name)), sys.modules[_REMNANT]), name)


def _divert_imports() -> Undo:
    """TensorFlow's own modules go on using the remnant, so it matters who imports."""
    stock = builtins.__import__

    def import_(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if not level and f"{name}.".startswith(f"{_REMNANT}.") and not is_library(globals):
            for root in _roots():
                try:
                    module = stock(name.replace(_REMNANT, root), fromlist=fromlist or ["__name__"])
                except ModuleNotFoundError:
                    continue
                if all(x == "*" or hasattr(module, x) for x in fromlist or ()):
                    return module if fromlist else stock("tensorflow", globals)
        return stock(name, globals, locals, fromlist, level)

    return replace(builtins, "__import__", import_)
