"""Splits optimizer state, and perhaps weights, among the replicas that would each hold a copy.

This is ZeRO as a choice of layouts. Where no tensor has a `batch` dimension, the axes that split
the batch are free. So each instruction of the optimizer gets one more rule, which splits a
dimension of its own over them, or over some of them. The ordinary rules do the rest: a sum over a
sharded gradient, as in clipping or Adafactor, is completed across the replicas.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from meshipu.errors import LayoutError, suggest
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.layout import Layout, read_axes
from meshipu.ir.program import descendants, needed
from meshipu.ir.types import BATCH, Dims, Symbol, volume
from meshipu.passes.options import Options

# Mesh TensorFlow's Transformer has two dimensions that count examples.
_BATCHES = (BATCH, "outer_batch")
_BY_THE_RULES = ops.Foreign | ops.Loop | ops.Write


def shard_axes(layout: Layout, options: Options) -> tuple[str, ...]:
    """The axes over which state is sharded: those that the options name, or all of the batch's.

    Raises:
        LayoutError: If the options name one that does not split the batch.
    """
    rules = dict(layout.rules)
    replicas = list(dict.fromkeys(x for n in _BATCHES if n in rules for x in read_axes(rules[n])))
    for axis in options.shard_axes:
        if axis not in replicas:
            known = f"The batch's axes are: {', '.join(replicas)}." if replicas else ""
            raise LayoutError(
                f"shard_state is {options.shard_state!r}, but no rule splits 'batch' over an axis "
                f"{axis!r}.{suggest(axis, replicas)} " + (known or f"Add the rule 'batch:{axis}'.")
            )
    chosen = (options.shard_axes or replicas) if options.shard_state else ()
    return tuple(axis for axis in chosen if layout.mesh.sizes[axis] > 1)


@dataclass(frozen=True)
class StateShards:
    """How replicas share out variables, and the work of updating them. By default they do not.

    Attributes:
        axes: Those over which state is sharded.
        layouts: The finer rules of each whole instruction that works on shards.
        stored: Those of each sharded variable.
        has_weights: The weights are among them.
    """

    axes: tuple[str, ...] = ()
    layouts: Mapping[Instruction, Layout] = field(default_factory=dict)
    stored: Mapping[Symbol, Layout] = field(default_factory=dict)
    has_weights: bool = False


def shard_state(
    program: Sequence[Instruction], layout: Layout, axes: tuple[str, ...], weights: bool
) -> StateShards:
    """Shards the optimizer's state over `axes`, and with `weights` those too."""
    refined = functools.cache(functools.partial(_refined, layout, axes))
    layouts = {
        x: refined(tuple(value.dims for value in (*x.outputs, *x.inputs)))
        for x in _sharded(program, weights)
    }
    stored = {x.op.variables[0]: own for x, own in layouts.items() if isinstance(x.op, ops.Read)}
    return StateShards(axes, layouts, stored, weights)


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


def _refined(layout: Layout, axes: tuple[str, ...], shapes: tuple[Dims, ...]) -> Layout:
    """Gives those of the `axes` that are free to the dimension that needs the least padding.

    The choice ignores the order of dimensions, so a weight, its gradient and its slots agree.
    """
    taken = {axis for dims in shapes for dim in dims for axis in layout.axes_of(dim.name)}
    free = [axis for axis in axes if axis not in taken]
    largest = max(shapes, key=volume)
    options = [
        (-dim.size % layout.mesh.count(free) / dim.size, -dim.size, dim.name)
        for dim in largest
        if dim.size > 1 and not layout.axes_of(dim.name) and not dim.name.startswith("_")
    ]
    if not (free and options):
        return layout
    return layout.with_splits({**layout.splits, min(options)[2]: free})
