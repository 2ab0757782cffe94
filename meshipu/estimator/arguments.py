"""Reads what users hand to an Estimator: functions, settings and warm starts."""

import functools
import inspect
import json
import os
from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError


def call_with(function: Callable[..., Any], **offered: Any) -> Any:
    """Calls `function` with those of the offered arguments that it takes."""
    return function(**{name: offered[name] for name in parameters_of(function) if name in offered})


def parameters_of(function: Callable[..., Any]) -> list[str]:
    if not callable(function):
        raise UserError(
            f"Expected a function, and got {function!r}. Make the dataset inside a function, so "
            "that it belongs to the Estimator's graph."
        )
    bound = function.keywords if isinstance(function, functools.partial) else ()
    return [name for name in inspect.signature(function).parameters if name not in bound]


def as_json(settings: Any) -> Any:
    try:
        return json.loads(json.dumps(settings))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"settings must be JSON data, such as a dict of numbers: {error}."
        ) from None


def warm_start_settings(source: Any) -> Any:
    if source is None or isinstance(source, tf.estimator.WarmStartSettings):
        return source
    if not isinstance(source, str | bytes | os.PathLike):
        raise UserError(f"warm_start_from is {source!r}. Give a path or a WarmStartSettings.")
    return tf.estimator.WarmStartSettings(os.fsdecode(source))
