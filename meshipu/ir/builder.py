"""Appends instructions to a program, computing nothing twice."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from meshipu.ir import ops
from meshipu.ir.elementwise import Fn, Result
from meshipu.ir.instruction import Block, Instruction, Origin
from meshipu.ir.program import needed
from meshipu.ir.types import Dims, DType, Symbol, Value, union


@dataclass(eq=False)
class Scope:
    """The top level of a program, or the inside of one loop."""

    instructions: list[Instruction] = field(default_factory=list)
    known: dict[Hashable, Value] = field(default_factory=dict)


class Builder:
    """Builds a program. An instruction that no loop variable reaches goes outside the loop."""

    def __init__(self) -> None:
        self.origin = Origin()  # That of the instructions to come.
        self._scopes = [Scope()]
        self._depth: dict[Value, int] = {}
        self._producers: dict[Value, Instruction] = {}
        self._literals: dict[tuple[str, str], Value] = {}

    @property
    def instructions(self) -> list[Instruction]:
        return self._scopes[0].instructions

    def producer(self, value: Value) -> Instruction | None:
        return self._producers.get(value)

    def literal(self, number: Any, dtype: DType) -> Value:
        value = Value((), dtype, literal=number)
        return self._literals.setdefault((repr(number), dtype), value)

    def effect(
        self, op: ops.AnyOp, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[Value, ...]:
        """Appends an instruction that must not be merged with another, or moved out of a loop."""
        return self._append(len(self._scopes) - 1, op, inputs, outputs)

    def source(self, op: ops.AnyOp, dims: Dims, dtype: DType) -> Value:
        """Appends an instruction that brings a value into the program."""
        return self._append(0, op, (), [Value(dims, dtype)])[0]

    def emit(
        self,
        op: ops.AnyOp,
        inputs: Sequence[Value],
        dims: Dims,
        dtype: DType | None = None,
        partial: tuple[str, ...] = (),
    ) -> Value:
        """Appends a pure instruction, or finds its twin. `dtype` defaults to the first input's."""
        dtype = dtype or inputs[0].dtype
        depth = len(self._scopes) - 1
        depth = depth and max((self._depth.get(value, 0) for value in inputs), default=0)
        new = Value(dims, dtype, partial)
        found = self._scopes[depth].known.setdefault((op, tuple(inputs), dims, dtype, partial), new)
        if found is new:
            self._append(depth, op, inputs, (new,))
        return found

    def map(
        self, fn: Fn, *operands: Any, dtype: DType | None = None, parameters: tuple[float, ...] = ()
    ) -> Value:
        """Applies an element-wise function, broadcasting by name. Numbers become literals."""
        typed = operands[1:] if fn == Fn.SELECT else operands
        common = next((x.dtype for x in typed if isinstance(x, Value)), dtype)
        assert common is not None, "one operand must be a Value, or dtype must be given"
        inputs = [x if isinstance(x, Value) else self.literal(x, common) for x in operands]
        dims = union(*(x.dims for x in sorted(inputs, key=lambda x: -len(x.dims))))
        dtype = dtype or (DType.BOOL if fn.result == Result.BOOL else common)
        return self.emit(ops.Map(fn, parameters), inputs, dims, dtype)

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.map(Fn.CAST, x, dtype=dtype)

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        return self.map(Fn.SELECT, condition, if_true, if_false)

    def within(self, index: Value, stop: int) -> Value:
        """Whether 0 <= index < stop."""
        return self.map(
            Fn.LOGICAL_AND, self.map(Fn.GREATER_EQUAL, index, 0), self.map(Fn.LESS, index, stop)
        )

    def arrange(self, x: Value, dims: Dims) -> Value:
        """Transposes and broadcasts `x` to exactly `dims`."""
        return x if x.dims == dims else self.emit(ops.Arrange(), [x], dims, partial=x.partial)

    def reshape(self, x: Value, dims: Dims) -> Value:
        return x if x.dims == dims else self.emit(ops.Reshape(), [x], dims, partial=x.partial)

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
        self, initial: Sequence[Value], condition: Block, body: Block, options: Symbol | None = None
    ) -> tuple[Value, ...]:
        """Appends a loop. Its inputs are the initial values, then all that the blocks capture."""
        captures = dict.fromkeys([*condition.captures(), *body.captures()])
        outputs = [x.twin() for x in body.results]
        return self.effect(ops.Loop(condition, body, options), [*initial, *captures], outputs)

    def _append(
        self, depth: int, op: ops.AnyOp, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> tuple[Value, ...]:
        instruction = Instruction(op, tuple(inputs), tuple(outputs), self.origin)
        self._scopes[depth].instructions.append(instruction)
        for value in outputs:
            self._depth[value] = depth
            self._producers[value] = instruction
        return instruction.outputs


def close(scope: Scope, parameters: Sequence[Value], results: Sequence[Value]) -> Block:
    """Turns a loop's scope into a block, dropping what its results do not need."""
    return Block(tuple(parameters), tuple(needed(scope.instructions, results)), tuple(results))
