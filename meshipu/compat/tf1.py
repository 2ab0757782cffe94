"""TensorFlow 1's names and behaviour on plain `import tensorflow`, and what is gone for good."""

import builtins
import importlib
import importlib.abc
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.python import tf2

from meshipu.compat.patching import Undo, replace, together

v1 = tf.compat.v1

# These were written for TensorFlow 2, and go on getting it.
_LIBRARIES = re.compile(
    r"(tensorflow|tensorflow_(estimator|datasets|text|hub|probability|io|addons)|tensorboard"
    r"|tf_keras|keras|gin|meshipu|mesh_tensorflow)(\.|$)"
)
_SAME_IN_BOTH = frozenset({"compat", "compiler", "contrib", "core", "python"})
_GONE_MODULES = frozenset({"contrib", "pywrap_tensorflow"})
_SYMPTOMS = re.compile(
    "eager execution is enabled|with eager execution|[Ss]ession graph is empty"
    "|'(int|NoneType)' object has no attribute 'value'"
    "|unexpected keyword argument '(keep_prob|keep_dims|reduction_indices|squeeze_dims)'"
)
_NO_CONTRIB = (
    "tf.contrib was removed in TensorFlow 2. `meshipu run --tf1` brings back the commonest names "
    "of its compiler, data, framework, layers and rnn. Its TPU classes are in "
    "tf.compat.v1.estimator.tpu and tf.compat.v1.tpu, its resolvers in "
    "tf.distribute.cluster_resolver, and most of its other layers in tf.compat.v1.layers."
)


def use_graph_mode() -> Undo:
    was_v2, was_eager = tf2.enabled(), v1.executing_eagerly_outside_functions()
    v1.disable_v2_behavior()

    def undo() -> None:
        if was_v2:
            v1.reset_default_graph()
            v1.enable_v2_behavior()
            if not was_eager:
                v1.disable_eager_execution()

    return undo


class _TensorFlow1(ModuleType):
    """What a program's `import tensorflow` binds. The real module stays as it is."""

    def __getattr__(self, name: str) -> Any:
        if name in _GONE_MODULES:
            return importlib.import_module(f"tensorflow.{name}")
        return getattr(v1 if _is_in_v1(name) else tf, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(v1, name, value)

    def __dir__(self) -> list[str]:
        return dir(v1)


def _is_in_v1(name: str) -> bool:
    return name not in _SAME_IN_BOTH and name not in ("__path__", "__file__") and hasattr(v1, name)


def is_library(importer: Mapping[str, Any] | None) -> bool:
    """Whether these are the globals of a module that was written for today's TensorFlow."""
    return bool(_LIBRARIES.match(str((importer or {}).get("__name__"))))


def use_old_names() -> Undo:
    stock, facade = builtins.__import__, _TensorFlow1("tensorflow", tf.__doc__)
    vars(facade)["__spec__"] = tf.__spec__

    def import_(
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        package, _, below = name.partition(".")
        if level or package != "tensorflow" or is_library(globals):
            return stock(name, globals, locals, fromlist, level)
        if below and _is_in_v1(below.partition(".")[0]):
            name = f"tensorflow.compat.v1.{below}"
        module = stock(name, globals, locals, fromlist, level)
        if below.partition(".")[0] == "contrib":
            for wanted in fromlist or ():  # `from` would drop the words of an AttributeError.
                if wanted != "*" and not hasattr(module, wanted):
                    raise ImportError(f"There is no {name}.{wanted}. {_NO_CONTRIB}")
        return facade if module is tf else module

    return replace(builtins, "__import__", import_)


def lacking_in_contrib(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` of a module that has only some of the names that it had in `tf.contrib`."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(f"There is no {module}.{name}. {_NO_CONTRIB}")

    return missing


def would_mend(error: BaseException) -> bool:
    """Whether an error looks like that of a TensorFlow 1 program under TensorFlow 2."""
    missing = re.match(
        r"module '(?P<a>[\w.]+)' has no attribute '(?P<b>\w+)'"
        r"|cannot import name '(?P<d>\w+)' from '(?P<c>[\w.]+)'"
        r"|No module named '(?P<e>[\w.]+)'",
        str(error),
    )
    if missing is None:
        return tf2.enabled() and bool(_SYMPTOMS.search(str(error)))
    path = ".".join(filter(None, missing.group(*"abcde")))
    below = re.fullmatch(r"(?:tensorflow(?:\._api\.v2)?|tf_keras\.api\._v2\.keras)\.([\w.]+)", path)
    owner: Any = v1
    for part in below[1].split(".") if below else ():
        owner = getattr(owner, part, None)
    return below is not None and owner is not None


class _NoContrib(importlib.abc.MetaPathFinder):
    """Comes last, so it only sees what no other finder has."""

    def __init__(self, *packages: str) -> None:
        self._prefixes = tuple(f"{name}." for name in packages)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        if f"{name}.".startswith(self._prefixes):
            # With a `name`, `from tensorflow import contrib` would put its own message instead.
            raise ModuleNotFoundError(_NO_CONTRIB)


def explain_contrib(remains: str) -> Undo:
    """`remains` is the package that stands for `tf.contrib` under TensorFlow 1's names."""

    def explain(module: ModuleType) -> Undo:
        def missing(name: str) -> Any:
            usual = f"module {module.__name__!r} has no attribute {name!r}"
            raise AttributeError(_NO_CONTRIB if name == "contrib" else usual)

        return replace(module, "__getattr__", missing)

    finder = _NoContrib("tensorflow.contrib", f"{v1.__name__}.contrib", remains)
    sys.meta_path.append(finder)
    return together(
        lambda: sys.meta_path.remove(finder), explain(tf), explain(v1._tfmw_wrapped_module)
    )
