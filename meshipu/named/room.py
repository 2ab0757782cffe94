"""Refuses a lowered step that cannot fit in the memory of its devices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.named.lowering import Lowering
from meshipu.named.mesh_impl import MeshImpl
from meshipu.plan import room
from meshipu.plan.program import Instruction, Value, needed
from meshipu.plan.rules.convolution import ROLES
from meshipu.plan.schedule import steps_for
from meshipu.plan.timing import is_view, steps_of
from meshipu.plan.traffic import Scheduler
from meshipu.runtime import servers

# Any other kind may hand on the memory of an operand.
_ALLOCATING = frozenset({"contract", "fused", "gather", "map", "pieces", "scatter", *ROLES})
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
    written = [x for op in updates for x in program.write(op).inputs]
    wanted = program.provide([*written, *map(program.value, fetches)], alone=bool(updates))
    steps = [step.instruction for step in steps_for(program.schedule.provide(wanted))]
    inputs = [x.output for x in steps if x.kind == "input"]
    batch = max((_whole_bytes(x) for x in inputs), default=0)
    programs = _programs(steps, wanted, program._executor.schedule)
    room.require_for_step(servers.room(), variable_bytes(lowering.graph), batch, programs, _ADVICE)


def _is_on_cpus(impl: MeshImpl) -> bool:
    """A GPU needs no check, since its allocator refuses at once."""
    return all(":CPU:" in device for device in impl.devices)


def _whole_bytes(x: Value) -> int:
    return math.prod(dim.size for dim in x.dims) * tf.as_dtype(x.dtype).size


def _programs(
    steps: Sequence[Instruction], results: Sequence[Value], scheduler: Scheduler
) -> Iterator[list[room.Kernel]]:
    """The kernels of the steps, those of each task of a pipeline, and those of a stage's piece."""
    opened = [x for step in steps for x in (step.attrs["body"] if step.kind == "stage" else [step])]
    # A value that fusion has dissolved may be computed twice, so each making gets its own number.
    numbers: dict[Value, tuple[int, int]] = {}
    buffers: dict[tuple[int, int], tuple[int, int]] = {}
    kernels = []

    def operands(values: Iterable[Value]) -> list[tuple[int, int]]:
        known = [numbers[x] for x in values if x in numbers]
        return known + [buffers[x] for x in known if x in buffers]

    for position, kernel in enumerate(needed(opened, results)):
        inputs = operands(kernel.inputs)
        outputs = [(position, i) for i in range(len(kernel.outputs))]
        if is_view(kernel):
            viewed = ((numbers[x], y) for x, y in zip(kernel.inputs, outputs) if x in numbers)
            buffers.update((y, buffers.get(x, x)) for x, y in viewed)
        numbers.update(zip(kernel.outputs, outputs))
        sizes = (y.bytes for y in kernel.outputs if kernel.kind in _ALLOCATING)
        kernels.append(room.Kernel(inputs, outputs, dict(zip(outputs, sizes))))
        if kernel.kind == "pieces":
            piece = kernel.attrs["piece"]
            yield from _programs([piece], piece.outputs, scheduler)
        for task in kernel.attrs["work"].values() if kernel.kind == "pipeline" else ():
            yield from _programs(steps_of(task.block, scheduler), task.block.results, scheduler)
    # Nothing is written until every result exists.
    ends = operands(results)
    yield [*kernels, room.Kernel(ends, ["ready"], {}), room.Kernel([*ends, "ready"], [], {})]
