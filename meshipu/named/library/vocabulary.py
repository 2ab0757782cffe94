"""Vocabularies."""

from typing import Any, NoReturn


def absent(stock: Any) -> property:
    """The library decodes in the graph if `hasattr` finds a method for it, and else in Python."""

    def refuse(vocabulary: Any) -> NoReturn:
        raise AttributeError(f"{type(vocabulary).__name__} does not define {stock.__name__}.")

    return property(refuse)
