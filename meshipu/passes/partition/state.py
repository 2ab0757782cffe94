"""Splits optimizer state, and perhaps weights, among the replicas that would each hold a copy.

This is ZeRO as a choice of layouts. Where no tensor has a `batch`
dimension, the axis that splits the batch is free. So each instruction of the optimizer gets one
more rule, which splits a dimension of its own over that axis. The ordinary rules do the rest: a sum
over a sharded gradient, as in clipping or Adafactor, is completed across the replicas.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.layout import Layout
from meshipu.ir.program import descendants, needed
from meshipu.ir.types import BATCH, Dims, Symbol, volume

# Mesh TensorFlow's Transformer has two dimensions that count examples.
_BATCHES = (BATCH, "outer_batch")
_BY_THE_RULES = ops.Foreign | ops.Loop | ops.Write


def replica_axes(layout: Layout) -> tuple[str, ...]:
    """The axes that split the batch."""
    return tuple(dict.fromkeys(axis for name in _BATCHES if (axis := layout.axis_of(name))))


@dataclass(frozen=True)
class StateShards:
    """How replicas share out variables, and the work of updating them. By default they do not.

    Attributes:
        axes: Those of the replicas.
        layouts: The finer rules of each whole instruction that works on shards.
        stored: Those of each sharded variable.
        has_weights: The weights are among them.
    """

    axes: tuple[str, ...] = ()
    layouts: Mapping[Instruction, Layout] = field(default_factory=dict)
    stored: Mapping[Symbol, Layout] = field(default_factory=dict)
    has_weights: bool = False


def shard_state(program: Sequence[Instruction], layout: Layout, weights: bool) -> StateShards:
    """Shards the optimizer's state, and with `weights` those too."""
    layouts = {x: _refined(x, layout) for x in _sharded(program, weights)}
    stored = {x.op.variables[0]: own for x, own in layouts.items() if isinstance(x.op, ops.Read)}
    return StateShards(replica_axes(layout), layouts, stored, weights)


def _sharded(program: Sequence[Instruction], weights: bool) -> Iterator[Instruction]:
    """The instructions that work on shards."""
    examples = [x for y in program if _has_examples(y) for x in y.outputs]
    model = set(needed(program, examples))
    # The operations in a loop have no phase, so any loop may hide gradients.
    learned = descendants(
        program, lambda x: x.origin.phase == Phase.BACKWARD or isinstance(x.op, ops.Loop)
    )
    reads = {x.op.variables[0]: x for x in program if isinstance(x.op, ops.Read)}
    writes = [
        (reads[target.variable], target.mode, x)
        for write in program
        if isinstance(write.op, ops.Write)
        for x, target in zip(write.inputs, write.op.targets)
    ]
    state = set(reads.values())
    if not weights:
        state = {read for read, _, x in writes if x in learned} - model
    # A user's own way of assigning expects the slices that the rules define.
    state -= {read for read, mode, _ in writes if isinstance(mode, Symbol)}
    stored = {read.output for read in state}
    updates = learned | descendants(program, state.__contains__)
    for instruction in program:
        op = instruction.op
        if instruction in model:
            # A weight is narrowed before it travels.
            if instruction in state or (op == ops.Map(Fn.CAST) and instruction.inputs[0] in stored):
                yield instruction
        elif instruction.outputs[0] in updates and not isinstance(op, _BY_THE_RULES):
            yield instruction


def _has_examples(instruction: Instruction) -> bool:
    return any(dim.name in _BATCHES for x in instruction.values for dim in x.dims)


def _refined(instruction: Instruction, given: Layout) -> Layout:
    """Gives each replica axis that is free the dimension that needs the least padding.

    The choice ignores the order of dimensions, so a weight, its gradient and its slots agree.
    """
    values, layout = (*instruction.outputs, *instruction.inputs), given
    taken = {layout.axis_of(dim.name) for x in values for dim in x.dims}
    largest: Dims = max((x.dims for x in values), key=volume)
    for axis in (axis for axis in replica_axes(given) if axis not in taken):
        parts = layout.mesh.sizes[axis]
        options = [
            (-dim.size % parts / dim.size, -dim.size, dim.name)
            for dim in largest
            if dim.size > 1 and not layout.axis_of(dim.name) and not dim.name.startswith("_")
        ]
        if options:
            layout = replace(layout, rules=(*layout.rules, (min(options)[2], axis)))
    return layout
