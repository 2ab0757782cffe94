"""Splits optimizer state, and perhaps weights, among the replicas that would each hold a copy.

This is ZeRO as a choice of layouts. Where no tensor has a `batch`
dimension, the axis that splits the batch is free. So each instruction of the optimizer gets one
more rule, which splits a dimension of its own over that axis. The ordinary rules do the rest: a sum
over a sharded gradient, as in clipping or Adafactor, is completed across the replicas.
"""

import contextlib
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from meshipu.errors import UserError, suggest
from meshipu.plan.layout import Layout
from meshipu.plan.micro_batches import BATCH
from meshipu.plan.partition import Partition, Rule
from meshipu.plan.program import Dim, Dims, Instruction, Value, descendants, needed, volume
from meshipu.plan.rules import RULES
from meshipu.plan.sharding import Placement, swap

LEVELS = ("optimizer", "weights")

# Mesh TensorFlow's Transformer has two dimensions that count examples.
_BATCHES = (BATCH, "outer_batch")
_BY_THE_RULES = frozenset({"foreign", "loop", "write"})
# A transfer has a fixed cost, so tensors below this size are copied together to travel as one.
_SMALL_BYTES = 2**20


def check_level(level: Any) -> str | None:
    """Checks a user's `shard_state`."""
    if level is None or (isinstance(level, str) and level in LEVELS):
        return level
    raise UserError(
        f"shard_state is {level!r}.{suggest(str(level), LEVELS)} Use 'optimizer' to split the "
        "optimizer's state among the replicas, or 'weights' to split the weights too."
    )


def replica_axes(layout: Layout) -> tuple[str, ...]:
    """The axes that split the batch."""
    return tuple(dict.fromkeys(axis for name in _BATCHES if (axis := layout.axis_of(name))))


class ShardedState(Partition):
    """A partition in which replicas share out variables, and the work of updating them.

    Args:
        program: Whole instructions.
        layout: The user's rules.
        level: One of `LEVELS`.
        gradients: The operations that compute gradients.
    """

    def __init__(
        self, program: Sequence[Instruction], layout: Layout, level: str, gradients: Container[str]
    ) -> None:
        self._given, self._axes, self._level = layout, replica_axes(layout), level
        self._layouts = {x: self._refined(x) for x in self._sharded(program, gradients)}
        self._scatters_early = False
        reads = (x for x in self._layouts if x.kind == "read")
        self._stored = {read.attrs["variable"]: self._layouts[read] for read in reads}
        super().__init__(program, layout, {**RULES, "write": cast(Rule, ShardedState._write)})

    def add(self, program: Iterable[Instruction]) -> None:
        for instruction in program:
            # A sum over micro-batches that stayed partial would be as large as the whole weight.
            self._scatters_early = instruction.kind == "accumulate" and self._level == "weights"
            with self._under(self._layouts.get(instruction, self._given)):
                super().add([instruction])

    def unfinished(self, x: Value) -> Value | None:
        """The gradients of a weight's several uses are added up before they are scattered."""
        with self._under(self.layout if self._scatters_early else self._given):
            return super().unfinished(x)

    def move(self, x: Value, placement: Placement) -> Value:
        """A device that is to keep one part of a sum receives only that part."""
        for dim in placement.values():
            if dim.axis in x.partial and dim.whole in x.dims and self._is_shard(dim):
                rest = tuple(axis for axis in x.partial if axis != dim.axis)
                attrs: dict[str, Any] = {"axes": (dim.axis,), "bucket": x.bytes < _SMALL_BYTES}
                x = self.emit("reduce_scatter", [x], swap(x.dims, dim), partial=rest, **attrs)
        return super().move(x, placement)

    def all_gather(self, x: Value, dim: Dim) -> Value:
        if not self._is_shard(dim):
            return super().all_gather(x, dim)
        small = x.bytes * dim.parts < _SMALL_BYTES
        return self.emit("all_gather", [x], swap(x.dims, dim.whole), axes=(dim.axis,), bucket=small)

    def _write(self, write: Instruction) -> Sequence[Value]:
        """Each new value is laid out like its own variable."""
        inputs = []
        for x, (variable, _) in zip(write.inputs, write.attrs["targets"]):
            with self._under(self._stored.get(variable, self._given)):
                inputs.append(self.exact(x))
        return self.effect("write", inputs, [write.output.twin()], **write.attrs)

    def _is_shard(self, dim: Dim) -> bool:
        return dim.axis in self._axes and dim.axis != self._given.axis_of(dim.name)

    @contextlib.contextmanager
    def _under(self, layout: Layout) -> Iterator[None]:
        outer, self.layout = self.layout, layout
        yield
        self.layout = outer

    def _sharded(
        self, program: Sequence[Instruction], gradients: Container[str]
    ) -> Iterator[Instruction]:
        """The instructions that work on shards."""
        examples = [x for y in program if self._has_examples(y) for x in y.outputs]
        model = set(needed(program, examples))
        # The names of the operations in a loop are lost, so any loop may hide gradients.
        learned = descendants(program, lambda x: x.origin in gradients or x.kind == "loop")
        reads = {x.attrs["variable"]: x for x in program if x.kind == "read"}
        writes = [
            (reads[variable], mode, x)
            for write in program
            if write.kind == "write"
            for x, (variable, mode) in zip(write.inputs, write.attrs["targets"])
        ]
        state = set(reads.values())
        if self._level == "optimizer":
            state = {read for read, _, x in writes if x in learned} - model
        # A user's own way of assigning expects the slices that the rules define.
        state -= {read for read, mode, _ in writes if callable(mode)}
        stored = {read.output for read in state}
        updates = learned | descendants(program, state.__contains__)
        for instruction in program:
            if instruction in model:
                # A weight is narrowed before it travels.
                narrows = instruction.attrs.get("op") == "Cast" and instruction.inputs[0] in stored
                if narrows or instruction in state:
                    yield instruction
            elif instruction.outputs[0] in updates and instruction.kind not in _BY_THE_RULES:
                yield instruction

    def _has_examples(self, instruction: Instruction) -> bool:
        values = (*instruction.inputs, *instruction.outputs)
        return any(dim.name in _BATCHES for x in values for dim in x.dims)

    def _refined(self, instruction: Instruction) -> Layout:
        """Gives each replica axis that is free the dimension that needs the least padding.

        The choice ignores the order of dimensions, so a weight, its gradient and its slots agree.
        """
        values, layout = (*instruction.outputs, *instruction.inputs), self._given
        taken = {layout.axis_of(dim.name) for x in values for dim in x.dims}
        largest: Dims = max((x.dims for x in values), key=volume)
        for axis in (axis for axis in self._axes if axis not in taken):
            parts = layout.mesh.sizes[axis]
            options = [
                (-dim.size % parts / dim.size, -dim.size, dim.name)
                for dim in largest
                if dim.size > 1 and not layout.axis_of(dim.name) and not dim.name.startswith("_")
            ]
            if options:
                layout = replace(layout, rules=(*layout.rules, (min(options)[2], axis)))
        return layout
