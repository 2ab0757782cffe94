"""The entries of the tables of corrections."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from meshipu.compat.library import when_imported
from meshipu.compat.patching import replace


class Correction:
    """A replacement for the function or method at `target`, a path below `mesh_tensorflow`."""

    def __init__(self, target: str, replacement: Any, reason: str) -> None:
        self.target, self.replacement, self.reason = target, replacement, reason
        self.original = getattr(*_locate(target))

    def apply(self) -> None:
        self.install(self.replacement)

    def install(self, function: Any) -> None:
        install(self.target, function)


class LazyCorrection:
    """A correction to `name` in `module`, made once a program imports that module.

    `mend` takes what stock has there, and returns its replacement.
    """

    def __init__(self, module: str, name: str, mend: Callable[[Any], Any], reason: str) -> None:
        self.module, self.target = f"mesh_tensorflow.{module}", f"{module}.{name}"
        self.reason, self._mend = reason, mend

    @functools.cached_property
    def loaded(self) -> Correction:
        return Correction(self.target, self._mend(getattr(*_locate(self.target))), self.reason)

    def apply(self) -> None:
        when_imported(self.module, lambda: self.loaded.apply())


def install(target: str, function: Any) -> None:
    """Binds `function` at `target`, and wherever Mesh TensorFlow re-exports that."""
    owner, attribute = _locate(target)
    current = getattr(owner, attribute)
    replace(owner, attribute, function)
    for module_name in ("mesh_tensorflow", "mesh_tensorflow.ops_with_redefined_builtins"):
        module = sys.modules[module_name]
        for name in [name for name, x in vars(module).items() if x is current]:
            replace(module, name, function)


def _locate(target: str) -> tuple[Any, str]:
    """The object that holds `target`, and its name there."""
    *path, name = target.split(".")
    prefix = "mesh_tensorflow"
    owner = sys.modules[prefix]
    for part in path:
        prefix += f".{part}"
        # A module that has only just loaded is not yet an attribute of its package.
        owner = sys.modules.get(prefix) or getattr(owner, part)
    return owner, name
