"""Operations for IPU programs. Each module loads on first use."""

import importlib
import pkgutil
from typing import Any

__all__ = [module.name for module in pkgutil.iter_modules(__path__)]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'meshipu.ipu.ops' has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
