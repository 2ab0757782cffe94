"""Import paths that lead to other modules. Nothing loads until a program asks for it."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any


def alias_modules(targets: Mapping[str, str], unless_found: bool = False) -> Callable[[], None]:
    """Makes each module name, and each name below it, import the very object of its target.

    Packages above a name that do not exist are made, empty. With `unless_found`, a name whose top
    package is installed, or lies beside the program, is left to that. Returns a function that
    undoes this.
    """
    finder = _Aliases(targets, unless_found)
    sys.meta_path.insert(0, finder)
    return finder.remove


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, targets: Mapping[str, str], unless_found: bool) -> None:
        self._targets, self._unless_found = dict(targets), unless_found
        self._loaded: list[str] = []

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self._unless_found and self._alias_over(name) and _is_installed(name.partition(".")[0]):
            return None
        if name in self._targets or self._resolve(name):
            return importlib.machinery.ModuleSpec(name, self)
        if any(x.startswith(f"{name}.") for x in self._targets) and not _exists(name, path):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        # `import` returns what it finds here afterwards, and leaves that module's spec alone.
        sys.modules[name] = self._resolve(name) or module
        self._loaded.append(name)

    def remove(self) -> None:
        sys.meta_path.remove(self)
        for name in reversed(self._loaded):
            sys.modules.pop(name, None)
            parent, _, leaf = name.rpartition(".")
            if parent in sys.modules and not self._alias_over(parent):
                vars(sys.modules[parent]).pop(leaf, None)

    def _alias_over(self, name: str) -> str | None:
        return next((x for x in self._targets if f"{name}.".startswith(f"{x}.")), None)

    def _resolve(self, name: str) -> ModuleType | None:
        """The module at the same place below the target, if `name` is an alias and there is one."""
        root = self._alias_over(name)
        if root is None:
            return None
        module = importlib.import_module(self._targets[root])
        for part in name.removeprefix(root).split(".")[1:]:
            child = f"{module.__name__}.{part}"
            if not (hasattr(module, "__path__") and importlib.util.find_spec(child)):
                return None
            module = importlib.import_module(child)
        return module


def _specs(name: str, path: Any) -> Iterator[Any]:
    others = (finder for finder in sys.meta_path if not isinstance(finder, _Aliases))
    return filter(None, (finder.find_spec(name, path) for finder in others))


def _exists(name: str, path: Any) -> bool:
    return any(_specs(name, path))


def _is_installed(package: str) -> bool:
    """A mere folder of that name, say for a program's logs, does not count."""
    return any(spec.origin for spec in _specs(package, None))


def alias(name: str, target: str) -> Callable[[], None]:
    """`alias_modules` for one name."""
    return alias_modules({name: target})
