"""Shares one device's work among its cores: each *lane* takes a part of every large instruction.

A kernel that spreads itself over the cores makes them wait for each other at its end, and leaves
its result in the wrong core's cache. Lanes meet only where a result is summed or needed whole,
which in a training step is usually just before the optimizer.
"""

import collections
import itertools
from collections.abc import Container, Sequence
from dataclasses import replace

from meshipu.backends.tensorflow.passes.parts import ELEMENTWISE, part_of
from meshipu.backends.tensorflow.passes.request import Parts, Request
from meshipu.backends.tensorflow.passes.rewrites import Rewrites
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Division, Instruction, Phase
from meshipu.ir.ops import Copy
from meshipu.ir.program import needed
from meshipu.ir.types import Value
from meshipu.passes import fusible

# Costs count entries copied. A product does this many operations in the time of one,
_OPERATIONS_PER_COPY = 64
# it goes through an operand that is not shared out at this share of the cost,
_REREAD = 0.5
# and handing work to other lanes costs this much.
_HANDOVER = 2**15
# How many instructions may lie between a broadcast and the lane that repeats them.
_REACH = 32

_PRODUCTS = ops.Contract, ops.Convolve


def spread_over_lanes(request: Request, rewrites: Rewrites) -> Request:
    if rewrites.lanes == 1:
        return request
    known, parts = set(request.parameters), dict(request.parts)
    lanes = _Lanes(request.instructions, known, parts, rewrites.lanes)
    for x in request.results:
        lanes.join(x)

    def with_parts(values: frozenset[Value]) -> frozenset[Value]:
        return values.union(*(own.values for x, own in parts.items() if x in values))

    return replace(
        request,
        instructions=tuple(needed(lanes.instructions, request.results, known)),
        parts=parts,
        spare=with_parts(request.spare),
        expected=with_parts(request.expected),
        compared=with_parts(request.compared),
    )


class _Lanes:
    """Goes through the work in order, and divides each instruction as is cheapest just then."""

    def __init__(
        self,
        work: Sequence[Instruction],
        known: Container[Value],
        parts: dict[Value, Parts],
        count: int,
    ) -> None:
        self._known, self._parts, self._count, self._tail = known, parts, count, _tail(work)
        self.instructions: list[Instruction] = []
        self._slices: dict[tuple[Value, int], list[Value]] = {}
        self._joined: set[Value] = set()
        self._broadcasts: dict[Value, tuple[Instruction, int]] = {}
        self._compared = fusible.compared(work)
        for instruction in work:
            if division := self._choose(instruction):
                self._spread(instruction, division)
            else:
                for x in instruction.inputs:
                    self.join(x)
                self.instructions.append(instruction)
                self._note_broadcast(instruction)

    def join(self, x: Value) -> None:
        """Makes sure that the whole of `x` is computed."""
        if self._is_apart(x):
            parts, position, maker = self._parts[x]
            sizes = [part.shape[position] for part in parts]
            starts = itertools.accumulate(sizes, initial=0)
            copies = tuple(Copy(i, 0, *run) for i, run in enumerate(zip(sizes, starts)))
            self._add(maker, ops.Window(position, copies), parts, x)
            self._joined.add(x)

    def _is_apart(self, x: Value) -> bool:
        return x in self._parts and x not in self._joined and x not in self._known

    def _has_parts(self, x: Value, position: int | None) -> bool:
        return x in self._parts and self._parts[x].position == position

    def _choose(self, instruction: Instruction) -> Division | None:
        """The cheapest division, if any is cheaper than leaving the instruction whole."""
        inputs, op = instruction.inputs, instruction.op
        is_product = isinstance(op, _PRODUCTS)
        may_start = is_product or isinstance(op, ops.Gather)
        if not may_start and not any(x in self._parts for x in inputs):
            return None
        is_late = instruction.origin.phase != Phase.FORWARD
        if is_late and isinstance(op, ELEMENTWISE) and instruction.output in self._tail:
            return None
        options = [x for x in instruction.divisions if x.size >= self._count]
        if not options:
            return None
        work: float = max(x.size for x in (instruction.output, *(() if may_start else inputs)))
        if is_product:  # With few rows, as in sampling, it is reading the weights that takes time.
            reading = _REREAD * max(x.size for x in inputs)
            work = max(work, instruction.cost / _OPERATIONS_PER_COPY, reading)

        def price(division: Division) -> float:
            total = work * -(-division.size // self._count) / division.size
            total += sum(map(self._fetching, inputs, division.operands))
            if is_product:
                whole = (x for x, at in zip(inputs, division.operands) if at is None)
                total += _REREAD * sum(x.size for x in whole)
            if not any(map(self._has_parts, inputs, division.operands)):
                # What follows is likely to want its parts at the first position.
                total += _HANDOVER + (instruction.output.size if division.result else 0)
            if division.result is None or instruction.output in self._tail:
                total += instruction.output.size
            return total

        best = min(options, key=lambda division: (price(division), division.result or 0))
        return best if price(best) < work + sum(self._fetching(x, None) for x in inputs) else None

    def _fetching(self, x: Value, position: int | None) -> float:
        """The cost of having `x` in parts at `position`, or whole."""
        if self._has_parts(x, position) or (x, position) in self._slices:
            return 0
        joining = x.size + _HANDOVER if self._is_apart(x) else 0
        # Parts at the first position share the memory of the whole.
        return joining + (x.size if position and x not in self._broadcasts else 0)

    def _spread(self, instruction: Instruction, division: Division) -> None:
        result, parts = instruction.output, self._divide(instruction, division)
        if division.result is not None:
            self._parts[result] = Parts(parts, division.result, instruction)
            return
        total = parts[0]
        for part in parts[1:]:
            terms, total = [total, part], result if part is parts[-1] else result.twin()
            self._add(instruction, ops.Map(Fn.ADD), terms, total)

    def _divide(self, instruction: Instruction, division: Division) -> list[Value]:
        """Adds a copy of `instruction` to each lane, and returns their results."""
        columns = [
            self._fetch(*pair, instruction) for pair in zip(instruction.inputs, division.operands)
        ]
        results = []
        for lane, size in enumerate(_shares(division.size, self._count)):
            inputs = tuple(column[lane] for column in columns)
            results.append(part_of(instruction.output, division.result, size))
            self.instructions.append(
                replace(instruction, inputs=inputs, outputs=(results[-1],), lane=lane + 1)
            )
        return results

    def _fetch(self, x: Value, position: int | None, user: Instruction) -> list[Value]:
        """What each lane gets of `x`."""
        if self._has_parts(x, position):
            return self._parts[x].values
        self.join(x)
        if position is None:
            return [x] * self._count
        if (x, position) not in self._slices:
            self._slices[x, position] = self._slice(x, position, user)
        return self._slices[x, position]

    def _slice(self, x: Value, position: int, user: Instruction) -> list[Value]:
        if x in self._broadcasts:
            maker, _ = self._broadcasts[x]
            return self._divide(maker, next(d for d in maker.divisions if d.result == position))
        parts, start = [], 0
        for lane, size in enumerate(_shares(x.shape[position], self._count)):
            parts.append(part_of(x, position, size))
            copies = (Copy(0, start, size, 0),)
            self._add(user, ops.Window(position, copies), [x], parts[-1], lane + 1)
            start += size
        return parts

    def _note_broadcast(self, instruction: Instruction) -> None:
        """A mask or a random draw grows from small operands, so each lane makes its own part."""
        if isinstance(instruction.op, ELEMENTWISE) and instruction.output not in self._compared:
            size = instruction.output.size
            peers = [self._broadcasts.get(x) for x in instruction.inputs if x.size == size]
            depth = max((peer[1] + 1 if peer else _REACH for peer in peers), default=0)
            if depth < _REACH:
                self._broadcasts[instruction.output] = instruction, depth

    def _add(
        self,
        like: Instruction,
        op: ops.AnyOp,
        inputs: Sequence[Value],
        output: Value,
        lane: int = 0,
    ) -> None:
        self.instructions.append(
            replace(like, op=op, inputs=(*inputs,), outputs=(output,), lane=lane)
        )


def _shares(size: int, count: int) -> list[int]:
    """The sizes of `count` parts that are as equal as can be."""
    return [size // count + (part < size % count) for part in range(count)]


def _tail(work: Sequence[Instruction]) -> set[Value]:
    """The values that only element-wise work follows, such as an optimizer's.

    What it computes is needed whole, and joining its several results would cost more than it gains.
    """
    tail: set[Value] = set()
    leads_on: dict[Value, bool] = collections.defaultdict(bool)
    for instruction in reversed(work):
        ends = not any(leads_on[x] for x in instruction.outputs)
        if ends:
            tail.update(instruction.outputs)
        if not ends or not isinstance(instruction.op, ELEMENTWISE):
            leads_on.update(dict.fromkeys(instruction.inputs, True))
    return tail
