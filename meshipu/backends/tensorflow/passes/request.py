"""The work that is left for one request, and what its passes must know of the other requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Needs, Program
from meshipu.ir.types import Value


class Parts(NamedTuple):
    """What the lanes hold of the value that `maker` would have made: a run each, at `position`."""

    values: list[Value]
    position: int
    maker: Instruction


@dataclass(frozen=True, eq=False)
class Request(Program):
    """A program whose parameters are what earlier requests have computed.

    Attributes:
        spare: What the rest of the program uses. It is handed out if it is in memory anyway.
        expected: What the rest of the forward pass uses, as a metric may use logits.
        compared: The floats that any request tests for equality. They are computed only once.
        needs: Those of each value so far.
        parts: The values that exist, or will, only as their lanes' parts.
        ungrouped: The instructions before any were tiled or fused.
    """

    spare: frozenset[Value] = frozenset()
    expected: frozenset[Value] = frozenset()
    compared: frozenset[Value] = frozenset()
    needs: Mapping[Value, Needs] = field(default_factory=dict)
    parts: Mapping[Value, Parts] = field(default_factory=dict)
    ungrouped: tuple[Instruction, ...] = ()

    @property
    def kept(self) -> set[Value]:
        """The values that must be computed once, and stored whole."""
        return {*self.results, *self.compared}
