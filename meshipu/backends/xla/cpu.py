"""Forms of some instructions that XLA runs faster on a CPU, with the same results.

Its quick product takes the left matrix as it lies, but never transposed, and repacks the right one.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax import Array, lax
from jax import numpy as jnp

from meshipu.backends.xla.kernels import EXACT, cast, emit_kernel, padding_of
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction
from meshipu.ir.types import DType, Value, among, entries, without

# With fewer entries than this in its larger operand, no form is slow.
_LARGE = 2**14
# With at most this many rows, repacking the right matrix takes longer than multiplying it.
_THIN = 32
# A filter with at most this many entries for each output channel is best applied as a matrix.
_NARROW = 32
# Copying a larger tensor into a bucket takes longer than meeting once more.
_BUCKETED_BYTES = 2**19


class Forms:
    """Emits the instructions that have a faster form.

    Given the body of a loop, and the values from outside it, it transposes once the weights that
    the loop's thin products use.
    """

    def __init__(self, body: Iterable[Instruction], outer: Mapping[Value, Any]) -> None:
        self._turned: dict[tuple[Value, int], Array] = {}
        for instruction in body:
            if (inner := _inner(instruction)) and _is_thin(instruction):
                weight = instruction.inputs[1]
                if weight in outer and _sums_first(instruction, weight):
                    self._turned[weight, inner] = _transposed(outer[weight].reshape(inner, -1))

    def emit(self, instruction: Instruction, *operands: Array) -> Array | None:
        """None if the usual form is as good."""
        op, y = instruction.op, None
        if isinstance(op, ops.Contract) and instruction.inputs[0].dtype.bytes == 2:
            # XLA has no kernel for some such products, and says so only when it runs them.
            dtype = instruction.output.dtype
            y = emit_kernel(instruction, op, *(cast(x, dtype) for x in operands))
        elif inner := _inner(instruction):
            y = self._product(instruction, inner, *operands)
        elif isinstance(op, ops.Convolve) and op.computes != ops.Role.IMAGE:
            y = _convolution(instruction, op, *operands)
        return y if y is None else y.reshape(instruction.output.shape)

    def _product(self, instruction: Instruction, inner: int, *operands: Array) -> Array | None:
        (left, right), (a, b) = instruction.inputs, operands
        if _sums_first(instruction, left):
            if not _sums_first(instruction, right):
                return None
            # As in a weight's gradient. One side is transposed first, whichever moves less.
            a, b = a.reshape(inner, -1), b.reshape(inner, -1)
            if a.size <= b.size + instruction.output.size:
                return _dot(_transposed(a), b)
            return _transposed(_dot(_transposed(b), a))
        turned = self._turned.get((right, inner))
        turned = turned if _sums_first(instruction, right) else b.reshape(-1, inner)
        if turned is None or not _is_thin(instruction):
            return None
        return _transposed(_dot(turned, _transposed(a.reshape(-1, inner))))


def in_buckets(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Holds small all-reduces back until one is needed, and then merges it with those like it.

    A CPU computes nothing while it waits, and for other devices XLA merges them itself.
    """
    buckets: dict[Hashable, list[Instruction]] = {}
    kinds: dict[Value, Hashable] = {}
    for instruction in instructions:
        for kind in dict.fromkeys(kinds[x] for x in instruction.inputs if x in kinds):
            for member in buckets[kind]:
                del kinds[member.output]
            yield _merged(buckets.pop(kind))
        if _is_small_sum(instruction):
            kinds[instruction.output] = kind = instruction.op, instruction.output.dtype
            buckets.setdefault(kind, []).append(instruction)
        else:
            yield instruction
    yield from map(_merged, buckets.values())


def _merged(bucket: Sequence[Instruction]) -> Instruction:
    inputs, outputs = zip(*(x.values for x in bucket))
    return bucket[0].beside(bucket[0].op, inputs, outputs)


def _is_small_sum(x: Instruction) -> bool:
    is_sum = isinstance(x.op, ops.AllReduce) and x.op.joins_bucket and len(x.inputs) == 1
    return is_sum and x.output.bytes <= _BUCKETED_BYTES


def _inner(instruction: Instruction) -> int:
    """The length of the sums, for a large product of two float32 matrices. Otherwise 0."""
    if not (isinstance(instruction.op, ops.Contract) and _is_large_float32(instruction)):
        return 0
    left, right, result = (x.dims for x in instruction.values)
    summed = without(left, result)
    return entries(summed) if summed and among(right, left) == summed else 0


def _is_large_float32(instruction: Instruction) -> bool:
    is_large = max(x.size for x in instruction.inputs) >= _LARGE
    return is_large and all(x.dtype == DType.FLOAT32 for x in instruction.values)


def _sums_first(instruction: Instruction, x: Value) -> bool:
    return x.dims[-1] in instruction.output.dims


def _is_thin(instruction: Instruction) -> bool:
    left = instruction.inputs[0]
    return not _sums_first(instruction, left) and left.size <= _THIN * _inner(instruction)


def _convolution(instruction: Instruction, op: ops.Convolve, *operands: Array) -> Array | None:
    """With few channels, as in a first layer, it is a product with the image's shifted copies."""
    image, kernel, response = op.computes.sorted(instruction.values)
    depth, rank = math.prod(kernel.shape[:-1]), len(op.strides)
    if depth > _NARROW or not _is_large_float32(instruction):
        return None
    x, other = operands[0].reshape(-1, *image.shape[-rank - 1 :]), operands[1]
    edges = [(*pair, 0) for pair in [(0, 0), *padding_of(instruction, op), (0, 0)]]
    x, counts, copies = lax.pad(x, x.dtype.type(0), edges), response.shape[-rank - 1 : -1], []
    for *tap, channel in itertools.product(*map(range, kernel.shape[:-1])):
        ends = (start + (n - 1) * step + 1 for start, n, step in zip(tap, counts, op.strides))
        corners = [0, *tap, channel], [len(x), *ends, channel + 1]
        copies.append(lax.slice(x, *corners, [1, *op.strides, 1]).ravel())
    rows = lax.optimization_barrier(jnp.stack(copies))
    if op.computes == ops.Role.FILTER:
        return _dot(rows, other.reshape(-1, kernel.shape[-1]))
    return _dot(_transposed(rows), other.reshape(depth, -1))


def _dot(a: Array, b: Array) -> Array:
    return lax.dot(a, b, precision=EXACT)


def _transposed(x: Array) -> Array:
    """Alone, since whatever XLA fused with it would go through memory in strides too."""
    return lax.optimization_barrier(lax.optimization_barrier(x).T)
