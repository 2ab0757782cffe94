"""The ways in which one device can compute an instruction in parts."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from meshipu.plan.program import Dim, Instruction, Value, union
from meshipu.plan.rules.convolution import ROLES

ELEMENTWISE = frozenset({"arrange", "map"})


class Division(NamedTuple):
    """One dimension of an instruction, by its position in each operand and in the result.

    Every part needs the whole of an operand that has no position. If the result has none, it is
    the sum of the parts' results.
    """

    size: int
    operands: tuple[int | None, ...]
    result: int | None


def divisions(instruction: Instruction) -> list[Division]:
    """All dimensions along which the parts of `instruction` are independent."""
    finder = _FINDERS.get(instruction.kind)
    if finder is None or any(not x.static for x in instruction.inputs):
        return []
    return [division for division in finder(instruction) if division.size > 1]


def shares(size: int, count: int) -> list[int]:
    """The sizes of `count` parts that are as equal as can be."""
    return [size // count + (part < size % count) for part in range(count)]


def part_of(x: Value, position: int | None, size: int) -> Value:
    """A new value like `x`, with only `size` entries at `position`."""
    dims = (Dim(dim.name, size) if i == position else dim for i, dim in enumerate(x.dims))
    return Value(tuple(dims), x.dtype, x.partial)


def _by_name(instruction: Instruction) -> Iterator[Division]:
    values = (*instruction.inputs, instruction.output)
    for dim in union(*(x.dims for x in values)):
        *operands, result = (x.dims.index(dim) if dim in x.dims else None for x in values)
        if result is not None or instruction.attrs.get("how", "sum") == "sum":
            yield Division(dim.local, tuple(operands), result)


def _by_position(instruction: Instruction) -> Iterator[Division]:
    """For kinds that work along one position: the last, unless they say otherwise."""
    shape = instruction.output.shape
    for position, size in enumerate(shape):
        if position != instruction.attrs.get("position", len(shape) - 1):
            yield Division(size, (position,) * len(instruction.inputs), position)


def _reshape(instruction: Instruction) -> Iterator[Division]:
    def runs(shape: Sequence[int]) -> dict[tuple[int, int], int]:
        return {(math.prod(shape[:i]), size): i for i, size in enumerate(shape)}

    before, after = runs(instruction.inputs[0].shape), runs(instruction.output.shape)
    for run, position in before.items():
        if run in after:
            yield Division(run[1], (position,), after[run])


def _gather(instruction: Instruction) -> Iterator[Division]:
    position, batch = instruction.attrs["position"], instruction.attrs["batch"]
    for i, size in enumerate(instruction.inputs[1].shape):
        yield (
            Division(size, (i, i), i)
            if i < batch
            else Division(size, (None, i), i + position - batch)
        )


def _convolution(instruction: Instruction) -> Iterator[Division]:
    values, roles = (*instruction.inputs, instruction.output), ROLES[instruction.kind]
    image, kernel, response = (len(values[i].dims) - 1 for i in roles)
    batch = ((i, None, i) for i in range(image - len(instruction.attrs["strides"])))
    channels = [(image, kernel - 1, None), (None, kernel, response)]
    for positions in itertools.chain(batch, channels):
        by_value = dict(zip(roles, positions))
        size = next(values[i].shape[p] for i, p in by_value.items() if p is not None)
        yield Division(size, (by_value[0], by_value[1]), by_value[2])


_FINDERS = {
    **dict.fromkeys(("arrange", "contract", "map", "reduce"), _by_name),
    **dict.fromkeys(("cumsum", "top_k", "window"), _by_position),
    **dict.fromkeys(ROLES, _convolution),
    "gather": _gather,
    "reshape": _reshape,
}
