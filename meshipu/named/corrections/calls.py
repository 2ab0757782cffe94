"""What every operation that a model calls does besides its work.

It takes a dimension by its name, if its tensors have just one of that name. And when it fails, it
says on which line, what it was given, and what would work.
"""

import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import UserError, suggest
from meshipu.history import described, why_absent, why_present, why_unlike
from meshipu.lines import current_line, line_of
from meshipu.named.corrections.dimensions import require_dimensions
from meshipu.named.corrections.entry import install

# The parameters that take tensors. A function that starts with one, or a mesh, is an operation.
_TENSORS = re.compile(
    r"[abkqtvx]|x[12]|[xy]s|condition|if_true|if_false|indices|logits|targets|weights|tensor"
    r"|tensor_or_shape|query_\w+|new_val|var"
)
_NO_OPERATIONS = re.compile(r"_.*|convert_.*|compatible_.*|assign\w*_slice")

# The parameters that take one dimension, several, or the name of one.
_ONE = re.compile(r"(\w+_)?dim|\w+_channels|heads")
_SEVERAL = re.compile(r"\w+_dims|(output_|new_|noise_)?shape")
_NAME = re.compile(r"(\w+_)?dim_name|old_name|new_name")
# Those whose dimensions the tensors must have.
_EXISTING = "dim", "reduced_dim", "split_dim", "pool_dim", "old_dim_or_dims", "old_name"
_NEW = "new_dims", "new_dim_or_dims", "new_name", "output_dim"

_MISTAKES = AssertionError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError


class CallError(UserError, TypeError):
    """Arguments that do not fit a signature. Programs catch TypeError to try an older one."""


def apply() -> None:
    for name in ("get_dim_by_name", "rename_dimension", "resize_dimension"):
        if not _is_explained(method := getattr(mtf.Shape, name)):
            install(f"ops.Shape.{name}", explained(method, f"Shape.{name}"))
    for path, module in (("ops", mtf.ops), ("layers", mtf.layers)):
        for name, function in list(vars(module).items()):
            if _is_operation(name, function):
                shown = (
                    f"mtf.{name.removeprefix('mtf_')}" if path == "ops" else f"mtf.layers.{name}"
                )
                install(f"{path}.{name}", explained(function, shown))


def _is_operation(name: str, function: Any) -> bool:
    if not inspect.isfunction(function) or _NO_OPERATIONS.fullmatch(name):
        return False
    first = next(iter(inspect.signature(function).parameters), "")
    is_operation = first in ("mesh", "cond_fn", "tf_fn") or _TENSORS.fullmatch(first)
    return bool(is_operation) and not _is_explained(function)


def _is_explained(function: Any) -> bool:
    return bool(function.__code__.co_filename == __file__)


def explained(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Returns `function`, which takes names for dimensions and explains its failures as `name`."""
    parameters = inspect.signature(function).parameters
    positional = [x.name for x in parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    first = next((at for at, key in enumerate(positional) if _kind(key)), len(positional))

    @functools.wraps(function)
    def operation(*args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) > first or (kwargs and any(map(_kind, kwargs))):
                given = dict(zip(positional, args), **kwargs)
                if resolved := dict(_resolved(name, given)):
                    named = (resolved.get(key, x) for key, x in zip(positional, args))
                    args = (*named, *args[len(positional) :])
                    kwargs = {key: resolved.get(key, x) for key, x in kwargs.items()}
            return function(*args, **kwargs)
        except _MISTAKES as error:
            given, line = dict(zip(positional, args), **kwargs), current_line()
            # It may come from a function that the model has passed in, or from a gradient.
            if not line or line_of(error) or getattr(error, "line", "") not in ("", line):
                raise
            # An inner operation's explanation gives way to one in the terms of the model's call.
            cause = getattr(error, "explains", error)
            if (mistake := _mistake(name, function, given, cause)) is None:
                raise
            mistake.details = [f"{name} was given:", *own] if (own := _operands(given)) else []
            if mistake.at(line) is error:
                raise
            vars(mistake)["explains"] = cause
            raise mistake from None if mistake is cause else cause

    return operation


def _tensors(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Whatever stands where a tensor belongs, and any other mtf tensor."""
    for key, value in given.items():
        is_list = isinstance(value, list | tuple)
        for position, x in enumerate(value if is_list else [value]):
            if isinstance(x, mtf.Tensor) or _TENSORS.fullmatch(key):
                yield f"{key}[{position}]" if is_list else key, x


def _given_tensors(given: Mapping[str, Any]) -> list[Any]:
    return [x for _, x in _tensors(given) if isinstance(x, mtf.Tensor)]


def _operands(given: Mapping[str, Any]) -> list[str]:
    return [f"  {key}: {described(x)}" for key, x in _tensors(given) if isinstance(x, mtf.Tensor)]


@functools.cache
def _kind(parameter: str) -> re.Pattern[str] | None:
    return next((kind for kind in (_SEVERAL, _ONE, _NAME) if kind.fullmatch(parameter)), None)


def _resolved(name: str, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The arguments that stock would not take, in the form in which it does."""
    for key, value in given.items():
        if value is None or isinstance(value, mtf.Shape) or (kind := _kind(key)) is None:
            continue
        if isinstance(value, mtf.Dimension):
            if kind is _SEVERAL:
                yield key, [value]
            elif kind is _NAME:
                yield key, _name_of(name, key, value, given)
        elif kind is _ONE and isinstance(value, str):
            yield key, _dimension(name, key, value, given)
        elif kind is _SEVERAL:
            # A string such as "a:2,b:3" is a shape already.
            dims = [value] if isinstance(value, str) and value and ":" not in value else value
            if isinstance(dims, list | tuple) and any(isinstance(x, str) for x in dims):
                yield key, [_dimension(name, key, x, given) for x in dims]


def _dimension(name: str, key: str, dim: Any, given: Mapping[str, Any]) -> Any:
    if not isinstance(dim, str):
        return dim
    tensors = _given_tensors(given)
    shapes = [x.shape for x in tensors] + [x for x in given.values() if isinstance(x, mtf.Shape)]
    known = {x for shape in shapes for x in shape}
    found = sorted(x for x in known if x.name == dim)
    if len(found) == 1:
        return found[0]
    start = f"{name} got the name {dim!r} in {key}"
    if found:
        sizes = " and ".join(str(x.size) for x in found)
        raise UserError(f"{start}, which has the sizes {sizes}. Rename one of the two.")
    history = next(filter(None, (why_absent(x, dim) for x in tensors)), "")
    raise UserError(
        f"{start}, but no tensor that it was given has that dimension."
        f"{history or suggest(dim, (x.name for x in known))} A new one needs a size: "
        f"mtf.Dimension({dim!r}, size)."
    )


def _name_of(name: str, key: str, dim: Any, given: Mapping[str, Any]) -> str:
    """Its size must not go unheeded."""
    old = given.get("old_name") if key == "new_name" else dim
    tensors = _given_tensors(given)
    if any((getattr(old, "name", old), dim.size) in x.shape.dims for x in tensors):
        return str(dim.name)
    raise UserError(
        f"{name} takes a name as {key}, and does not make a dimension of size {dim.size}. "
        f"Write {dim.name!r}."
    )


def _mistake(name: str, function: Any, given: Mapping[str, Any], error: Any) -> UserError | None:
    """Looks for the usual reasons why a call fails."""
    if advice := _wrong_kind(name, given):
        return UserError(advice)
    tensors = _given_tensors(given)
    new = [getattr(x, "name", x) for key in _NEW for x in _entries(given.get(key))]
    held = [dim for x in tensors[:1] for dim in new if dim in x.shape.dimension_names]
    if repeated := next((dim for dim in held if f"{dim!r} is repeated" in str(error)), None):
        return UserError(
            f"{name} cannot add the dimension {repeated!r}, which its tensor has already."
            + why_present(tensors[0], repeated)
        )
    if isinstance(error, UserError):
        return error
    if isinstance(error, NotImplementedError):
        return None
    try:
        existing = {key: given[key] for key in _EXISTING if key in given and tensors}
        require_dimensions(name, tensors, **existing)
    except UserError as absent:
        return absent
    # A bare assertion says nothing, but its source does.
    text = str(error).rstrip(". ") or str(traceback.extract_tb(error.__traceback__)[-1].line)
    dtypes = list(dict.fromkeys(x.dtype.name for x in tensors))
    if "dtypes must be equal" in text.lower() and len(dtypes) > 1:
        return UserError(
            f"{name} needs tensors of one dtype, not {' and '.join(dtypes)}. Convert one with "
            "mtf.cast(x, dtype)."
        )
    if isinstance(error, TypeError) and re.match(r"[\w.<>]+\(\) |got an unexpected", text):
        takes = ", ".join(inspect.signature(function).parameters)
        advice = f" {name} takes {takes.replace('disable_positional_args, ', '')}."
        return CallError(f"{text}." + advice * (" missing " not in text))
    if name == "mtf.transpose":
        shape = mtf.convert_to_shape(given["new_shape"])
        return UserError(
            f"{name} only reorders dimensions, so it cannot give {shape}."
            + why_unlike(given["x"], shape)
        )
    return UserError(f"{name} failed: {text}.")


def _wrong_kind(name: str, given: Mapping[str, Any]) -> str | None:
    if not isinstance(mesh := given.get("mesh"), mtf.Mesh) and "mesh" in given:
        return f"{name} takes a mesh first, such as x.mesh, and not a {type(mesh).__name__}."
    if "xs" in given and not isinstance(given["xs"], list | tuple):
        return f"{name} takes its tensors in a list, and dimensions by name: {name}([a, b], ...)."
    if given.get("disable_positional_args") is not None:
        return f"{name} takes its dimension by keyword. Write reduced_dim=... or output_shape=...."
    for key, x in _tensors(given):
        is_array = tf.is_tensor(x) or isinstance(x, np.ndarray)
        # These may be scalars of any kind.
        if is_array and (x.shape != () or key not in ("x1", "x2", "if_true", "if_false")):
            kind = "a TensorFlow tensor" if tf.is_tensor(x) else "a NumPy array"
            return (
                f"{name} got {kind} of shape {x.shape} as {key}. Name its dimensions first: "
                "mtf.import_tf_tensor(mesh, tensor, dimensions)."
            )
    for key, x in given.items():
        if _kind(key) in (_ONE, _SEVERAL) and any(isinstance(y, int) for y in _entries(x)):
            return (
                f"{name} got {x!r} as {key}, but dimensions go by name, not by position or size. "
                "Give the name of one that a tensor has, or mtf.Dimension(name, size)."
            )
        if _kind(key) is _ONE and isinstance(x, list | mtf.Shape):
            several = " To reduce several, give the others as output_shape."
            return f"{name} takes one dimension as {key}." + several * ("reduce_" in name)
    return None


def _entries(x: Any) -> list[Any]:
    """Those of a list or a tuple, unless it is a name with a size."""
    is_pair = isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], str)
    return list(x) if isinstance(x, list | tuple) and not is_pair else [x]
