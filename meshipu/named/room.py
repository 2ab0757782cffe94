"""Refuses a lowered step that cannot fit in the memory of its devices."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from meshipu.cost import room
from meshipu.ir import ops
from meshipu.ir.program import needed
from meshipu.ir.types import Value
from meshipu.named.lowering import Lowering
from meshipu.named.mesh_impl import MeshImpl
from meshipu.runtime import servers

_ADVICE = (
    "Lower the batch size or the model's sizes. Micro-batches and recomputation shrink a step's "
    "tensors, and a mesh over more hosts adds memory. `meshipu explain` predicts what each needs."
)


def require_weights(graph: Any, impl: MeshImpl) -> None:
    """Raises TooLargeError if an `mtf.Graph`'s variables cannot fit. It needs no lowering."""
    if _is_on_cpus(impl):
        advice = "Lower the model's sizes, or use a mesh over more hosts."
        room.require(servers.room(), "The model", {room.STATE: variable_bytes(graph)}, advice)


def variable_bytes(graph: Any) -> int:
    return sum(v.shape.size * v.slice_dtype.size for v in graph.all_variables)


def require_room(lowering: Lowering, updates: Sequence[Any], fetches: Iterable[Any]) -> None:
    """Raises TooLargeError if one run cannot make the updates and compute the fetches.

    It counts each variable once and one device's tensors, since the CPU devices of a process may
    share buffers and take turns.
    """
    (program,) = lowering._programs.values()
    if not _is_on_cpus(program.impl):
        return
    request = program.compiled.request(updates, fetches, alone=bool(updates)).program
    work = needed(request.instructions, request.results)
    batch = max((_whole_bytes(x.output) for x in work if isinstance(x.op, ops.Input)), default=0)
    programs = program.executable.plan.kernels(request)
    room.require_for_step(servers.room(), variable_bytes(lowering.graph), batch, programs, _ADVICE)


def _is_on_cpus(impl: MeshImpl) -> bool:
    """A GPU needs no check, since its allocator refuses at once."""
    return all(":CPU:" in device for device in impl.devices)


def _whole_bytes(x: Value) -> int:
    return math.prod(dim.size for dim in x.dims) * x.dtype.bytes
