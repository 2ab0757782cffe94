"""Reads from the order and the names of a graph's operations which pass each belongs to."""

import re
from collections.abc import Sequence
from typing import Any

from meshipu.history import line_at
from meshipu.ir.instruction import Origin, Phase
from meshipu.marks import is_marked


def origins_of(graph: Any, operations: Sequence[Any]) -> tuple[dict[str, Origin], list[int]]:
    """Returns the origin for each name, and the ranks after which a stage may end.

    `mtf.gradients` builds the gradient of operation "x" under the scope "x/gradients".
    """
    scope = graph.captured_variable_scope.name
    origins: dict[str, Origin] = {}
    boundaries = []
    after_gradients: set[Any] = set()
    for rank, op in enumerate(operations):
        name = op.name.removeprefix(f"{scope}/")
        prefixes = (name[: match.start()] for match in re.finditer("/gradients/", name))
        owners = (origins[prefix] for prefix in prefixes if prefix in origins)
        forward, line = next((x for x in owners if x.rank is not None), None), line_at(op)
        if forward is not None:
            origins[op.name] = Origin(op.name, Phase.BACKWARD, forward.rank, line or forward.line)
        is_late = forward is not None or not after_gradients.isdisjoint(op.inputs)
        if is_late:
            after_gradients.update(op.outputs)
        # The copies that `recompute_grad` makes have the names of their originals.
        own = Origin(op.name, Phase.FORWARD, rank, line)
        own = own._replace(phase=Phase.UPDATE, rank=None) if is_late else own
        if origins.setdefault(op.name, own).rank == rank and is_marked(op):
            boundaries.append(rank)
    return origins, boundaries
