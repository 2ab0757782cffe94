"""Rules for instructions that touch state, or whose insides the plan cannot see."""

from collections.abc import Container, Sequence

from meshipu.plan.partition import Partition
from meshipu.plan.program import Dim, Instruction, Value


def source(p: Partition, instruction: Instruction) -> Value:
    dims = tuple(p.place(instruction.output).values())
    return p.source(instruction.kind, dims, instruction.output.dtype, **instruction.attrs)


def by_the_layout(
    p: Partition, instruction: Instruction, whole: Container[Dim] = ()
) -> Sequence[Value]:
    """Gives and takes slices exactly as the layout defines them."""
    inputs = [p.exact(x, p.place(x, whole=whole)) for x in instruction.inputs]
    outputs = [Value(tuple(p.place(x, whole=whole).values()), x.dtype) for x in instruction.outputs]
    return p.effect(instruction.kind, inputs, outputs, **instruction.attrs)


def call(p: Partition, instruction: Instruction) -> Sequence[Value]:
    """A user's function sees whole what it cannot split, and never sees padding."""
    placed = [
        dim for x in (*instruction.inputs, *instruction.outputs) for dim in p.place(x).values()
    ]
    splittable = instruction.attrs["splittable"]
    names = {dim.name for dim in placed if dim.padded or dim.name not in splittable}
    # Split over one axis, two dimensions would meet each other only along the diagonal.
    owners = {dim.axis: dim.name for dim in placed if dim.name not in names}
    whole = {dim.whole for dim in placed if dim.name in names or owners[dim.axis] != dim.name}
    outputs = by_the_layout(p, instruction, whole)
    if instruction.attrs["gradient"]:
        # An argument that lacks a split dimension was used by every part, and each owes it a share.
        split = p.axes(dim for dim in placed if dim.whole not in whole)
        for x in outputs:
            x.partial = tuple(axis for axis in split if axis not in p.axes(x.dims))
    return outputs


def check(p: Partition, instruction: Instruction) -> Value:
    """Each device checks the real entries of its own slice."""
    x = p.fetch(instruction.inputs[0])
    return p.emit("check", [p.mask(x, x.dims, 0)], x.dims, **instruction.attrs)


def after(p: Partition, instruction: Instruction) -> Sequence[Value]:
    x = p.fetch(instruction.inputs[0])
    awaited = [p.peek(value) for value in instruction.inputs[1:]]
    return p.effect("after", [x, *awaited], [Value(x.dims, x.dtype)])


def print_values(p: Partition, instruction: Instruction) -> Sequence[Value]:
    """Prints whole tensors, once."""
    x = p.fetch(instruction.inputs[0])
    shown = [p.exact(value, p.place(value, whole=value.dims)) for value in instruction.inputs[1:]]
    return p.effect("print", [x, *shown], [Value(x.dims, x.dtype)], **instruction.attrs)
