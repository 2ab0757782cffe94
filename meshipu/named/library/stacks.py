"""Stacks of layers."""

import copy
import functools
from collections.abc import Callable
from typing import Any


def call(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Decoding takes no gradient, and has to keep what the layers compute."""

    @functools.wraps(stock)
    def mended(stack: Any, context: Any, x: Any) -> Any:
        if context.mode in ("first_part", "incremental"):
            stack = copy.copy(stack)
            stack._recompute_grads = False
        return stock(stack, context, x)

    return mended
