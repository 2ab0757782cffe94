"""How values become the arguments of a user's body, stage or model function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu._core.markers import Loop
from meshipu.ipu._tracing import tracing
from meshipu.runtime.functions import Tensor


def as_list(values: Any) -> list[Any]:
    """A list or tuple is spread, None is nothing, and anything else is one value."""
    if isinstance(values, list | tuple):
        return list(values)
    return [] if values is None else [values]


def unpack(element: Any) -> tuple[list[Any], dict[str, Any]]:
    """A dataset's element as arguments. A dict that stands alone becomes keywords."""
    values = as_list(element)
    if len(values) == 1 and isinstance(values[0], Mapping):
        return [], dict(values[0])
    return values, {}


def draw(infeed: Any, loop: Loop) -> tuple[list[Any], dict[str, Any]]:
    """Takes an element from an infeed queue, if there is one, in each iteration of `loop`."""
    if infeed is None:
        return [], {}
    if not hasattr(infeed, "_dequeue"):
        raise TypeError(
            f"infeed_queue must be an IPUInfeedQueue, not a {type(infeed).__name__}. "
            "Wrap the dataset: IPUInfeedQueue(dataset)."
        )
    element = infeed._dequeue()
    loop.effects.append(tf.nest.flatten(element)[0].op)
    return unpack(element)


def call(
    function: Callable[..., Any], positional: Sequence[Any], keywords: Mapping[str, Any], role: str
) -> Any:
    """Calls a user's function, after checking that it takes these arguments."""
    try:
        inspect.signature(function).bind(*positional, **keywords)
    except ValueError:
        pass  # Some built-in functions have no signature.
    except TypeError as error:
        named = f" and the keywords {sorted(keywords)}" if keywords else ""
        raise TypeError(
            f"Supplied {role} cannot be called with the specified inputs, which are "
            f"{len(positional)} positional arguments{named}: {error}."
        ) from None
    return function(*positional, **keywords)


def count(number: Any, name: str, least: int) -> Tensor:
    """A number of iterations, as an int32 scalar."""
    tensor = tf.convert_to_tensor(number)
    known = tf.get_static_value(tensor)
    is_scalar = tensor.dtype.is_integer and tensor.shape.is_compatible_with([])
    rule = f"{name} must be a whole number of at least {least}"
    if not is_scalar or (known is not None and known < least):
        raise UserError(f"{rule}, not {number!r}.")
    if known is None and least:
        with tf.control_dependencies([tracing.fail_unless(tensor >= least, rule)]):
            tensor = tf.identity(tensor)
    return tf.cast(tensor, tf.int32)
