"""Graphcore's marks for its system analyser. They record nothing unless PVTI_OPTIONS asks."""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any


def createTraceChannel(name: str) -> str:
    if json.loads(os.environ.get("PVTI_OPTIONS") or "{}").get("enable") in ("true", True):
        raise NotImplementedError(
            "PVTI_OPTIONS asks libpvti for a trace, which needs Graphcore's SDK. Unset it, or use "
            "TensorFlow's own profiler."
        )
    return name


def checkTraceChannel(channel: str) -> bool:
    """Whether the channel records."""
    return False


def _mark(*_: object) -> None:
    """There is no trace to put it in."""


enableTraceChannel = disableTraceChannel = closeTrace = _mark


class Tracepoint(contextlib.nullcontext[None]):
    """Marks a `with` block, or what lies between `begin` and `end`."""

    begin = end = event = staticmethod(_mark)

    def __init__(self, channel: str, label: str) -> None:
        super().__init__()


def instrument_fn(channel: str) -> Callable[[Any], Any]:
    """A decorator that marks each call of a function."""
    return lambda function: function
