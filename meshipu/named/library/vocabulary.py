"""Vocabularies."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from meshipu.named.library.renamed import like


def absent(stock: Any) -> property:
    """The library decodes in the graph if `hasattr` finds a method for it, and else in Python."""

    def refuse(vocabulary: Any) -> NoReturn:
        raise AttributeError(f"{type(vocabulary).__name__} does not define {stock.__name__}.")

    return property(refuse)


def scoring_ids(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The model function uses its vocabulary only to decode, and whatever scores expects ids."""
    import gin

    current = inspect.unwrap(stock)

    def model_fn(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(current).bind(*args, **kwargs)
        if bound.arguments.get("score_in_predict_mode"):
            bound.arguments["vocabulary"] = None
        return current(*bound.args, **bound.kwargs)

    with gin.config.interactive_mode():
        return gin.configurable(denylist=["predict_fn"])(like(stock, model_fn, ()))
