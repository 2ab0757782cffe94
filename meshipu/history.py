"""Tells, for messages, which lines of a model gave a tensor its dimensions."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf

_SUMS = mtf.EinsumOperation, mtf.ReduceOperation


def line_at(op: Any) -> str:
    """The model's line that made an operation, or ""."""
    return getattr(op, "source_line", "")


def described(x: Any) -> str:
    dims = ", ".join(f"{dim.name}={dim.size}" for dim in x.shape)
    line = line_at(x.operation)
    return f"{x.dtype.name}[{dims}]" + (f", from {line}" if line else "")


def why_present(x: Any, name: str) -> str:
    """Sentences on where `x` got a dimension that it should not have, and who failed to sum it."""
    carriers = _behind(x, lambda y: _has(y, name))
    # Weights have the dimension on purpose, so look for where it first meets something else.
    first = next((op for op in carriers if not all(_has(y, name) for y in op.inputs)), carriers[0])
    text = f" Dimension {name!r} comes from {_where(first)}."
    # A residual connection spreads it over a tensor that was right until then.
    right = _learned(itertools.takewhile(lambda op: op is not first, x.graph.operations))
    for op in carriers:
        lacking = (y.operation for y in op.inputs if not _has(y, name))
        if isinstance(op, mtf.AddOperation) and not right.isdisjoint(lacking):
            before = _behind(op.outputs[0], lambda y: _has(y, name))
            return f"{text}{_last_chance(before, name)} Then {_where(op)} spreads it."
    return text + _last_chance(carriers, name)


def _last_chance(operations: Sequence[Any], name: str) -> str:
    """Names the last sum or dense layer that was handed a dimension, and kept it."""
    for op in reversed(operations):
        weights = list(filter(_is_weight, op.inputs))
        is_handed = any(_has(y, name) for y in op.inputs if y not in weights)
        if isinstance(op, _SUMS) and is_handed and (weights or _removed(op)):
            others = " and ".join(map(repr, _removed(op))) or "nothing"
            return f" The last sum that keeps it is {_where(op)}, which removes {others}."
    return ""


def why_absent(x: Any, name: str) -> str:
    """A sentence on the last operation before `x` that took a dimension away, if any did."""
    for op in reversed(_behind(x, lambda y: not _has(y, name))):
        if name in _removed(op):
            return f" Dimension {name!r} was removed by {_where(op)}."
    return ""


def why_unlike(x: Any, wanted: Any) -> str:
    """Sentences on the first dimension in which `x` differs from a shape."""
    have, want = x.shape.dimension_names, wanted.dimension_names
    lost = (why_absent(x, name) for name in want if name not in have)
    stray = (why_present(x, name) for name in have if name not in want)
    return next(lost, "") + next(stray, "")


def _has(x: Any, name: str) -> bool:
    return name in x.shape.dimension_names


def _is_weight(x: Any) -> bool:
    """Whether it is a variable, perhaps cast."""
    op, inputs = x.operation, x.operation.inputs
    return isinstance(inputs[0].operation if len(inputs) == 1 else op, mtf.Variable)


def _removed(op: Any) -> list[str]:
    names = (name for x in op.inputs for name in x.shape.dimension_names)
    return [name for name in dict.fromkeys(names) if not any(_has(y, name) for y in op.outputs)]


def _where(op: Any) -> str:
    return f"{op.name!r} ({line_at(op)})" if line_at(op) else repr(op.name)


def _behind(x: Any, follows: Callable[[Any], bool]) -> list[Any]:
    """The operations that lead to `x` through tensors that it `follows`, in the order made."""
    found, ordered = {x.operation}, []
    for op in reversed(x.graph.operations):
        if op in found:
            ordered.append(op)
            found.update(y.operation for y in op.inputs if follows(y))
    return ordered[::-1] or [x.operation]


def _learned(operations: Iterable[Any]) -> set[Any]:
    """Those that are computed from variables."""
    found: set[Any] = set()
    for op in operations:
        if any(_is_weight(y) or y.operation in found for y in op.inputs):
            found.add(op)
    return found
