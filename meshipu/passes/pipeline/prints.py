"""Has a program in micro-batches print once, when it has seen them all.

A print passes a value on, so what follows it would have to wait for the whole batch. Instead the
value goes by, and the results and writes that depend on it wait for the print.
"""

from collections.abc import Mapping
from dataclasses import replace

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.program import Program, makers_of
from meshipu.ir.types import DType, Value

# For each value, the outputs of the prints that it has gone by.
Passed = Mapping[Value, tuple[Value, ...]]


def set_aside(program: Program) -> tuple[Program, Passed]:
    """Returns a program in which nothing depends on a print outside of loops."""
    if not any(isinstance(x.op, ops.Print) for x in program.instructions):
        return program, {}
    instructions: list[Instruction] = []
    passed: dict[Value, tuple[Value, ...]] = {}
    for instruction in program.instructions:
        prints = tuple(dict.fromkeys(x for y in instruction.inputs for x in passed.get(y, ())))
        if isinstance(instruction.op, ops.Print):
            (x, *shown), done = instruction.inputs, Value((), DType.INT32)
            nothing = Value((), DType.INT32, literal=0)
            instructions.append(instruction.beside(instruction.op, [nothing, *shown], [done]))
            instruction = instruction.beside(ops.Arrange(), [x], instruction.outputs)
            prints += (done,)
        instructions.append(instruction)
        if prints and not isinstance(instruction.op, ops.Write):
            passed.update(dict.fromkeys(instruction.outputs, prints))
    return program.with_instructions(instructions), passed


def await_prints(program: Program, passed: Passed) -> Program:
    if not passed:
        return program
    instructions: list[Instruction] = []

    def after(x: Value, user: Instruction) -> Value:
        if x not in passed:
            return x
        instructions.append(user.beside(ops.After(), [x, *passed[x]], [x.twin()]))
        return instructions[-1].output

    for each in program.instructions:
        if isinstance(each.op, ops.Write):
            each = replace(each, inputs=tuple(after(x, each) for x in each.inputs))
        instructions.append(each)
    makers, results = makers_of(program.instructions), []
    for x in program.results:
        if x in passed:
            x = after(x, replace(makers[x], origin=makers[x].origin._replace(phase=Phase.OUTPUT)))
        results.append(x)
    return replace(program, instructions=tuple(instructions), results=tuple(results))
