"""What lies between an attention's scores and its logits: casts, scales, biases and selects."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from meshipu.ir import ops
from meshipu.ir.builder import Builder
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, Origin, free_values
from meshipu.ir.interpreter import Interpreter, interpret
from meshipu.ir.interpreter.arrays import aligned, run_of
from meshipu.ir.program import Program, makers_of, needed
from meshipu.ir.types import Dim, Value

# The mildest bias that models use to hide a key. It is -10000 in bfloat16.
_HIDES = -9984
# A mask is evaluated in strips of so many entries, since the whole may not fit into memory.
_STRIP = 2**22
_LONGEST_CHAIN = 12

Makers = Mapping[Value, Instruction]
# Takes some rows of a mask, and whether each key is at or before its query.
Test = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Link(NamedTuple):
    """An instruction that is linear in the operand at `position`, but for a constant term."""

    fn: Fn
    instruction: Instruction
    position: int

    @property
    def other(self) -> Value:
        """The factor, the term, or what is selected instead."""
        return self.instruction.inputs[(3 if self.fn == Fn.SELECT else 1) - self.position]


class Chain(NamedTuple):
    """Links that lead from `start` to a value with the same dimensions."""

    start: Value
    links: tuple[Link, ...] = ()

    @property
    def values(self) -> list[Value]:
        return [self.start, *(x.instruction.output for x in self.links)]

    @property
    def only_casts(self) -> bool:
        return all(x.fn == Fn.CAST for x in self.links)

    @property
    def scale(self) -> float:
        return math.prod((float(x.other.literal) for x in self.links if x.fn == Fn.MUL), start=1.0)

    def is_undone_by(self, back: "Chain") -> bool:
        """Whether `back` is its gradient."""

        def selections(chain: Chain) -> set[tuple[Value, int]]:
            return {(x.instruction.inputs[0], x.position) for x in chain.links if x.fn == Fn.SELECT}

        return (
            all(x.fn in (Fn.CAST, Fn.MUL) or x.other.literal == 0 for x in back.links)
            and math.isclose(self.scale, back.scale, rel_tol=1e-12)
            and selections(self) == selections(back)
        )


def chain_to(
    end: Value, makers: Makers, starts: Callable[[Value], object], most: int = _LONGEST_CHAIN
) -> Chain | None:
    """One from a value for which `starts` holds."""
    if not end.dtype.is_float or end not in makers or not most:
        return None
    if starts(end):
        return Chain(end)
    maker = makers[end]
    if not isinstance(maker.op, ops.Map):
        return None
    fn = maker.op.fn
    positions = {Fn.CAST: [0], Fn.MUL: [0, 1], Fn.ADD: [0, 1], Fn.SUB: [0], Fn.SELECT: [1, 2]}
    for position in positions.get(fn, ()):
        link, x = Link(fn, maker, position), maker.inputs[position]
        if len(x.dims) < len(end.dims) or (fn == Fn.MUL and not _is_scale(link.other)):
            continue
        if chain := chain_to(x, makers, starts, most - 1):
            return Chain(chain.start, (*chain.links, link))
    return None


def _is_scale(x: Value) -> bool:
    return x.literal is not None and 0 < x.literal < math.inf


class Masks:
    """Makes the masks of one block's attentions. Layers that have the same ones share them."""

    def __init__(self, makers: Makers) -> None:
        self._makers, self._builder = makers, Builder()
        self._taken: set[Value] = set()
        self._known: dict[tuple[Test, tuple[Value, ...], Dim], bool] = {}

    def of(self, chain: Chain, origin: Origin) -> tuple[Value, ...]:
        """As `ops.Attention` takes them. The bias is what the chain makes of scores of zero."""
        b, wide = self._builder, chain.start.dtype
        b.origin = origin
        bias = zero = b.literal(0, wide)
        visible = None
        for link in chain.links:
            if link.fn == Fn.SELECT:
                condition = link.instruction.inputs[0]
                seen = condition if link.position == 1 else b.map(Fn.LOGICAL_NOT, condition)
                visible = b.map(Fn.LOGICAL_AND, visible, seen) if visible else seen
                bias = b.select(seen, bias, b.cast(link.other, wide))
            elif link.fn == Fn.CAST or link.other.literal == 0:
                continue
            elif bias is zero and link.fn != Fn.SUB:
                bias = b.cast(link.other, wide) if link.fn == Fn.ADD else zero
            else:
                bias = b.map(link.fn, bias, b.cast(link.other, wide))
        return tuple(x for x in (bias, visible) if x and x is not zero)

    def take(self, masks: Sequence[Value]) -> list[Instruction]:
        """What makes these, and has not been taken before."""
        instructions = needed(self._builder.instructions, masks, self._taken)
        self._taken.update(x.output for x in instructions)
        return instructions

    def is_causal(self, masks: tuple[Value, ...], length: Dim, memory: Dim) -> bool:
        """Whether they are constants that hide the later keys, and change nothing else."""
        return bool(masks) and self._hold(_is_causal, masks, length, memory)

    def includes_causal(self, masks: tuple[Value, ...], length: Dim, memory: Dim) -> bool:
        """Whether the bias is minus infinity for the later keys, whatever else it hides.

        A finite one would not do: in a row that is all hidden, the later keys would count.
        """
        maker = self._maker(masks[0]) if len(masks) == 1 else None
        if not maker or maker.op != ops.Map(Fn.SELECT) or maker.inputs[1].literal != -math.inf:
            return False
        reasons = [maker.inputs[0]]
        for x in reasons:
            if (maker := self._maker(x)) and maker.op == ops.Map(Fn.LOGICAL_OR):
                reasons += maker.inputs
        return any(self._hold(_covers_later, (x,), length, memory) for x in reasons)

    def _maker(self, x: Value) -> Instruction | None:
        return self._builder.producer(x) or self._makers.get(x)

    def _hold(self, test: Test, masks: tuple[Value, ...], length: Dim, memory: Dim) -> bool:
        """Whether they are square constants, all of whose entries pass the test."""
        if length.size != memory.size or any(set(x.dims) != {length, memory} for x in masks):
            return False
        if (test, masks, length) not in self._known:
            makers = {**self._makers, **makers_of(self._builder.instructions)}
            formula = _constant_formula(masks, makers)
            holds = bool(formula) and _passes(test, formula, masks, length, memory)
            self._known[test, masks, length] = holds
        return self._known[test, masks, length]


def _is_causal(mask: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    return mask | ~earlier if mask.dtype == bool else np.where(earlier, mask == 0, mask <= _HIDES)


def _covers_later(hidden: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    return hidden | earlier


def _constant_formula(values: Sequence[Value], makers: Makers) -> list[Instruction]:
    """What computes them from literals and ranges. It is empty if they need anything else."""
    reached, pending = set(), list(values)
    while pending:
        if (x := pending.pop()).literal is None and x not in reached:
            if x not in makers or not isinstance(makers[x].op, ops.AnyKernel | ops.Rename):
                return []
            reached.add(x)
            pending += makers[x].inputs
    return [maker for x, maker in makers.items() if x in reached]


def _passes(
    test: Test, formula: Sequence[Instruction], masks: Sequence[Value], length: Dim, memory: Dim
) -> bool:
    # What is square, and element-wise from there on, can be evaluated for a few queries at a time.
    square = [x for x in formula if isinstance(x.op, ops.Map) and len(x.output.dims) == 2]
    square = needed(square, masks)
    edges = free_values(square, masks)
    arrays = interpret(Program(tuple(formula), tuple(edges)), {}).results
    count = max(1, _STRIP // memory.size)
    for start in range(0, length.size, count):
        rows = np.arange(start, min(start + count, length.size))
        part = Dim(length.name, len(rows))
        names = {
            x: Value(tuple(part if dim == length else dim for dim in x.dims), x.dtype)
            for x in (*edges, *(y.output for y in square))
        }
        strip = Program(
            tuple(x.beside(x.op, x.renamed(names).inputs, [names[x.output]]) for x in square),
            tuple(names[x] for x in masks),
            tuple(names[x] for x in edges),
        )
        given = (
            [run_of(array, x.dims.index(length), start, count) if length in x.dims else array]
            for x, array in zip(edges, arrays)
        )
        earlier = np.arange(memory.size) <= rows[:, None]
        for x, (array,) in zip(strip.results, Interpreter(strip, {}).slices(*given)):
            if not test(aligned(array, x.dims, (part, memory)), earlier).all():
                return False
    return True
