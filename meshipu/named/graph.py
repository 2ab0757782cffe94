"""Questions about a Mesh TensorFlow graph, loops included, and whether a layout fits it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from meshipu.compat.mesh_tensorflow import mtf
from meshipu.errors import LayoutWarning
from meshipu.history import line_at
from meshipu.ir.layout import Layout


def all_operations(operations: Iterable[Any]) -> Iterator[Any]:
    """The operations, each preceded by those inside it."""
    for op in operations:
        if isinstance(op, mtf.WhileLoopOperation):
            yield from all_operations([*op._cond_ops, *op._body_ops])
        yield op


def feeding_assignments(operations: Sequence[Any]) -> set[Any]:
    """The operations that some assignment depends on."""
    found: set[Any] = set()
    pending = [op for op in operations if isinstance(op, mtf.Assign)]
    while pending:
        op = pending.pop()
        if op not in found:
            found.add(op)
            loop_results = getattr(op, "_body_outputs", ())
            pending += [x.operation for x in (*op.inputs, *loop_results)]
    return found


def layout_problems(
    layout: Layout, operations: Sequence[Any], strict: bool, warn: bool
) -> list[str]:
    """Returns what stops `layout` from laying out the operations, and warns of what is idle."""
    tensors = [
        (op.name, x.shape.dimension_names) for op in all_operations(operations) for x in op.outputs
    ]
    dimensions = {name for _, names in tensors for name in names}
    absent = layout.absent_dimensions(dimensions)
    lines = {op.name: line_at(op) for op in all_operations(operations)}
    clashes = layout.clashes(tensors, _objection(operations), lines)
    problems = [*(absent if strict else ()), *clashes]
    if warn and not problems:
        for message in (*absent, *layout.idle_axes(dimensions)):
            warnings.warn(message, LayoutWarning, stacklevel=3)
    return problems


def _objection(operations: Sequence[Any]) -> Callable[[str, str], str | None]:
    """Tells why two dimensions cannot take turns on one mesh axis, if that must be a mistake."""

    def shapes(kind: Any) -> dict[frozenset[str], str]:
        made = (op for op in all_operations(operations) if isinstance(op, kind))
        return {frozenset(op.outputs[0].shape.dimension_names): op.name for op in made}

    def objection(*pair: str) -> str | None:
        for names, variable in shapes(mtf.Variable).items():
            if names.issuperset(pair):
                return f"Variable {variable!r} has both, and is stored in only one way."
        imported = [len(names.intersection(pair)) for names in shapes(mtf.ImportOperation)]
        if 2 in imported and 1 not in imported:
            return "The input never has one without the other, so they cannot take turns."
        return None

    return objection
