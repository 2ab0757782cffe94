"""What XLA compiles instructions to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from meshipu.ir.instruction import Instruction
from meshipu.ir.types import Value


@dataclass(eq=False, slots=True)
class Kernel:
    """An instruction, with all that is dissolved into it.

    Attributes:
        reads, writes: The values in memory that it uses and makes.
        operations: Its element-wise ones.
        body: What a loop repeats.
    """

    root: Instruction
    writes: Sequence[Value]
    reads: list[Value] = field(default_factory=list)
    operations: float = 0
    body: "Function | None" = None


class Function(NamedTuple):
    """What is compiled as one.

    Attributes:
        inputs: The values that it takes from outside.
        results: For each, the value in whose memory it lies.
        in_place: Values that it writes over an argument: new variables, and running totals.
    """

    kernels: Sequence[Kernel]
    inputs: Sequence[Value]
    results: Mapping[Value, Value]
    in_place: Collection[Value]


def makers_among(kernels: Sequence[Kernel]) -> dict[Kernel, list[Kernel]]:
    """Each kernel, with those whose results it reads."""
    makers = {x: kernel for kernel in kernels for x in kernel.writes}
    return {y: [*dict.fromkeys(makers[x] for x in y.reads if x in makers)] for y in kernels}
