"""Splits a whole program's `batch` dimension over time, before any layout is applied.

The result is still one flat program. What depends on its `MicroBatch` source is the work of one
micro-batch, up to the `Accumulate` instructions, which combine it over all of them. As on a mesh,
each part has ceil(n / k) entries and knows its offset, and reductions select the real entries.
Here the padding repeats the last entry, so that users' functions meet only values they can take.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshipu.errors import LayoutError
from meshipu.ir import ops
from meshipu.ir.algebra import Algebra
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, Origin, Phase
from meshipu.ir.program import Program, makers_of
from meshipu.ir.types import BATCH, Dim, Dims, DType, Value, volume
from meshipu.passes.options import Context
from meshipu.passes.pipeline.prints import await_prints, set_aside


class Split(NamedTuple):
    """A dimension of which each micro-batch takes the next `length` entries."""

    dim: Dim
    length: int

    @property
    def part(self) -> Dim:
        return Dim(self.dim.name, self.length)

    def of(self, dims: Dims) -> Dims:
        return tuple(self.part if dim == self.dim else dim for dim in dims)


Splits = Mapping[Value, Split]


def split_batch(program: Program, context: Context) -> Program:
    """Makes micro-batches. Outside training, a small batch makes fewer than were asked for."""
    count, size = context.options.micro_batches, largest_batch(program.step)
    if count == 1 or not program.instructions:
        return program
    if not size:
        dims = (dim for y in program.step for x in y.outputs for dim in x.dims)
        names = sorted({dim.name for dim in dims if dim.name[0] != "_"})
        raise LayoutError(
            f"Micro-batches split the dimension {BATCH!r}, which the model does not have. Give "
            f"that name to the one that counts examples. It has: {', '.join(names)}."
        )
    if count > size and program.has_gradients and program.written:
        raise LayoutError(
            f"Cannot make {count} micro-batches of a batch of {size}. The batch size counts the "
            f"examples of all micro-batches: raise it, or make at most {size}."
        )
    if size == 1:
        return program
    program, passed = set_aside(program)
    split = _MicroBatches(program, min(count, size))
    program = replace(program, instructions=tuple(split.instructions), micro_batches=split.count)
    return await_prints(program, passed)


class _MicroBatches(Algebra):
    """The same program in `count` micro-batches. Its whole values are those of the original.

    Splitting starts where examples meet weights. Work that needs no weights stays whole, and is
    repeated in parts for those who need parts; so a token count runs first, by itself. An
    instruction that works along the batch also stays whole, and has its operands joined.
    """

    def __init__(self, program: Program, count: int) -> None:
        super().__init__()
        self.count = count
        self._index = self.source(ops.MicroBatch(), (), DType.INT32)
        self._makers = makers_of(program.instructions)
        self._learned: set[Value] = set()
        # Where the examples lie in each value, and the values that are computed only in parts.
        self._examples: dict[Value, Split] = {}
        self._in_parts: set[Value] = set()
        self._joined: set[Value] = set()
        self._parts: dict[tuple[Value, Split], Value] = {}
        for instruction in program.instructions:
            self._add(instruction)
        for x in filter(self._in_parts.__contains__, program.results):
            self._join(x, self._makers[x].origin._replace(phase=Phase.OUTPUT))

    def _join(self, x: Value, user: Origin) -> None:
        """Makes all of `x` available to an operation."""
        if x not in self._in_parts or x in self._joined:
            return
        self._joined.add(x)
        self.origin, split = self._makers[x].origin._replace(line=user.line), self._examples[x]
        if user.phase == Phase.OUTPUT:
            self.origin = self.origin._replace(phase=Phase.OUTPUT)
        part, time = self._parts[x, split], Dim("_micro_batch", self.count)
        now = self.map(Fn.EQUAL, self.iota(time), self._index)
        stacked = Value((time, *part.dims), x.dtype)
        self.effect(ops.Accumulate(None, user.name), [part, now], [stacked])
        at, padded = x.dims.index(split.dim), Split(split.dim, self.count * split.length)
        rows = self.arrange(stacked, (*part.dims[:at], time, *part.dims[at:]))
        whole = self.resize(self.reshape(rows, padded.of(x.dims)), padded.part, split.dim.size)
        self.effect(ops.Arrange(), [whole], [x])

    def _add(self, instruction: Instruction) -> None:
        if isinstance(instruction.op, ops.After):
            instruction = self._without_idle_waits(instruction)
        inputs, self.origin = instruction.inputs, instruction.origin
        if isinstance(instruction.op, ops.Read) or not self._learned.isdisjoint(inputs):
            self._learned.update(instruction.outputs)
        in_parts = [x for x in inputs if x in self._in_parts]
        lead = next((x for x in (*in_parts, *inputs) if x in self._examples), None)
        splits = _align(instruction, lead, self._examples[lead], self.count) if lead else {}
        if any(splits.get(x) != self._examples[x] for x in in_parts):
            splits = {}
        # Work on the whole batch stays whole until it meets weights, or else it would cost a pass.
        if self._joined.issuperset(in_parts) and any(map(self._is_whole_activation, inputs)):
            in_parts = []
        for x in instruction.outputs:
            if split := splits.get(x) or self._by_name(x):
                self._examples[x] = split
        if splits and (in_parts or self._has_weights(inputs)):
            self._compute_in_parts(instruction, splits)
            self._in_parts.update(x for x in instruction.outputs if x in splits)
        else:
            for x in in_parts:
                self._join(x, instruction.origin)
            self.instructions.append(instruction)

    def _is_whole_activation(self, x: Value) -> bool:
        return x in self._learned and x in self._examples and x not in self._in_parts

    def _has_weights(self, operands: Sequence[Value]) -> bool:
        return any(x in self._learned and x.dims and x not in self._examples for x in operands)

    def _without_idle_waits(self, after: Instruction) -> Instruction:
        """`recompute_grad` has every argument wait for the gradient, only to keep it from merging
        with the forward pass. An argument without examples would wait for the whole batch.
        """
        x, *awaited = after.inputs
        if x in self._examples:
            return after
        kept = [y for y in awaited if y not in self._in_parts or not self._makers[y].op.is_pure]
        return replace(after, inputs=(x, *kept))

    def _by_name(self, x: Value) -> Split | None:
        dim = next((dim for dim in x.dims if dim.name == BATCH and dim.size > 1), None)
        return dim and Split(dim, math.ceil(dim.size / self.count))

    def _compute_in_parts(self, instruction: Instruction, splits: Splits) -> None:
        inputs = [self._part(x, splits[x]) if x in splits else x for x in instruction.inputs]
        self.origin, op = instruction.origin, instruction.op
        how = op.how if isinstance(op, ops.Reduce) else ops.Reduction.SUM
        if any(x not in splits for x in instruction.outputs):
            inputs = self._masked(instruction, splits, inputs, how)
        parts = [
            Value(splits[x].of(x.dims) if x in splits else x.dims, x.dtype)
            for x in instruction.outputs
        ]
        self.effect(op, inputs, parts)
        for x, part in zip(instruction.outputs, parts):
            if x in splits:
                self._parts[x, splits[x]] = part
                continue
            wide = self.cast(part, x.dtype.accumulator)
            total = x if wide is part else wide.twin()
            self.effect(ops.Accumulate(how, instruction.origin.name), [wide], [total])
            if total is not x:
                self.effect(ops.Map(Fn.CAST), [total], [x])

    def _masked(
        self, instruction: Instruction, splits: Splits, inputs: Sequence[Value], how: ops.Reduction
    ) -> list[Value]:
        """Takes the padding out of a reduction: out of every factor, since 0 * inf is NaN."""
        masked, scatters = list(inputs), isinstance(instruction.op, ops.SegmentSum)
        positions = [i for i, x in enumerate(instruction.inputs) if x in splits]
        # A scatter drops the rows whose index is -1, whatever they hold.
        for at in positions[-1:] if scatters else positions:
            x, split = inputs[at], splits[instruction.inputs[at]]
            if _is_padded(split, self.count):
                real = self.map(Fn.LESS, self._positions(split), split.dim.size)
                masked[at] = self.select(real, x, -1 if scatters else how.neutral(x.dtype))
        return masked

    def _part(self, x: Value, split: Split) -> Value:
        """This micro-batch's part of `x`: computed from parts if it can be, or else cut out."""
        pending = [(x, split)]
        while pending:
            y, own = pending.pop()
            if (y, own) in self._parts:
                continue
            maker = self._makers[y]
            repeatable = maker.op.is_pure and self._in_parts.isdisjoint((y, *maker.inputs))
            splits = _align(maker, y, own, self.count) if repeatable else {}
            operands = [(z, splits[z]) for z in maker.inputs if z in splits]
            if missing := [operand for operand in operands if operand not in self._parts]:
                pending += [(y, own), *missing]
            elif splits:
                self._compute_in_parts(maker, splits)
            else:
                self._parts[y, own] = self._cut(y, own)
        return self._parts[x, split]

    def _cut(self, x: Value, split: Split) -> Value:
        positions = self._positions(split)
        if _is_padded(split, self.count):
            positions = self.map(Fn.MINIMUM, positions, split.dim.size - 1)
        if isinstance(self._makers[x].op, ops.Iota):
            return positions
        self._join(x, self.origin)
        return self.emit(ops.Lookup(split.dim), [x, positions], split.of(x.dims))

    def _positions(self, split: Split) -> Value:
        """Where this micro-batch's entries lie in the whole dimension."""
        return self.map(Fn.ADD, self.iota(split.part), self.map(Fn.MUL, self._index, split.length))


def largest_batch(program: Sequence[Instruction]) -> int:
    """The size of the program's `batch` dimension, or 0 if it has none."""
    dims = (dim for instruction in program for x in instruction.outputs for dim in x.dims)
    return max((dim.size for dim in dims if dim.name == BATCH), default=0)


def _is_padded(split: Split, count: int) -> bool:
    return split.length * count != split.dim.size


def _align(instruction: Instruction, x: Value, split: Split, count: int) -> Splits:
    """How an instruction's values are split if `x` is; nothing if it cannot work in parts.

    A result that is not among them is a reduction over the micro-batches.
    """
    dim, values = split.dim, instruction.values
    kept = all(dim in y.dims for y in instruction.outputs)
    match op := instruction.op:
        case ops.Rename():
            return {y: Split(y.dims[x.dims.index(dim)], split.length) for y in values}
        case ops.Reshape():
            (other,) = (y for y in values if y is not x)
            heir = _heir(split, x.dims, other.dims)
            return {x: split, other: heir} if heir else {}
        case ops.Arrange() | ops.CheckRange() | ops.Contract() | ops.Map() | ops.Reduce():
            fits = True
        case ops.SegmentSum(gathers=True):
            fits = False
        case ops.Lookup() | ops.SegmentSum():
            fits = op.dim != dim
        case ops.Cumsum() | ops.Window():
            fits = all(y.dims[op.position] != dim for y in values)
        case ops.Convolve():
            fits = dim in op.computes.sorted(values)[0].dims[: -1 - len(op.strides)]
        case ops.Attention() | ops.AttentionGradient():
            d = op.dims(instruction)
            fits = kept and dim in d.rows and not (op.causal and dim == d.length)
        case ops.Call():
            # There is no telling how a user's gradient could be kept from summing the padding.
            sums = op.is_gradient and not _is_padded(split, count)
            fits = dim.name in op.splittable and (kept or sums)
        case ops.After():
            fits = kept
        case ops.TopK():
            fits = all(dim in y.dims for y in values)
        case _:  # Staying whole is always right.
            fits = False
    return {y: split for y in values if dim in y.dims} if fits else {}


def _heir(split: Split, old: Dims, new: Dims) -> Split | None:
    """The split of `new` that cuts the flattened tensor at the same places, if there is one."""
    at = old.index(split.dim)
    run = split.length * volume(old[at + 1 :])
    for position, dim in enumerate(new):
        if dim.size > 1 and volume(new[:position]) == volume(old[:at]):
            length, rest = divmod(run, volume(new[position + 1 :]))
            return None if rest else Split(dim, length)
    return None
