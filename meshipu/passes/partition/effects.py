"""Rules for instructions that touch state, or whose insides the compiler cannot see."""

from collections.abc import Sequence

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Value
from meshipu.passes.partition.partitioner import Partitioner
from meshipu.passes.partition.sharding import place, settle


def source(p: Partitioner, instruction: Instruction) -> Value:
    dims = tuple(p.place(instruction.output).values())
    return p.source(instruction.op, dims, instruction.output.dtype)


def foreign(p: Partitioner, instruction: Instruction) -> Sequence[Value]:
    """Gives and takes slices as stock Mesh TensorFlow defines them.

    That knows only dimensions that have one axis to themselves, so it sees the others whole.
    """
    placed = [dim for x in instruction.values for dim in p.place(x).values()]
    names = {x.name for x in placed if len(x.axes) > 1 or x.axes != p.layout.axes_of(x.name)}
    whole = {dim.whole for dim in placed if dim.name in names}
    inputs = [p.exact(x, p.place(x, whole=whole)) for x in instruction.inputs]
    outputs = [Value(tuple(p.place(x, whole=whole).values()), x.dtype) for x in instruction.outputs]
    return p.effect(instruction.op, inputs, outputs)


def write(p: Partitioner, instruction: Instruction, op: ops.Write) -> Sequence[Value]:
    """Each new value is laid out like its own variable."""
    layouts = (p.shards.stored.get(target.variable, p.given) for target in op.targets)
    inputs = [p.exact(x, place(layout, x.dims)) for x, layout in zip(instruction.inputs, layouts)]
    return p.effect(op, inputs, [instruction.output.twin()])


def call(p: Partitioner, instruction: Instruction, op: ops.Call) -> Sequence[Value]:
    """A user's function sees whole what it cannot split, and never sees padding."""
    names = set(op.splittable) & {dim.name for x in instruction.values for dim in x.dims}
    while True:
        # Split over one axis, two dimensions would meet each other only along the diagonal.
        layout = p.layout.with_splits(settle(p.layout, names))
        placed = [dim for x in instruction.values for dim in place(layout, x.dims).values()]
        if not (uneven := {dim.name for dim in placed if dim.padded}):
            break
        names -= uneven
    inputs = [p.exact(x, place(layout, x.dims)) for x in instruction.inputs]
    # An argument that lacks a split dimension was used by every part, and each owes it a share.
    summed = p.axes(placed) if op.is_gradient else ()
    outputs = []
    for x in instruction.outputs:
        dims = tuple(place(layout, x.dims).values())
        outputs.append(Value(dims, x.dtype, tuple(a for a in summed if a not in p.axes(dims))))
    return p.effect(op, inputs, outputs)


def check_range(p: Partitioner, instruction: Instruction) -> Value:
    """Each device checks the real entries of its own slice."""
    x = p.fetch(instruction.inputs[0])
    return p.emit(instruction.op, [p.mask(x, x.dims, 0)], x.dims)


def after(p: Partitioner, instruction: Instruction) -> Sequence[Value]:
    x = p.fetch(instruction.inputs[0])
    awaited = [p.peek(value) for value in instruction.inputs[1:]]
    return p.effect(instruction.op, [x, *awaited], [Value(x.dims, x.dtype)])


def print_values(p: Partitioner, instruction: Instruction) -> Sequence[Value]:
    """Prints whole tensors, once."""
    x = p.fetch(instruction.inputs[0])
    shown = [p.exact(value, p.place(value, whole=value.dims)) for value in instruction.inputs[1:]]
    return p.effect(instruction.op, [x, *shown], [Value(x.dims, x.dtype)])
