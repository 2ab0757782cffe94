"""Makes Mesh TensorFlow's model library importable: `transformer`, `bert` and `auto_mtf`.

Its modules import packages that most programs never use. While such a module loads, it gets a
stand-in for each, which imports the real package only when something is asked of it. Other code
does not see the stand-ins.
"""

import collections
import contextlib
import functools
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.aliases import alias
from meshipu.compat.input_state import CheckpointInputPipelineHook
from meshipu.compat.patching import replace, supply

_PACKAGES = ("auto_mtf", "bert", "transformer")
_WAITING: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)


class _StandIn(types.ModuleType):
    """Has `members` of its own, and looks up all other names in the real module."""

    def __init__(self, name: str, need: str, **members: Any) -> None:
        super().__init__(name)
        vars(self).update(members, _need=need)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        try:
            real = importlib.import_module(self.__name__)
        except ModuleNotFoundError as error:
            if not f"{self.__name__}.".startswith(f"{error.name}."):
                raise
            raise ModuleNotFoundError(self._need, name=error.name) from None
        return getattr(real, name)


def _as_numpy(dataset: Any) -> Iterator[Any]:
    if tf.executing_eagerly():
        return iter(dataset.as_numpy_iterator())
    return _run_out(tf.data.make_initializable_iterator(dataset))


def _run_out(iterator: Any) -> Iterator[Any]:
    graph = iterator.initializer.graph
    with graph.as_default():
        example, tables = iterator.get_next(), tf.tables_initializer()
    session = tf.Session(graph=graph)
    with contextlib.closing(session), contextlib.suppress(tf.errors.OutOfRangeError):
        session.run(tables)
        session.run(iterator.initializer)
        while True:
            yield session.run(example)


def _resource_filename(module: str, path: str) -> str:
    return os.path.normpath(os.path.join(str(sys.modules[module].__file__), os.pardir, path))


_DATASETS = {
    "tensorflow_datasets": _StandIn(
        "tensorflow_datasets",
        "This data set or vocabulary comes from TensorFlow Datasets, which is not installed. "
        "Run `pip install tensorflow-datasets`, or read local files.",
        as_numpy=_as_numpy,
    )
}
_RESOURCES = {
    "pkg_resources": _StandIn(
        "pkg_resources", "pkg_resources is not installed.", resource_filename=_resource_filename
    )
}
_NEEDS_SOLVER = (
    "auto_mtf needs the OR-Tools solver, which is not installed. Install meshipu's `auto` extra, "
    "or run `pip install ortools`."
)
_SOLVER = {
    "ortools.sat.python": _StandIn(
        "ortools.sat.python",
        _NEEDS_SOLVER,
        cp_model=_StandIn("ortools.sat.python.cp_model", _NEEDS_SOLVER),
    )
}
_STAND_INS: Mapping[str, Mapping[str, types.ModuleType]] = {
    "mesh_tensorflow.auto_mtf.layout_optimizer": _SOLVER,
    "mesh_tensorflow.transformer.dataset": _DATASETS,
    "mesh_tensorflow.transformer.dataset_test": _DATASETS,
    "mesh_tensorflow.transformer.utils": _DATASETS | _RESOURCES,
    "mesh_tensorflow.transformer.vocabulary": _DATASETS,
}


@contextlib.contextmanager
def stand_ins_for(module: str) -> Iterator[None]:
    """Lets the code of one module of the library import the packages that it can do without."""
    added = {k: x for k, x in _STAND_INS.get(module, {}).items() if sys.modules.get(k) is None}
    hidden = {name: sys.modules[name] for name in added if name in sys.modules}
    sys.modules.update(added)
    try:
        yield
    finally:
        for name in added:
            del sys.modules[name]
        sys.modules.update(hidden)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        with stand_ins_for(self.name):
            super().exec_module(module)
        for callback in _WAITING.pop(self.name, ()):
            callback()


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _STAND_INS and name not in _WAITING:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def when_imported(module: str, callback: Callable[[], None]) -> None:
    """Calls back as soon as a module of the library has loaded, before any other can use it."""
    if module in sys.modules:
        callback()
    else:
        _WAITING[module].append(callback)


@functools.cache
def mend_library(mtf: types.ModuleType) -> None:
    """Prepares the imports, and lets `mtf.transformer` and the others load on first use."""

    def load_package(name: str) -> types.ModuleType:
        if name not in _PACKAGES:
            raise AttributeError(f"module 'mesh_tensorflow' has no attribute {name!r}")
        return importlib.import_module(f"mesh_tensorflow.{name}")

    replace(mtf, "__getattr__", load_package)
    sys.meta_path.insert(0, _Finder())
    for name in ("tpu_config", "tpu_estimator"):
        alias(f"tensorflow.python.tpu.{name}", f"tensorflow_estimator.python.estimator.tpu.{name}")
    supply(tf.data.experimental, "CheckpointInputPipelineHook", CheckpointInputPipelineHook)
