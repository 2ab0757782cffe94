"""Marks functions whose code the hardware would keep only once."""

from collections.abc import Callable
from typing import Any

__all__ = ["outlined_function"]


def outlined_function(
    func: Callable[..., Any] | None = None,
    unique_sharding: bool = False,
    keep_input_layouts: bool | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """A decorator, bare or with arguments, that leaves its function as it is."""
    return outlined_function if func is None else func
