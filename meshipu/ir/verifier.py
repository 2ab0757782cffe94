"""Checks that a program is well formed, whichever pass has made it."""

import math
from collections.abc import Iterable, Sequence

from meshipu.ir import ops
from meshipu.ir.instruction import Form, Instruction, InvalidProgram, expect
from meshipu.ir.layout import Mesh
from meshipu.ir.program import Program
from meshipu.ir.types import Value


def verify(program: Program) -> None:
    """Raises InvalidProgram, naming the first instruction that breaks a rule.

    Every value is made once, before it is used. Every op keeps its shape rule, and belongs in a
    program of this form. Splits, partial sums and collectives name axes that the mesh has.
    """
    mesh = program.mesh and program.mesh.of_one_stage
    _verify(program.instructions, program.parameters, program.results, mesh)


def _verify(
    instructions: Sequence[Instruction],
    given: Iterable[Value],
    results: Iterable[Value],
    mesh: Mesh | None,
) -> None:
    made = set(given)
    for position, instruction in enumerate(instructions):
        try:
            expect(_are_at_hand(instruction.inputs, made), "An input is not made before its use.")
            expect(made.isdisjoint(instruction.outputs), "An output has been made before.")
            _verify_instruction(instruction, mesh)
        except InvalidProgram as error:
            where = f"Instruction {position}, {instruction.op.name} of {instruction.origin.name!r}"
            raise InvalidProgram(f"{where}: {error}") from None
        made.update(instruction.outputs)
    expect(_are_at_hand(results, made), "A result is never made.")


def _verify_instruction(instruction: Instruction, mesh: Mesh | None) -> None:
    op, form = instruction.op, Form.WHOLE if mesh is None else Form.LOCAL
    expect(form in op.forms, f"It has no place in a {str(form.name).lower()} program.")
    expect(op.arity in (None, len(instruction.inputs)), f"It takes {op.arity} inputs.")
    expect(all(x.literal is None for x in instruction.outputs), "An output is a literal.")
    sizes = mesh.sizes if mesh else {}
    # A group of IPU replicas is a part of an axis.
    is_grouped = any(x.dims and (x.dims[0].name,) == x.dims[0].axes for x in instruction.outputs)
    for x in () if is_grouped else instruction.outputs:
        axes = [axis for dim in x.dims for axis in dim.axes]
        expect(len({*axes, *x.partial}) == len(axes) + len(x.partial), "An axis is used twice.")
        expect(set(x.partial) <= sizes.keys(), "A sum is partial over an axis that is not there.")
        for dim in x.dims:
            parts = math.prod(sizes.get(axis, 0) for axis in dim.axes)
            expect(dim.parts == parts, f"{dim.name!r} is not split as the mesh allows.")
    if isinstance(op, ops.Collective | ops.Coordinate):
        expect(set(op.axes) <= sizes.keys(), "It runs over an axis that is not there.")
    op.check(instruction)
    if isinstance(op, ops.Group):
        _verify(op.body, instruction.inputs, instruction.outputs, mesh)
    elif isinstance(op, ops.Tiled):
        _verify([op.tile], op.tile.inputs, op.tile.outputs, mesh)
    elif isinstance(op, ops.Pipeline):
        for task, work in op.work.items():
            given = [*instruction.inputs, *work.block.parameters, *op.received_by(task)]
            _verify(work.block.instructions, given, work.block.results, mesh)
    for block in op.blocks:
        _verify(block.instructions, [*instruction.inputs, *block.parameters], block.results, mesh)


def _are_at_hand(values: Iterable[Value], made: set[Value]) -> bool:
    return all(x in made or x.literal is not None for x in values)
