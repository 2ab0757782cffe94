"""Finds softmax attention and its gradient in a whole program, and replaces them by their ops."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Block, Instruction
from meshipu.ir.program import Needs, Program, every_instruction, makers_of, needed, needs_of
from meshipu.ir.types import BATCH, Dim, DType, Value, among, without
from meshipu.passes.attention.masks import Chain, Masks, chain_to
from meshipu.passes.options import Context
from meshipu.passes.partition.sharding import place
from meshipu.passes.partition.sharing import ranked

_SUM, _MAX = ops.Reduce(ops.Reduction.SUM), ops.Reduce(ops.Reduction.MAX)


def fuse_attention(
    program: Program, context: Context, suits: Callable[[Instruction], bool] | None = None
) -> Program:
    """The old instructions stay behind, so that the scores and the weights can still be fetched.

    An attention whose weights a write would need all the same stays as it is. If `suits` is given,
    it picks among the attentions outside of loops.
    """
    everything = list(every_instruction(program.instructions))
    if not any(x.op == _MAX for x in everything):
        return program
    layout = ranked(context.layout, program.instructions)
    fusion = _Fusion(everything, replace(context, layout=layout), suits)
    fused = fusion.rewrite(program.instructions, program.written)
    return program if fused == program.instructions else program.with_instructions(fused)


class _Forward(NamedTuple):
    """One attention, as it stands in the program.

    Attributes:
        mixing: The product of the weights and the values.
        last: That, or the cast which rounds it to the values' type.
        operands: The queries, keys and values that the two products take.
        chain: From the product of the queries and the keys to the logits.
        inside: What is as large as the scores, from that product to the weights.
    """

    mixing: Instruction
    last: Instruction
    operands: tuple[Value, Value, Value]
    chain: Chain
    weights: Value
    inside: Sequence[Value]
    length: Dim
    memory: Dim


class _Fusion:
    def __init__(
        self,
        everything: Sequence[Instruction],
        context: Context,
        suits: Callable[[Instruction], bool] | None,
    ) -> None:
        self._everything, self._context, self._suits = everything, context, suits
        self._makers = makers_of(everything)
        self._users: dict[Value, list[Instruction]] = collections.defaultdict(list)
        for instruction in everything:
            for x in dict.fromkeys(instruction.inputs):
                self._users[x].append(instruction)

    def rewrite(
        self, instructions: Sequence[Instruction], wanted: Sequence[Value]
    ) -> tuple[Instruction, ...]:
        """Of one block, in which nothing that is as large as the scores may serve `wanted`."""
        positions = {x: position for position, x in enumerate(instructions)}
        live, masks = set(needed(instructions, wanted)), Masks(self._makers)
        changes: dict[Instruction, Sequence[Instruction]] = {}
        for instruction in instructions:
            if isinstance(instruction.op, ops.Loop) and not self._suits:
                changes[instruction] = [self._loop(instruction, instruction.op)]
            elif (found := self._forward(instruction)) and found.last in positions:
                slope, products = self._backward(found)
                products = {
                    i: x for i, x in products.items() if x in positions and x not in changes
                }
                if any(positions[x] < positions[instruction] for x in products.values()):
                    continue
                if self._serves(found.inside, live, [found.last, *products.values()], wanted):
                    continue
                forward = self._attention(found, masks)
                if self._suits and not self._suits(forward):
                    continue
                changes |= dict.fromkeys([found.last, *products.values()], ())
                changes[instruction] = [
                    *masks.take(forward.inputs[3:]),
                    forward,
                    *[instruction] * (instruction != found.last),
                ]
                if slope and products:
                    first = min(products.values(), key=positions.__getitem__)
                    changes[first] = [_gradient(forward, slope, products, first)]
        return tuple(y for x in instructions for y in changes.get(x, [x]))

    def _loop(self, instruction: Instruction, op: ops.Loop) -> Instruction:
        def fused(block: Block) -> Block:
            instructions = self.rewrite(block.instructions, block.results)
            return replace(block, instructions=instructions)

        blocks = [fused(block) for block in op.blocks]
        if all(x.instructions == y.instructions for x, y in zip(blocks, op.blocks)):
            return instruction
        # If the weights were made outside, their queries and keys are new to the loop.
        captures = dict.fromkeys(x for block in blocks for x in block.captures())
        inputs = (*instruction.inputs, *(x for x in captures if x not in instruction.inputs))
        return replace(instruction, op=op.with_blocks(blocks), inputs=inputs)

    def _forward(self, mixing: Instruction) -> _Forward | None:
        if not isinstance(mixing.op, ops.Contract):
            return None
        for given, v in (mixing.inputs, mixing.inputs[::-1]):
            weights = chain_to(given, self._makers, self._softmax_of)
            if not weights or not weights.only_casts or not (x := self._softmax_of(weights.start)):
                continue
            logits, memory = x
            chain = chain_to(logits, self._makers, lambda y: self._operands(y, ops.Contract()))
            if not chain or without(given.dims, mixing.output.dims) != (memory,):
                continue
            q, k = sorted(self._makers[chain.start].inputs, key=lambda y: memory in y.dims)
            rounded = (y for y in self._users[mixing.output] if _casts_to(y, v.dtype))
            last = mixing if v.dtype == mixing.output.dtype else next(rounded, None)
            inside = [*chain.values, *weights.values]
            is_wide = logits.dtype == chain.start.dtype == mixing.output.dtype
            # A cast to any other type is meant to lose bits.
            is_exact = {y.dtype for y in inside} <= {logits.dtype, q.dtype, v.dtype}
            length = self._length(q, k, v, logits, memory)
            if last and length and is_wide and is_exact and q.dtype == k.dtype:
                return _Forward(
                    mixing, last, (q, k, v), chain, weights.start, inside, length, memory
                )
        return None

    def _length(self, q: Value, k: Value, v: Value, logits: Value, memory: Dim) -> Dim | None:
        """The longest dimension that only the queries have, if a device has whole sums."""
        key, value = without(q.dims, logits.dims), without(v.dims, logits.dims)
        own = without(q.dims, k.dims)
        fits = (
            len(key) == len(value) == 1
            and without(k.dims, q.dims) == (memory,)
            and set(among(k.dims, logits.dims)) == set(among(v.dims, logits.dims))
        )
        if not fits or any(map(self._is_split, (memory, *key, *value))):
            return None
        if self._context.options.micro_batches > 1 and any(dim.name == BATCH for dim in own):
            return None
        return max(own, key=lambda dim: (dim.size == memory.size, dim.size), default=None)

    def _is_split(self, dim: Dim) -> bool:
        return bool(self._context.layout.axes_of(dim.name))

    def _softmax_of(self, weights: Value) -> tuple[Value, Dim] | None:
        """The logits and the dimension, if these are the instructions of `mtf.softmax`."""
        for powers, inverse in self._factors(weights):
            try:
                (divisor,) = self._operands(inverse, Fn.RECIPROCAL)
                is_zero, one, total = self._operands(divisor, Fn.SELECT)
                tested, zero = self._operands(is_zero, Fn.EQUAL)
                (shifted,) = self._operands(powers, Fn.EXP)
                logits, shift = self._operands(shifted, Fn.SUB)
                is_finite, largest, _ = self._operands(shift, Fn.SELECT)
                (memory,) = without(logits.dims, total.dims)
            except ValueError:
                continue
            if (
                (tested, zero.literal, one.literal) == (total, 0, 1)
                and self._operands(total, _SUM) == (powers,)
                and self._operands(is_finite, Fn.IS_FINITE) == (largest,)
                and self._operands(largest, _MAX) == (logits,)
                and set(largest.dims) == set(total.dims)
            ):
                return logits, memory
        return None

    def _backward(self, found: _Forward) -> tuple[Value | None, dict[int, Instruction]]:
        """The result's gradient, and the product that gives that of each operand, by position."""
        (q, k, v), mixed, weights = found.operands, found.last.output, found.weights
        for spread in self._users[v]:
            slope = _other_factor(spread, v, weights)
            if not slope or (set(slope.dims), slope.dtype) != (set(mixed.dims), mixed.dtype):
                continue
            is_by_logit = functools.partial(self._is_softmax_gradient, found, spread.output)
            products = {
                0: self._product(k, q, is_by_logit, found.chain.is_undone_by),
                1: self._product(q, k, is_by_logit, found.chain.is_undone_by),
                2: self._product(slope, v, lambda x: x is weights, lambda x: x.only_casts),
            }
            everything = self._needs_of(slope, q, k, v, weights)
            kept = {
                position: x
                for position, x in products.items()
                if x and x.output.dtype == weights.dtype and everything <= self._needs_of(x.output)
            }
            if kept:
                return slope, kept
        return None, {}

    def _product(
        self,
        factor: Value,
        like: Value,
        starts: Callable[[Value], object],
        fits: Callable[[Chain], bool],
    ) -> Instruction | None:
        """One of `factor` and the end of a chain, whose result has the dimensions of `like`."""
        for user in self._users[factor]:
            other = _other_factor(user, factor, like)
            if other and (chain := chain_to(other, self._makers, starts)) and fits(chain):
                return user
        return None

    def _is_softmax_gradient(self, found: _Forward, spread: Value, x: Value) -> bool:
        """Whether `x` is `weights * (spread - sum(spread * weights))`."""
        for weights, centred in self._factors(x):
            try:
                wide, mean = self._operands(centred, Fn.SUB)
                (terms,) = self._operands(mean, _SUM)
            except ValueError:
                continue
            casts = chain_to(wide, self._makers, lambda y: y is spread)
            if (
                weights is found.weights
                and (weights, wide) in self._factors(terms)
                and without(terms.dims, mean.dims) == (found.memory,)
                and casts
                and casts.only_casts
            ):
                return True
        return False

    def _serves(
        self,
        inside: Sequence[Value],
        live: set[Instruction],
        replaced: Sequence[Instruction],
        wanted: Sequence[Value],
    ) -> bool:
        """Whether any of `wanted` would still need a value from `inside`."""
        reached, pending, ends = set(inside), list(inside), set(wanted)
        while pending:
            if (x := pending.pop()) in ends:
                return True
            users = (y for y in self._users[x] if y in live and y not in replaced)
            new = {y for user in users for y in user.outputs} - reached
            reached |= new
            pending += new
        return False

    def _attention(self, found: _Forward, masks: Masks) -> Instruction:
        mixing, (q, k, v) = found.mixing, found.operands
        narrow = [x for y in (q, k) for x in self._operands(y, Fn.CAST) if x.dtype == v.dtype]
        if len(narrow) == 2 and q.dtype == v.dtype.accumulator:  # Any other cast loses bits.
            q, k = narrow
        own = masks.of(found.chain, mixing.origin)
        # The heads may take the length's axis.
        is_whole = not place(self._context.layout, found.weights.dims)[found.length].axes
        causal = is_whole and masks.is_causal(own, found.length, found.memory)
        own = () if causal else own
        causal = causal or (is_whole and masks.includes_causal(own, found.length, found.memory))
        op = ops.Attention(found.length.name, found.chain.scale, causal)
        totals = Value(without(found.weights.dims, [found.memory]), found.weights.dtype)
        return mixing.beside(op, [q, k, v, *own], [found.last.output, totals])

    @functools.cached_property
    def _needs(self) -> Mapping[Value, Needs]:
        return needs_of(self._everything, lambda x: x.op.has_effect and x.op != ops.After())

    def _needs_of(self, *values: Value) -> Needs:
        return frozenset().union(*(self._needs.get(x, ()) for x in values))

    def _operands(self, x: Value, op: ops.AnyOp | Fn) -> tuple[Value, ...]:
        """None at all, unless `op` has made `x`."""
        maker = self._makers.get(x)
        return (
            maker.inputs
            if maker and maker.op == (ops.Map(op) if isinstance(op, Fn) else op)
            else ()
        )

    def _factors(self, x: Value) -> Iterator[tuple[Value, ...]]:
        if pair := self._operands(x, Fn.MUL):
            yield from (pair, pair[::-1])


def _casts_to(instruction: Instruction, dtype: DType) -> bool:
    return instruction.op == ops.Map(Fn.CAST) and instruction.output.dtype == dtype


def _other_factor(instruction: Instruction, factor: Value, like: Value) -> Value | None:
    """If it is a product whose result has the dimensions of `like`."""
    if not isinstance(instruction.op, ops.Contract):
        return None
    a, b = instruction.inputs
    return (b if a is factor else a) if set(instruction.output.dims) == set(like.dims) else None


def _gradient(
    forward: Instruction, slope: Value, products: Mapping[int, Instruction], first: Instruction
) -> Instruction:
    """It has the rank of its attention, so that both are on one stage."""
    op = forward.op
    assert isinstance(op, ops.Attention)
    operands, wide = forward.inputs[:3], forward.outputs[1].dtype
    return Instruction(
        ops.AttentionGradient(op.length, op.scale, op.causal),
        (*operands, *forward.outputs, slope, *op.masks(forward)),
        tuple(
            products[i].output if i in products else Value(x.dims, wide)
            for i, x in enumerate(operands)
        ),
        first.origin._replace(rank=forward.origin.rank),
    )
