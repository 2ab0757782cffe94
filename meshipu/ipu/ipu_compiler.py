"""Makes one program of a function's ops."""

from collections.abc import Callable, Sequence
from typing import Any

from meshipu.errors import UserError
from meshipu.ipu._core import markers, tags
from meshipu.ipu._tracing import tracing

__all__ = ["compile"]


def compile(computation: Callable[..., Any], inputs: Sequence[Any] | None = None) -> Any:
    """Builds a program that runs on every replica of an IPU device.

    The function is called once. Only what its results depend on runs, and ops on one variable run
    in the order in which it made them.

    Args:
        computation: Returns tensors followed by operations, or a nested structure of tensors. It
            may create variables, and use tensors from outside.
        inputs: Its arguments, which may be nested. Every replica gets the same.

    Returns:
        Replica 0's tensors: in a list, or in the nested structure. Fetching any of them runs the
        whole program. If there are none, an operation that runs it.
    """
    region, nested = markers.Region(), tracing.inside_program()
    results = tracing.compile_program(computation, inputs)
    made = (op for op in region.graph.get_operations() if op in region)
    if not nested and not any(map(tags.is_ipu, markers.walk(made))):
        raise UserError(
            "The function was compiled, but it was not placed on an IPU device. Put the call, or "
            "the function's ops, inside `with ipu_scope('/device:IPU:0'):`."
        )
    return results
