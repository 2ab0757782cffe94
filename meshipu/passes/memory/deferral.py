"""Computes a value again just before a late use, so that it need not wait in memory.

A runtime may run an instruction as soon as its inputs exist. So a copy is held back by a *gate*: an
`After` instruction that passes on the copy's inputs once some values near the use have been made.
"""

from collections.abc import Callable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass, field

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Needs, Program, makers_of, needed, needs_of
from meshipu.ir.types import Value
from meshipu.passes.flow import Flow


@dataclass(eq=False)
class Gate:
    """An `After` instruction through which more values may yet pass."""

    user: Instruction
    awaited: Sequence[Value]
    passed: dict[Value, Value] = field(default_factory=dict)  # Each output, with its input.

    def closed(self) -> Instruction:
        return self.user.beside(ops.After(), [*self.passed.values(), *self.awaited], self.passed)


class Deferral:
    """Builds the new order of a local program, with gates and copies before their users.

    Attributes:
        live: The instructions whose computation is to be changed.
        flow: Of the old values and the new.
        turns: That of each old value and each new one.
    """

    def __init__(self, program: Program) -> None:
        self._program, self._new = program, list[Instruction | Gate]()
        # Without assignments, there is no telling what will be fetched.
        self.live = needed(program.instructions, program.written) or program.step
        self.flow = Flow(program.instructions)
        self._makers = makers_of(program.instructions)
        self.turns = {x: maker.turn for x, maker in self._makers.items()}
        self._order = {x: position for position, x in enumerate(program.instructions)}
        self._needs = needs_of(program.instructions, _counts)

    def append(self, instruction: Instruction) -> None:
        self._new.append(instruction)

    def finish(self) -> Program:
        closed = (x.closed() if isinstance(x, Gate) else x for x in self._new)
        return self._program.with_instructions(closed)

    def needs_of(self, values: Iterable[Value]) -> Needs:
        return frozenset().union(*(self._needs.get(x, ()) for x in values))

    def within_reach(self, values: Iterable[Value], user: Instruction) -> list[Value]:
        """Those of `values` that need no more than `user` does, so that it can wait for them."""
        limit = self.needs_of(user.inputs)
        return [x for x in dict.fromkeys(values) if self._needs[x] <= limit]

    def leading_to(
        self, user: Instruction, is_missing: Callable[[Value], bool]
    ) -> list[Instruction]:
        """What makes the missing inputs of `user`, and their missing inputs in turn."""
        found, pending = set(), list(user.inputs)
        while pending:
            x = pending.pop()
            if is_missing(x) and self._makers[x] not in found:
                found.add(self._makers[x])
                pending += self._makers[x].inputs
        return sorted(found, key=self._order.__getitem__)

    def gate(self, awaited: Sequence[Value], user: Instruction) -> Gate:
        """Adds a gate through which nothing passes yet."""
        self._new.append(gate := Gate(user, awaited))
        return gate

    def through(self, gate: Gate, x: Value) -> Value:
        """Has `x`, which must come before the gate, pass through it."""
        gate.passed[passed := x.twin()] = x
        self._adopt(gate.closed())
        return passed

    def repeat(
        self, instruction: Instruction, names: MutableMapping[Value, Value], user: Instruction
    ) -> None:
        """Adds a copy for `user`. `names` gives its inputs, and receives its outputs."""
        copy = instruction.copied(names).moved(user.place, user.turn)
        self._new.append(copy)
        self._adopt(copy)

    def _adopt(self, instruction: Instruction) -> None:
        self._needs.update(dict.fromkeys(instruction.outputs, self.needs_of(instruction.inputs)))
        self.turns.update(dict.fromkeys(instruction.outputs, instruction.turn))
        self.flow.note(instruction)


def is_repeatable(instruction: Instruction) -> bool:
    return instruction.op.is_pure and not isinstance(instruction.op, ops.Accumulate)


def _counts(instruction: Instruction) -> bool:
    """Waiting for one of these would have a value need an effect, or another part of the batch."""
    op = instruction.op
    is_timed = isinstance(op, ops.Accumulate | ops.MicroBatch)
    return is_timed or (op.has_effect and not isinstance(op, ops.After))
