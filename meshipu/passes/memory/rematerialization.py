"""Drops most activations after the forward pass, and computes them again going backward.

The forward pass is cut into *segments*. What crosses a cut is kept; the rest of a segment is
repeated when the gradient reaches it. Random numbers are pure functions of a
key, so dropout repeats exactly.
"""

import bisect
import collections
import itertools
import warnings
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from meshipu.errors import LayoutWarning
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.program import Needs, Program, needed
from meshipu.ir.types import Value
from meshipu.passes.flow import Flow
from meshipu.passes.fusible import reads_from_memory
from meshipu.passes.memory.deferral import Deferral, is_repeatable
from meshipu.passes.options import Context


@dataclass
class _Copies:
    """What one stage has repeated so far, what each segment waits for, and what all that needs."""

    names: dict[Value, Value] = field(default_factory=dict)
    awaited: dict[int, list[Value]] = field(default_factory=dict)
    needs: Needs = frozenset()


def rematerialize(program: Program, context: Context) -> Program:
    """Adds the repeated segments, and has the backward pass read those."""
    if not context.options.recompute:
        return program
    new = Deferral(program)
    backward = [x for x in new.live if x.outputs[0] in new.flow.backward]
    segments, dropped, flowing = _segments(new.live, backward, new.flow, program.micro_batches > 1)
    users = set(backward)
    stages: dict[int, _Copies] = collections.defaultdict(_Copies)
    # The gradients that nothing has used yet. When they exist, all before them is done with.
    frontier: dict[Value, None] = {}

    def repeat_for(user: Instruction) -> Instruction:
        stage = user.place
        if not stages[stage].needs <= new.needs_of(user.inputs):
            del stages[stage]
        copies = stages[stage]
        for instruction in new.leading_to(
            user, lambda x: dropped.get(x) == stage and x not in copies.names
        ):
            names: collections.ChainMap[Value, Value] = collections.ChainMap(copies.names, {})
            operands = [x for x in instruction.inputs if x.literal is None]
            if not any(x in names for x in operands):
                segment = segments[instruction.outputs[0]]
                if segment not in copies.awaited:
                    recent = (x for x in frontier if new.turns[x] == user.turn)
                    near = new.within_reach(recent, user)
                    copies.awaited[segment] = [*near, *(x for x in user.inputs if x in flowing)]
                    copies.needs |= new.needs_of(copies.awaited[segment])
                    for x in near:
                        del frontier[x]
                # Weights pass no gate here, or a segment's would all be gathered at once.
                x = max(operands, key=new.flow.fed.__contains__)
                names.maps[1][x] = new.through(new.gate(copies.awaited[segment], user), x)
            new.repeat(instruction, names, user)
        return user.renamed(copies.names)

    for instruction in program.instructions:
        if instruction in users and not flowing.isdisjoint(instruction.outputs):
            if any(x in dropped for x in instruction.inputs):
                instruction = repeat_for(instruction)
            if not isinstance(instruction.op, ops.Accumulate):
                for x in instruction.inputs:
                    frontier.pop(x, None)
                frontier.update(dict.fromkeys(instruction.outputs))
        new.append(instruction)
    result = new.finish()
    is_unchanged = len(result.instructions) == len(program.instructions)
    if is_unchanged and (program.written or program.has_gradients):
        message = (
            "recompute has no effect: repeating work would not lower this model's peak. It needs "
            "several layers, whose gradients are computed outside of any mtf.while_loop."
        )
        warnings.warn(message, LayoutWarning, stacklevel=2)
    return result


def _segments(
    live: Sequence[Instruction], backward: Sequence[Instruction], flow: Flow, pipelined: bool
) -> tuple[dict[Value, int], dict[Value, int], set[Value]]:
    """Each activation's segment, the stage of each dropped value, and the gradients proper.

    If several micro-batches wait in a `pipelined` stage, it is one segment, so that only its
    inputs wait. None waits in the last stage.
    """
    saved = {x for instruction in backward for x in instruction.inputs}
    forward = collections.defaultdict(list)
    for instruction in needed(live, saved):
        x = instruction.outputs[0]
        if x in flow.fed and x not in flow.backward:
            forward[instruction.place].append(instruction)
    segments: dict[Value, int] = {}
    dropped: dict[Value, int] = {}
    last: set[Value] = set()
    for stage, own in forward.items():
        is_last = stage == max(forward)
        cuts = [] if pipelined and not is_last else choose_cuts(own, saved)
        numbers = {x: bisect.bisect_left(cuts, i) for i, y in enumerate(own) for x in y.outputs}
        kept = {x for y in own for x in y.inputs if numbers.get(x) != numbers[y.outputs[0]]}
        # The gradient reaches the very last segment at once.
        last.update(x for x in numbers if is_last and numbers[x] == len(cuts))
        repeatable = (x for y in own if is_repeatable(y) for x in y.outputs)
        dropped.update((x, stage) for x in repeatable if x not in kept and x not in last)
        segments.update(numbers)
    return segments, dropped, _follow_gradient(backward, last, dropped)


def _follow_gradient(
    backward: Sequence[Instruction], last: set[Value], dropped: dict[Value, int]
) -> set[Value]:
    """Returns what the gradient flows through.

    A derivative of activations alone, such as 1 - y * y, would run early and wait in memory, so it
    joins `dropped`. But a comparison with a maximum must see the first numbers, to the last bit.
    """
    flowing: set[Value] = set()
    for instruction in backward:
        inputs, stage = instruction.inputs, instruction.place
        if reads_from_memory(instruction) and flowing.isdisjoint(inputs):
            continue
        if not is_repeatable(instruction) or any(x in flowing or x in last for x in inputs):
            flowing.update(instruction.outputs)
        elif any(dropped.get(x) == stage for x in inputs):
            dropped.update(dict.fromkeys(instruction.outputs, stage))
    return flowing


def choose_cuts(forward: Sequence[Instruction], saved: Container[Value]) -> list[int]:
    """The positions after which segments end.

    They keep small the peak: all that crosses the cuts, and the `saved` values of one segment.
    """
    last_uses = {x: i for i, instruction in enumerate(forward) for x in instruction.inputs}
    changes, sizes = [0] * len(forward), [0] * len(forward)
    for i, instruction in enumerate(forward):
        for x in instruction.outputs if is_repeatable(instruction) else ():
            changes[i] += x.bytes
            changes[last_uses.get(x, i)] -= x.bytes
            sizes[i] += x.bytes * (x in saved)
    crossing, filled = list(itertools.accumulate(changes)), list(itertools.accumulate(sizes))

    def peak(cuts: Sequence[int]) -> int:
        ends = [0, *(filled[cut] for cut in cuts), filled[-1]]
        return sum(crossing[cut] for cut in cuts) + max(b - a for a, b in itertools.pairwise(ends))

    budgets = (filled[-1] * 0.8**i for i in range(24))
    return min((_cuts_within(budget, filled, crossing) for budget in budgets), key=peak)


def _cuts_within(budget: float, filled: Sequence[int], crossing: Sequence[int]) -> list[int]:
    """Ends each segment where the least crosses, once it holds between half the budget and all."""
    cuts, base = [], 0
    while filled[-1] - base > budget:
        low = bisect.bisect_left(filled, base + budget / 2)
        high = bisect.bisect_right(filled, max(base + budget, filled[low]))
        cut = min(reversed(range(low, high)), key=crossing.__getitem__)
        if filled[cut] == filled[-1]:
            break
        cuts.append(cut)
        base = filled[cut]
    return cuts
