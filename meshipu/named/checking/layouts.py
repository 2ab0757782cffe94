"""Chooses layouts to check a graph under."""

from typing import Any

from meshipu.ir.layout import Layout
from meshipu.named import mtf
from meshipu.named.graph import all_operations

# Few sizes divide by both, so most models meet an even and an uneven split.
_AXES = {"x": 2, "y": 3}


def covering_layouts(graph: Any) -> list[Layout]:
    """Returns a few layouts that between them split each dimension that can be split."""
    shapes = [x.shape for op in all_operations(graph.operations) for x in op.outputs]
    names = [dim.name for shape in shapes for dim in shape if dim.size > 1]
    twice = {n for s in shapes for n in s.dimension_names if s.dimension_names.count(n) > 1}
    waiting = [name for name in dict.fromkeys(names) if name[0] != "_" and name not in twice]
    groups = {frozenset(shape.dimension_names) for shape in shapes} | {
        frozenset(dim.name for x in op.inputs + op.outputs for dim in x.shape)
        for op in all_operations(graph.operations)
        if not isinstance(op, mtf.ReshapeOperation | mtf.Assign | mtf.WhileLoopOperation)
    }
    layouts = []
    while waiting:
        rules: dict[str, str] = {}
        for name in waiting:
            taken = {rules.get(other) for group in groups if name in group for other in group}
            if free := [axis for axis in _AXES if axis not in taken]:
                rules[name] = min(free, key=list(rules.values()).count)
        waiting = [name for name in waiting if name not in rules]
        mesh = {axis: size for axis, size in _AXES.items() if axis in rules.values()}
        layouts.append(Layout.parse(mesh, rules))
    return layouts
