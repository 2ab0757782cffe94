"""One block of a program while it is translated: its instructions, and the order of its effects."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from meshipu.ir import ops
from meshipu.ir.instruction import Block, Instruction, Origin
from meshipu.ir.program import needed
from meshipu.ir.types import Dim, DType, Value, new_token
from meshipu.runtime.functions import Tensor


def value_like(tensor: Tensor) -> Value:
    dtype = DType.named(tensor.dtype.base_dtype.name)
    if not tensor.shape.is_fully_defined():
        return Value((), dtype, static=False)
    return Value(tuple(Dim(f"axis_{i}", n) for i, n in enumerate(tensor.shape.as_list())), dtype)


class Scope:
    """Effects on one resource keep the order in which the program made them; reads may overlap.

    Attributes:
        gate: What every instruction of the block waits for.
        place: The shard of instructions that have no reason to be elsewhere.
        counters: The indices of the enclosing loops.
        effects: The tokens of all side effects so far.
        touched: Each resource in use, and whether it is written.
        meets: Whether the replicas meet in this block.
    """

    def __init__(self, gate: Value, parent: "Scope | None" = None, place: int = 0) -> None:
        self.gate, self.place = gate, place
        self.counters: tuple[Value, ...] = parent.counters if parent else ()
        self.instructions: list[Instruction] = []
        self.effects: list[Value] = []
        self.touched: dict[Hashable, bool] = {}
        self.meets = False
        # Tensors in functions cannot be hashed, so they are known by their op and their position.
        self.values: collections.ChainMap[tuple[Any, int], Value] = (
            parent.values.new_child() if parent else collections.ChainMap()
        )
        self.tokens: collections.ChainMap[Any, Sequence[Value]] = (
            parent.tokens.new_child() if parent else collections.ChainMap()
        )
        self._last_write: dict[Hashable, Value] = {}
        self._reads: dict[Hashable, list[Value]] = collections.defaultdict(list)

    def bind(self, tensors: Iterable[Tensor], values: Iterable[Value]) -> None:
        for tensor, value in zip(tensors, values, strict=True):
            self.values[tensor.op, tensor.value_index] = value

    def add(
        self, op: ops.AnyOp, inputs: Iterable[Value], outputs: Sequence[Value], origin: str = ""
    ) -> Sequence[Value]:
        name = Origin(origin or op.name)
        instruction = Instruction(op, tuple(inputs), tuple(outputs), name, self.place)
        self.instructions.append(instruction)
        return outputs

    def join(self, awaited: Iterable[Value], token: Value | None = None) -> Value:
        """A token that comes after the gate and all of `awaited`."""
        inputs = dict.fromkeys([self.gate, *awaited])
        if token is None and len(inputs) == 1:
            return self.gate
        return self.add(ops.Native(None), inputs, [token or new_token()])[0]

    def order(self, touched: dict[Hashable, bool], token: Value) -> list[Value]:
        """Registers an effect that ends with `token`, and returns what it has to wait for."""
        waits = []
        for resource, writes in touched.items():
            self.touched[resource] = writes or self.touched.get(resource, False)
            waits += [self._last_write[resource]] if resource in self._last_write else []
            if writes:
                waits += self._reads.pop(resource, [])
                self._last_write[resource] = token
            else:
                self._reads[resource].append(token)
        if touched:
            self.effects.append(token)
        return waits

    def close(self, parameters: Sequence[Value], results: Sequence[Value]) -> Block:
        return Block(tuple(parameters), tuple(needed(self.instructions, results)), tuple(results))
