"""A tree of attributes that refuses unknown names and wrong types."""

import copy
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from meshipu.errors import UserError, suggest

# What else may stand for a type: NumPy's scalars, and an int for a float.
_ALSO = {bool: np.bool_, int: numbers.Integral, float: numbers.Real}


class Option(NamedTuple):
    """An option that takes more types than that of its default."""

    default: Any
    types: tuple[type, ...]


class OptionTree:
    """Built from a table of defaults, in which a dict with entries is a category."""

    def __init__(self, table: Mapping[str, Any], path: str = "") -> None:
        vars(self).update(_path=path, _types={})
        for name, entry in table.items():
            if isinstance(entry, dict) and entry:
                entry = OptionTree(entry, f"{path}{name}.")
            option = entry if isinstance(entry, Option) else Option(entry, (type(entry),))
            vars(self)[name] = copy.copy(option.default)
            self._types[name] = option.types

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Copying and pickling ask before the tree has been filled.
            raise AttributeError(name)
        raise _UnknownOptionError(
            f"'{self._path}{name}' is not a valid attribute of this config."
            + suggest(name, self._types)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(getattr(self, name), OptionTree):
            raise UserError(
                f"'{self._path}{name}' is a category and cannot be assigned to. Set one of its "
                f"options: {', '.join(getattr(self, name)._types)}."
            )
        types = self._types[name]
        if not isinstance(value, tuple((kind, _ALSO.get(kind, kind)) for kind in types)):
            raise TypeError(
                f"Trying to set '{self._path}{name}' to {value!r}, but it must be of type "
                f"{' or '.join(kind.__name__ for kind in types)}."
            )
        vars(self)[name] = value

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._types)
        return f"{type(self).__name__}({options})"


class _UnknownOptionError(UserError, AttributeError):
    """Programs expect a ValueError, and `hasattr` an AttributeError."""
