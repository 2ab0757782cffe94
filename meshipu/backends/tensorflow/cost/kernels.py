"""Lists which kernels certainly allocate memory, and what each one waits for."""

from collections.abc import Iterable, Iterator, Sequence

from meshipu.backends.tensorflow.cost.timing import is_view
from meshipu.backends.tensorflow.schedule import Schedule
from meshipu.cost import room
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import needed
from meshipu.ir.types import Value

# Any other kind may hand on the memory of an operand.
_ALLOCATING = ops.Contract, ops.Convolve, ops.Fused, ops.Gather, ops.Map, ops.Scatter, ops.Tiled


def kernels_of(
    steps: Sequence[Instruction], results: Sequence[Value], schedule: Schedule
) -> Iterator[list[room.Kernel]]:
    """The kernels of the steps, those of each task of a pipeline, and those of a tile."""
    opened = [x for y in steps for x in (y.op.body if isinstance(y.op, ops.Function) else [y])]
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
        sizes = (y.bytes for y in kernel.outputs if isinstance(kernel.op, _ALLOCATING))
        kernels.append(room.Kernel(inputs, outputs, dict(zip(outputs, sizes))))
        if isinstance(op := kernel.op, ops.Tiled):
            yield from kernels_of([op.tile], op.tile.outputs, schedule)
        for block, _, _ in op.work.values() if isinstance(op, ops.Pipeline) else ():
            yield from kernels_of(schedule.steps_inside(block), block.results, schedule)
    # Nothing is written until every result exists.
    ends = operands(results)
    yield [*kernels, room.Kernel(ends, ["ready"], {}), room.Kernel([*ends, "ready"], [], {})]
