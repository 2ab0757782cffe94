"""Adds up all of a whole program's tensors that have the same dimensions.

A layout treats those alike. So however many layers a model repeats, its totals are a short table.
"""

import bisect
import collections
from collections.abc import Container, Iterable, Sequence

from meshipu.cost.candidates import Role
from meshipu.ir import ops
from meshipu.ir.elementwise import Fn
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.layout import Layout, Mesh
from meshipu.ir.program import descendants
from meshipu.ir.types import BATCH, Dim, Dims, Symbol, Value
from meshipu.passes.memory.rematerialization import choose_cuts
from meshipu.passes.partition.sharing import ranked

_SUMS = ops.Contract | ops.Convolve | ops.Lookup | ops.Reduce | ops.SegmentSum
_RENAMING = ops.Rename | ops.Reshape
_ADD, _CAST = ops.Map(Fn.ADD), ops.Map(Fn.CAST)
# Fusion spares about this many element-wise instructions a trip to memory, for each that takes one.
_FUSED = 3

Dimensions = frozenset[Dim]


class Totals:
    """The totals of a training step, for each set of dimensions.

    Args:
        program: Whole instructions.
        slots: The optimizer's variables.
        is_xla: That back end has faster 16-bit products, and collectives that work in tiers.

    Attributes:
        amounts: Operations or bytes, by what they are for and by their dimensions.
        sums: Each result of sums, with the dimensions of its terms. This and the next two may cost
            a transfer, and give how many there are and their bytes.
        uses: Each operand, with the dimensions of its larger users.
        changes: The dimensions before and after whatever else drops one, and whether it renames.
        kernels: How many instructions work on examples.
        weights: How many variables are not the optimizer's.
        segments: Into how many parts recomputation cuts the forward pass.
        stored: The names of the variables' dimensions.
        claims: All names, in the order of their claim to a shared axis.
        implying: The instructions from which further rules may follow.
    """

    def __init__(
        self, program: Sequence[Instruction], slots: Container[Symbol], is_xla: bool
    ) -> None:
        self.is_xla, self.kernels, self.weights = is_xla, 0, 0
        self.amounts: dict[tuple[str, Dimensions], float] = collections.defaultdict(float)
        self.sums: dict[tuple[Dimensions, frozenset[Dimensions]], list[int]] = {}
        self.uses: dict[tuple[Dimensions, frozenset[Dimensions]], list[int]] = {}
        self.changes: dict[tuple[bool, Dims, Dims], list[int]] = {}
        users: dict[Value, list[Instruction]] = collections.defaultdict(list)
        for instruction in program:
            for x in instruction.inputs:
                users[x].append(instruction)
        dims = {x: frozenset(dim for y in x.values for dim in y.dims) for x in program}
        reads = (x.output for x in program if isinstance(x.op, ops.Read))
        self.stored = {dim.name for x in reads for dim in x.dims} - {BATCH}
        self._scores = {frozenset(x.output.dims) for x in program if self._makes_scores(x)}
        self.segments = 1
        self._narrow = {x for y in program for x in y.values if x.dtype.bytes == 2}
        self._narrow |= {x.output for x in program if x.op == _CAST and x.inputs[0] in self._narrow}
        for instruction in program:
            self._note_work(instruction, dims[instruction], users, slots)
        self._note_activations([x for x in program if self._has_examples(dims[x])], program)
        self._note_moves(dims, users)

        names = {dim.name: ["all"] for own in set(dims.values()) for dim in own}
        self.claims = list(ranked(Layout(Mesh((("all", 2),))).with_splits(names), program).splits)
        implying = (x for x in program if isinstance(x.op, ops.Read | ops.Rename))
        self.implying = list({tuple(y.dims for y in x.values): x for x in implying}.values())

    def _count(self, what: str, values: Iterable[Value], share: float = 1) -> None:
        for x in values:
            dims = frozenset(x.dims)
            self.amounts[f"{what} scores" if dims in self._scores else what, dims] += (
                share * x.bytes
            )

    def _has_examples(self, dims: Iterable[Dim]) -> bool:
        """A model may rename its batch, so this asks for a dimension that no variable has."""
        return any(dim.name not in self.stored for dim in dims)

    def _makes_scores(self, instruction: Instruction) -> bool:
        """Whether it is a product of activations that is larger than they are."""
        return isinstance(instruction.op, ops.Contract) and all(
            self._has_examples(x.dims)
            and x.size < instruction.output.size
            and instruction.origin.phase == Phase.FORWARD
            for x in instruction.inputs
        )

    def _note_work(
        self,
        instruction: Instruction,
        dims: Dimensions,
        users: dict[Value, list[Instruction]],
        slots: Container[Symbol],
    ) -> None:
        op, on_examples = instruction.op, self._has_examples(dims)
        self.kernels += on_examples
        if isinstance(op, ops.Read) and op.variables[0] in slots:
            self._count("optimizer", instruction.outputs)
        elif isinstance(op, ops.Read):
            self.weights += 1
            self._count("weights", instruction.outputs)
            # A weight is narrowed before it travels.
            forms = [x.output for x in users[instruction.output] if x.op == _CAST]
            self._count("travelling", [min([instruction.output, *forms], key=lambda x: x.bytes)])
        elif operations := instruction.flops:
            kind = "products" if isinstance(op, ops.Contract) else "convolutions"
            if self.is_xla and all(x in self._narrow for x in instruction.inputs):
                kind = f"narrow {kind}"
            has_scores = any(frozenset(x.dims) in self._scores for x in instruction.values)
            self.amounts[f"{kind} scores" if has_scores else kind, dims] += operations
            self._count("examples", instruction.values)
        elif not isinstance(op, _RENAMING):
            self._count("examples" if on_examples else "update", instruction.values, 1 / _FUSED)

    def _note_activations(self, work: list[Instruction], program: Sequence[Instruction]) -> None:
        """What recomputation keeps follows from the cuts that the pass itself would choose."""
        backward = descendants(program, lambda x: x.origin.phase == Phase.BACKWARD)
        forward = [x for x in work if x.outputs[0] not in backward]
        if not forward:
            return
        wanted = {x for y in work if y.outputs[0] in backward for x in y.inputs}
        cuts = choose_cuts(forward, wanted)
        numbers = {x: bisect.bisect_left(cuts, i) for i, y in enumerate(forward) for x in y.outputs}
        saved = [x for x in numbers if x in wanted and self._has_examples(x.dims)]
        crossing = {x for y in forward for x in y.inputs if numbers.get(x) != numbers[y.outputs[0]]}
        kept = [x for x in numbers if x in crossing]
        self._count("saved", saved)
        self.segments = len(cuts) + 1
        self._count("kept", kept)
        self._count("passed", kept, 1 / max(len(cuts), 1))
        others = [x for x in numbers if frozenset(x.dims) not in self._scores]
        self._count("largest", sorted(others, key=lambda x: x.bytes)[-1:])

    def _note_moves(
        self, dims: dict[Instruction, Dimensions], users: dict[Value, list[Instruction]]
    ) -> None:
        sums: dict[Value, set[Dimensions]] = collections.defaultdict(set)
        sizes: dict[Value, int] = {}
        for instruction, own in dims.items():
            op, x = instruction.op, instruction.outputs[0]
            if isinstance(op, _SUMS):
                # Partial sums that are only added and rounded travel as one.
                size = x.bytes
                while len(after := users[x]) == 1 and after[0].op in (_ADD, _CAST):
                    if set(after[0].output.dims) != set(x.dims):
                        break
                    x = after[0].output
                    size = min(size, x.bytes)
                sums[x].add(own)
                sizes[x] = size
            elif not isinstance(op, ops.Write) and not own.issubset(x.dims):
                source = instruction.inputs[0]
                tally(self.changes, (isinstance(op, _RENAMING), source.dims, x.dims), source.bytes)
            if not op.is_source and not isinstance(op, ops.Iota):
                others = frozenset(dims[y] for y in users[instruction.outputs[0]] if _meets(y))
                result = instruction.outputs[0]
                if any(len(other) > len(result.dims) for other in others):
                    tally(self.uses, (frozenset(result.dims), others), result.bytes)
        for x, own_sums in sums.items():
            tally(self.sums, (frozenset(x.dims), frozenset(own_sums)), sizes[x])

    def importance(self) -> dict[str, float]:
        """How much of the products, and of the weights, splitting each dimension would divide."""
        shares: dict[str, float] = collections.defaultdict(float)
        for kind in ("products", "convolutions", "weights", "examples"):
            own: dict[Dimensions, float] = collections.defaultdict(float)
            for (what, dims), amount in self.amounts.items():
                own[dims] += amount * (kind in what.split())
            total = sum(own.values())
            for dims, amount in own.items():
                for dim in dims:
                    shares[dim.name] += amount / (total or 1)
        return shares

    @property
    def replicas(self) -> Role:
        """The batch, and the other names that it takes where it is absent, as among experts."""
        renamed = {
            new.name
            for renames, before, after in self.changes
            if renames and len(before) == len(after)
            for old, new in zip(before, after)
            if old.name == BATCH and old.size == new.size and not new.name.startswith("_")
        }
        shapes = ({dim.name for dim in dims} for _, dims in self.amounts)
        beside = {name for names in shapes if BATCH in names for name in names}
        return (BATCH, *sorted(renamed - beside - self.stored))

    def splits_each(self, role: Role) -> bool:
        """Whether each dimension gets the axis in some tensor."""
        present = {
            frozenset(dim.name for dim in dims).intersection(role) for _, dims in self.amounts
        }
        return {min(names, key=self.claims.index) for names in present if names} == set(role)


def _meets(instruction: Instruction) -> bool:
    """Whether its operands are placed together."""
    return isinstance(instruction.op, _SUMS | ops.Map)


def tally(table: dict, key: tuple, size: float, count: float = 1) -> None:
    entry = table.setdefault(key, [0, 0])
    entry[:] = entry[0] + count, entry[1] + size
