"""Lets a model say where its pipeline stages may end.

This imports nothing and adds no operation, so a marked model still runs on stock Mesh TensorFlow.
"""

from typing import Any

from meshipu.errors import UserError


def stage_boundary(x: Any) -> Any:
    """Returns `x`, and allows a pipeline stage to end with the operation that made it.

    Whatever else later operations need crosses the boundary too. If a model marks more places than
    the mesh's `stage` axis calls for, the planner takes those that balance the work.
    """
    if not hasattr(getattr(x, "operation", None), "mesh"):
        raise UserError(
            f"stage_boundary takes one Mesh TensorFlow tensor, not {x!r}. Of several that cross "
            "the boundary, mark the one that is made last."
        )
    x.operation.may_end_stage = True
    return x


def is_marked(operation: Any) -> bool:
    return getattr(operation, "may_end_stage", False)
