"""Rough costs of a layout, from the whole program alone.

Deriving a local program takes as long as building the model. A sketch takes microseconds, since it
adds up all tensors that have the same dimensions. It only decides which layouts are derived.
"""

import collections
import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from meshipu.cost.clock import Clock
from meshipu.cost.hardware import Hardware, quietest_first
from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.layout import Layout
from meshipu.ir.program import descendants
from meshipu.ir.types import BATCH, Dim, Symbol, Value, volume

_SUMS = ops.Contract | ops.Convolve | ops.Lookup | ops.Reduce | ops.SegmentSum
# Fusion spares about this many element-wise instructions a trip to memory, for each that takes one.
_FUSED = 3

Dimensions = frozenset[Dim]
Totals = dict[Dimensions, float]
# A kind of collective, the dimensions whose axes it runs over, and those of its tensor.
Move = tuple[type[ops.Collective], Dimensions, Dimensions]


def _no_totals() -> Totals:
    return collections.defaultdict(float)


class Costs(NamedTuple):
    """Seconds and bytes of one device, if it did the work of all stages on the whole batch.

    Attributes:
        products: The time of matrix products and convolutions. No step is shorter.
        examples: The time of all other work on examples, with its collectives.
        repeated: The time that each micro-batch takes, however small it is.
        gradients: The time to sum gradients over the replicas.
        update: The optimizer's time.
        saved: The activations that wait for the backward pass.
    """

    products: float
    examples: float
    repeated: float
    gradients: float
    update: float
    weights: float
    optimizer: float
    saved: float
    stages: int
    replicas: int


class Sketch:
    """The totals of a training step, for each set of dimensions.

    Args:
        program: Whole instructions.
        slots: The optimizer's variables.
    """

    def __init__(self, program: Sequence[Instruction], slots: Container[Symbol]) -> None:
        self._totals: dict[Any, Totals] = collections.defaultdict(_no_totals)
        self._moves: dict[Move, list[int]] = {}  # How many there are, and their bytes.
        self._kernels = 0
        self._narrowed: tuple[frozenset[str], Any] | None = None
        backward = descendants(program, lambda x: x.origin.phase == Phase.BACKWARD)
        saved: set[Value] = set()
        for instruction in program:
            op, values = instruction.op, instruction.values
            dims = frozenset(dim for x in values for dim in x.dims)
            on_examples = any(dim.name == BATCH for dim in dims)
            self._kernels += on_examples
            if isinstance(op, ops.Read):
                is_slot = op.variables[0] in slots
                self._count("optimizer" if is_slot else "weights", instruction.outputs)
            elif operations := instruction.flops:
                self._totals["products" if isinstance(op, ops.Contract) else "convolutions"][
                    dims
                ] += operations
                self._count("examples", values)
            elif not isinstance(op, ops.Rename | ops.Reshape):
                self._count("examples" if on_examples else "update", values, 1 / _FUSED)
            if on_examples and instruction.outputs[0] in backward:
                saved.update(x for x in instruction.inputs if x not in backward)
            self._note_moves(instruction, dims)
        self._count("saved", [x for x in saved if any(dim.name == BATCH for dim in x.dims)])

    def _count(self, what: str, values: Sequence[Value], share: float = 1) -> None:
        for x in values:
            self._totals[what][frozenset(x.dims)] += share * x.bytes

    def _note_moves(self, instruction: Instruction, dims: Dimensions) -> None:
        """A split dimension that an instruction sums over, or drops otherwise, costs a transfer."""
        op, result = instruction.op, instruction.outputs[0]
        if isinstance(op, ops.Write) or not (lost := dims.difference(result.dims)):
            return
        sums = isinstance(op, _SUMS)
        how, x = (ops.AllReduce, result) if sums else (ops.AllGather, instruction.inputs[0])
        entry = self._moves.setdefault((how, lost, frozenset(x.dims)), [0, 0])
        entry[:] = entry[0] + 1, entry[1] + x.bytes

    def importance(self) -> dict[str, float]:
        """How much of the products, and of the weights, splitting each dimension would divide."""
        shares: dict[str, float] = collections.defaultdict(float)
        for what in ("products", "convolutions", "weights", "examples"):
            total = sum(self._totals[what].values())
            for dims, amount in self._totals[what].items():
                for dim in dims:
                    shares[dim.name] += amount / (total or 1)
        return shares

    def _narrow(self, names: Container[str]) -> tuple[dict[str, Totals], list[tuple]]:
        """The totals, told apart only by dimensions with these names."""

        def kept(dims: Dimensions) -> Dimensions:
            return frozenset(dim for dim in dims if dim.name in names)

        totals: dict[str, Totals] = collections.defaultdict(_no_totals)
        for what, table in self._totals.items():
            for dims, amount in table.items():
                totals[what][kept(dims)] += amount
        moves: dict[Move, list[int]] = collections.defaultdict(lambda: [0, 0])
        for (how, lost, dims), (count, size) in self._moves.items():
            entry = moves[how, kept(lost), kept(dims)]
            entry[:] = entry[0] + count, entry[1] + size
        return totals, [(*key, *entry) for key, entry in moves.items() if key[1]]

    def costs(self, layout: Layout, hardware: Hardware) -> Costs:
        mesh, axes = layout.mesh, layout.splits
        if self._narrowed is None or self._narrowed[0] != axes.keys():
            self._narrowed = frozenset(axes), self._narrow(axes)
        totals, moves = self._narrowed[1]
        shares: dict[Dimensions, float] = {}

        def share(dims: Dimensions) -> float:
            if dims not in shares:
                local = math.prod(-(-dim.size // mesh.count(axes[dim.name])) for dim in dims)
                shares[dims] = local / max(volume(dims), 1)
            return shares[dims]

        def total(what: str) -> float:
            return sum(amount * share(dims) for dims, amount in totals[what].items())

        sent: dict[str, float] = collections.defaultdict(float)
        for _, lost, dims, _, size in moves:
            for axis in (axis for dim in lost for axis in axes[dim.name]):
                sent[axis] += size * share(dims)
        clock = Clock(hardware, quietest_first(layout, sent))
        weights, examples = total("weights"), clock.memory(total("examples"))
        repeated, gradients = clock.latency(self._kernels) + clock.memory(5 * weights), 0.0
        for how, lost, dims, count, size in moves:
            over = list({axis for dim in lost for axis in axes[dim.name]})
            seconds = clock.collective(how, over, size * share(dims), count=0)
            if any(dim.name == BATCH for dim in lost):
                gradients += seconds
            else:
                examples += seconds
                repeated += clock.collective(how, over, 0, count) + clock.latency(0, calls=count)
        if mesh.stages > 1:
            repeated += clock.send(0, 2 * mesh.stages)
        return Costs(
            products=clock.arithmetic(total("products"), ops.Contract)
            + clock.arithmetic(total("convolutions"), ops.Convolve),
            examples=examples,
            repeated=repeated,
            gradients=gradients,
            update=clock.memory(total("update")),
            weights=weights,
            optimizer=total("optimizer"),
            saved=total("saved"),
            stages=mesh.stages,
            replicas=mesh.count(layout.axes_of(BATCH)),
        )
