"""Computes a value again just before a late use, so that it need not wait in memory.

TensorFlow runs an op as soon as its inputs exist. So a copy is held back by a *gate*: an `after`
instruction that passes on the copy's inputs once some values near the use have been computed.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence

from meshipu.plan.program import EFFECTS, Instruction, Value
from meshipu.plan.staging import Staging
from meshipu.plan.tasks import copied, renamed

Needs = frozenset[Hashable]
_EACH_MICRO_BATCH = "micro_batch"


class Deferral:
    """Builds the new order of a local program, with gates and copies before their users.

    Attributes:
        instructions: The new program so far.
        needs: What must be fed or must happen to get each value. A gate may only wait for values
            that need no more than its user does, so that any subset can still be fetched.
    """

    def __init__(self, program: Sequence[Instruction], staging: Staging) -> None:
        self.instructions: list[Instruction] = []
        self.needs: dict[Value, Needs] = {}
        self._staging = staging
        self._order = {instruction: position for position, instruction in enumerate(program)}
        self._makers = {x: instruction for instruction in program for x in instruction.outputs}
        for instruction in program:
            kind = instruction.kind
            own: Iterable[Hashable] = instruction.attrs.get("needs", ())
            if kind == "micro_batch":
                own = [_EACH_MICRO_BATCH]
            elif kind == "accumulate" or (kind in EFFECTS and kind != "after"):
                own = [instruction]
            needs = self.needs_of(instruction.inputs).union(own)
            needs -= {_EACH_MICRO_BATCH} if kind == "accumulate" else set()
            self.needs.update(dict.fromkeys(instruction.outputs, needs))

    def needs_of(self, values: Iterable[Value]) -> Needs:
        return frozenset().union(*(self.needs.get(x, ()) for x in values))

    def within_reach(self, values: Iterable[Value], user: Instruction) -> list[Value]:
        """Those of `values` that `user` can wait for."""
        limit = self.needs_of(user.inputs)
        return [x for x in dict.fromkeys(values) if self.needs[x] <= limit]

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

    def gate(self, awaited: Sequence[Value], user: Instruction) -> Instruction:
        """Adds a gate through which nothing passes yet."""
        self.instructions.append(Instruction("after", tuple(awaited), (), {}, user.origin))
        return self.instructions[-1]

    def through(self, gate: Instruction, x: Value, user: Instruction) -> Value:
        """Has `x`, which must come before the gate, pass through it."""
        count, passed = len(gate.outputs), x.twin()
        gate.inputs = (*gate.inputs[:count], x, *gate.inputs[count:])
        gate.outputs = (*gate.outputs, passed)
        self._adopt(gate, user)
        return passed

    def repeat(
        self, instruction: Instruction, names: MutableMapping[Value, Value], user: Instruction
    ) -> None:
        """Adds a copy for `user`. `names` gives its inputs, and receives its outputs."""
        copy = copied(instruction, names)
        self.instructions.append(copy)
        self._adopt(copy, user)

    def rewire(self, user: Instruction, names: Mapping[Value, Value]) -> None:
        """Changes `user` in place, since the partition knows instructions by identity."""
        changed = renamed(user, names)
        user.inputs, user.attrs = changed.inputs, changed.attrs

    def _adopt(self, instruction: Instruction, user: Instruction) -> None:
        self.needs.update(dict.fromkeys(instruction.outputs, self.needs_of(instruction.inputs)))
        self._staging.put_beside(instruction, user)


def is_repeatable(instruction: Instruction) -> bool:
    return instruction.is_pure and instruction.kind not in ("accumulate", "micro_batch")
