"""The one switch that makes programs written for other libraries run on meshipu."""

import contextlib
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Self

from meshipu.compat import process

__all__ = ["Activation", "activate"]

# How to take back each reroute that is in force, by its name.
_in_force: dict[str, Callable[[], object]] = {}


class Activation:
    """What one call of `activate` changed. Leaving a `with` block takes that back."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._choice = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._choice.close()
        while self._names:
            _in_force.pop(self._names.pop())()

    def __repr__(self) -> str:
        return f"<meshipu activation: {len(_in_force)} reroutes in force>"


def activate(*, tf1: bool = False, backend: str | None = None) -> Activation:
    """Makes stock Mesh TensorFlow, TPUEstimator and IPU programs run on meshipu's engine.

    It holds for the whole process, and calling it again changes nothing but the back end. Call it
    before TensorFlow is imported if you can, since only then can it choose Keras 2 and the faster
    CPU kernels.

    Args:
        tf1: Also switch to graph mode, and have `import tensorflow` give TensorFlow 1's names.
        backend: "tensorflow" or "xla", for every mesh that names none.

    Returns:
        A context manager that takes back what this call rerouted. The corrections to Mesh
        TensorFlow stay, as they do after `from meshipu import mtf`.
    """
    from meshipu.backends import choice

    backend = choice.check(backend)
    if "meshipu.activation.table" not in sys.modules:
        process.prepare_process()
        process.load_tensorflow()
    from meshipu.activation import table

    activation = Activation()
    try:
        for reroute in (*table.REROUTES, *(table.TF1_REROUTES if tf1 else ())):
            if reroute.name not in _in_force:
                _in_force[reroute.name] = reroute.apply()
                activation._names.append(reroute.name)
    except BaseException:
        activation.__exit__(None, None, None)
        raise
    if backend:
        activation._choice.callback(choice.choose(backend))
    return activation
