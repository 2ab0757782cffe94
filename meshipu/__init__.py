"""Mesh TensorFlow models on current TensorFlow, with the same answer under every layout.

Importing this package changes nothing and loads no TensorFlow. Each name loads on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from meshipu.errors import LayoutError, LayoutWarning, UserError

if TYPE_CHECKING:
    from meshipu.cli.recipes import recipe
    from meshipu.named import mtf
    from meshipu.named.lowering import Lowering
    from meshipu.named.mesh_impl import MeshImpl
    from meshipu.runtime.devices import session_config

__version__ = "0.1.0"

__all__ = [
    "LayoutError",
    "LayoutWarning",
    "Lowering",
    "MeshImpl",
    "UserError",
    "mtf",
    "recipe",
    "session_config",
]

_HOMES = {
    "Lowering": "meshipu.named.lowering",
    "MeshImpl": "meshipu.named.mesh_impl",
    "mtf": "meshipu.named",
    "recipe": "meshipu.cli.recipes",
    "session_config": "meshipu.runtime.devices",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'meshipu' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
