"""Refuses a dimension that an operation's inputs lack.

Mesh TensorFlow's own layers and gradients pass such dimensions on purpose, so their calls pass.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError, suggest
from meshipu.history import why_absent
from meshipu.named.corrections.common import by_name, called_by_library


def require_dimensions(function: str, inputs: Any, **arguments: Any) -> None:
    """Refuses arguments of `function` that name a dimension that none of its `inputs` has.

    Args:
        function: Its name.
        inputs: A tensor or a shape, or a list of them.
        **arguments: Each is None, a dimension, a dimension's name, or several of those.
    """
    inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
    shapes: list[Any] = [getattr(x, "shape", x) for x in inputs]
    sizes = {dim.name: dim.size for shape in shapes for dim in shape}
    present = {*sizes, *(dim for shape in shapes for dim in shape)}
    for argument, given in arguments.items():
        for dim in _listed(given):
            if dim in present or called_by_library():
                continue
            name = dim if isinstance(dim, str) else dim.name
            size = "" if isinstance(dim, str) else f" of size {dim.size}"
            hint = f" Its size there is {sizes[name]}." if name in sizes else suggest(name, sizes)
            tensors = (x for x in inputs if isinstance(x, mtf.Tensor) and name not in sizes)
            hint = next(filter(None, (why_absent(x, name) for x in tensors)), hint)
            raise UserError(
                f"{function} got dimension {name!r}{size} as {argument}, but it is not in "
                f"{' or '.join(map(str, shapes))}.{hint}"
            )


def _listed(given: Any) -> Iterable[Any]:
    if given is None:
        return []
    if isinstance(given, str):
        return [given]
    if len(given) == 2 and isinstance(given[0], str) and not isinstance(given[1], str):
        return [mtf.convert_to_dimension(given)]
    return [dim for entry in given for dim in _listed(entry)]


def require_output(function: str, inputs: Sequence[Any], output_shape: Any) -> None:
    """An output may add dimensions or sum some. Doing both is what a mistaken name looks like."""
    output = mtf.convert_to_shape(output_shape)
    dims = (dim for x in inputs for dim in getattr(x, "shape", x))
    if output is not None and any(dim not in output.dims for dim in dims):
        require_dimensions(function, list(inputs), output_shape=output)


def having(stock: Callable[..., Any], *arguments: str) -> Callable[..., Any]:
    """Returns `stock`, which refuses `arguments` with a dimension that its first one lacks."""
    first = next(iter(inspect.signature(stock).parameters))

    @functools.wraps(stock)
    def corrected(*args: Any, **kwargs: Any) -> Any:
        given = by_name(stock, args, kwargs)
        if first in given:
            named = {name: given.get(name) for name in arguments}
            if isinstance(named.get("noise_shape"), str):
                named["noise_shape"] = mtf.convert_to_shape(named["noise_shape"])
            require_dimensions(stock.__name__, given[first], **named)
        return stock(*args, **kwargs)

    return corrected
