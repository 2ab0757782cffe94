"""What each value of a local program depends on: weights, data or gradients."""

from collections.abc import Iterable

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.types import Value


class Flow:
    """Sorts values as their instructions are noted, in dependency order.

    Attributes:
        learned: Those that depend on a variable.
        fed: Those that depend on data or on random numbers.
        backward: Those that depend on a gradient.
    """

    def __init__(self, instructions: Iterable[Instruction]) -> None:
        self.learned: set[Value] = set()
        self.fed: set[Value] = set()
        self.backward: set[Value] = set()
        for instruction in instructions:
            self.note(instruction)

    def note(self, instruction: Instruction) -> None:
        for members, starts in (
            (self.learned, isinstance(instruction.op, ops.Read)),
            (self.fed, _is_data(instruction)),
            (self.backward, instruction.origin.phase == Phase.BACKWARD),
        ):
            if starts or not members.isdisjoint(instruction.inputs):
                members.update(instruction.outputs)


def _is_data(instruction: Instruction) -> bool:
    op = instruction.op
    if isinstance(op, ops.Input) or (isinstance(op, ops.Map) and op.fn.is_random):
        return bool(instruction.output.dims)
    return isinstance(op, ops.MicroBatch)
