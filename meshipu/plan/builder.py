"""Appends instructions to a program, computing nothing twice."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshipu.plan.program import Block, Dims, Instruction, Value, needed, union

_COMPARISONS = frozenset({"Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual"})


@dataclass(eq=False)
class Scope:
    """The top level of a program, or the inside of one loop."""

    instructions: list[Instruction] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)


class Builder:
    """Builds a program. An instruction that no loop variable reaches goes outside the loop."""

    def __init__(self) -> None:
        # The origin and the place of the instructions to come.
        self.origin, self.here = "", 0
        self._scopes = [Scope()]
        self._depth: dict[Value, int] = {}
        self._producers: dict[Value, Instruction] = {}
        self._literals: dict[tuple[str, str], Value] = {}

    @property
    def instructions(self) -> list[Instruction]:
        return self._scopes[0].instructions

    def producer(self, value: Value) -> Instruction | None:
        return self._producers.get(value)

    def literal(self, number: Any, dtype: str) -> Value:
        value = Value((), dtype, literal=number)
        return self._literals.setdefault((repr(number), dtype), value)

    def effect(
        self, kind: str, inputs: Sequence[Value], outputs: Sequence[Value], **attrs: Any
    ) -> tuple[Value, ...]:
        """Appends an instruction that must not be merged with another, or moved out of a loop."""
        return self._append(len(self._scopes) - 1, kind, inputs, outputs, attrs)

    def source(self, kind: str, dims: Dims, dtype: str, **attrs: Any) -> Value:
        """Appends an instruction that brings a value into the program."""
        return self._append(0, kind, (), [Value(dims, dtype)], attrs)[0]

    def emit(
        self,
        kind: str,
        inputs: Sequence[Value],
        dims: Dims,
        dtype: str | None = None,
        partial: tuple[str, ...] = (),
        **attrs: Hashable,
    ) -> Value:
        """Appends a pure instruction, or finds its twin. `dtype` defaults to the first input's."""
        dtype = dtype or inputs[0].dtype
        depth = len(self._scopes) - 1
        depth = depth and max((self._depth.get(value, 0) for value in inputs), default=0)
        known = self._scopes[depth].known
        key = (kind, tuple(inputs), dims, dtype, partial, tuple(attrs.items()))
        new = Value(dims, dtype, partial)
        if (found := known.setdefault(key, new)) is new:
            self._append(depth, kind, inputs, (new,), attrs)
        return found

    def map(self, op: str, *operands: Any, dtype: str | None = None, **attrs: Hashable) -> Value:
        """Applies an element-wise op, broadcasting by name. Plain numbers become literals."""
        typed = operands[1:] if op == "SelectV2" else operands
        common = next((x.dtype for x in typed if isinstance(x, Value)), dtype)
        assert common is not None, "one operand must be a Value, or dtype must be given"
        inputs = [x if isinstance(x, Value) else self.literal(x, common) for x in operands]
        dims = union(*(x.dims for x in sorted(inputs, key=lambda x: -len(x.dims))))
        dtype = dtype or ("bool" if op in _COMPARISONS else common)
        return self.emit("map", inputs, dims, dtype, (), op=op, **attrs)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.map("Cast", x, dtype=dtype)

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        return self.map("SelectV2", condition, if_true, if_false)

    def within(self, index: Value, stop: int) -> Value:
        """Whether 0 <= index < stop."""
        return self.map(
            "LogicalAnd", self.map("GreaterEqual", index, 0), self.map("Less", index, stop)
        )

    def arrange(self, x: Value, dims: Dims) -> Value:
        """Transposes and broadcasts `x` to exactly `dims`."""
        return x if x.dims == dims else self.emit("arrange", [x], dims, partial=x.partial)

    def reshape(self, x: Value, dims: Dims) -> Value:
        return x if x.dims == dims else self.emit("reshape", [x], dims, partial=x.partial)

    @contextlib.contextmanager
    def inside_loop(self, parameters: Sequence[Value]) -> Iterator[Scope]:
        """Collects the instructions of a loop's condition or body. See `close`."""
        self._depth.update(dict.fromkeys(parameters, len(self._scopes)))
        self._scopes.append(Scope())
        try:
            yield self._scopes[-1]
        finally:
            self._scopes.pop()

    def loop(
        self, initial: Sequence[Value], condition: Block, body: Block, **attrs: Any
    ) -> tuple[Value, ...]:
        """Appends a loop. Its inputs are the initial values, then all that the blocks capture."""
        captures = dict.fromkeys([*condition.captures(), *body.captures()])
        outputs = [x.twin() for x in body.results]
        return self.effect(
            "loop", [*initial, *captures], outputs, condition=condition, body=body, **attrs
        )

    def _append(
        self,
        depth: int,
        kind: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        attrs: dict[str, Any],
    ) -> tuple[Value, ...]:
        instruction = Instruction(
            kind, tuple(inputs), tuple(outputs), attrs, self.origin, self.here
        )
        self._scopes[depth].instructions.append(instruction)
        for value in outputs:
            self._depth[value] = depth
            self._producers[value] = instruction
        return instruction.outputs


def close(scope: Scope, parameters: Sequence[Value], results: Sequence[Value]) -> Block:
    """Turns a loop's scope into a block, dropping what its results do not need."""
    return Block(tuple(parameters), tuple(needed(scope.instructions, results)), tuple(results))
