"""Builds a Mesh TensorFlow graph whose variables have names and shapes, but no TensorFlow ops."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat import patching
from meshipu.compat.internals.variable_scopes import graph_for_many_scopes
from meshipu.compat.mesh_tensorflow import mtf


class _Master:
    """Stands for a variable, which is made after all if a model asks it for more than its name."""

    def __init__(self, name: str, make: Callable[[], Any]) -> None:
        self.name, self._make = f"{name}:0", functools.cache(make)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._make(), attribute)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        return tf.convert_to_tensor(self._make(), dtype)


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    """A new `tf.Graph` that never runs. For a large model, variables would be most of its cost."""
    init, on_mesh = mtf.Variable.__init__, False

    def init_on_mesh(*args: Any, **kwargs: Any) -> None:
        nonlocal on_mesh
        on_mesh = True
        try:
            init(*args, **kwargs)
        finally:
            on_mesh = False

    def get_variable(getter: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
        make = functools.partial(getter, name, *args, **kwargs)
        return _Master(name, make) if on_mesh else make()

    with graph_for_many_scopes().as_default(), contextlib.ExitStack() as stack:
        stack.callback(patching.replace(mtf.Variable, "__init__", init_on_mesh))
        tf.train.create_global_step()
        tf.get_variable_scope().set_custom_getter(get_variable)
        yield
