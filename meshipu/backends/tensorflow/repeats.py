"""Finds the work that replicas would only repeat: an optimizer's step on weights that all hold.

Devices that share memory take turns at it instead, and all use the result.
"""

from collections.abc import Sequence

from meshipu.ir import ops
from meshipu.ir.instruction import Instruction, Phase
from meshipu.ir.layout import Mesh
from meshipu.ir.types import Value

Axes = tuple[str, ...]


class Repeats:
    """Is shown a program's steps in order, and follows along which axes each value is the same."""

    def __init__(self, mesh: Mesh | None) -> None:
        sizes = mesh.of_one_stage.sizes if mesh else {}
        self._axes = tuple(axis for axis, size in sizes.items() if size > 1)
        self._same: dict[Value, Axes] = {}
        self._shared: dict[Instruction, Axes] = {}

    def shared_along(self, step: Instruction) -> Axes:
        """The axes along which the devices may leave `step` to one of them."""
        return self._shared.get(step, ())

    def add(self, step: Instruction) -> None:
        op = step.op
        for position, x in enumerate(step.outputs if self._axes else ()):
            if isinstance(op, ops.Coordinate):
                self._same[x] = tuple(axis for axis in self._axes if axis not in op.axes)
            elif isinstance(op, ops.Input | ops.Key | ops.Read):
                split = {axis for dim in x.dims for axis in dim.axes}
                self._same[x] = tuple(axis for axis in self._axes if axis not in split)
            elif isinstance(op, ops.AllGather | ops.AllReduce) and not op.group_size:
                before = self._common([step.inputs[position]])
                self._same[x] = tuple(a for a in self._axes if a in before or a in op.axes)
        if isinstance(op, ops.CheckRange):
            self._same[step.output] = self._common(step.inputs)
        elif isinstance(op, ops.Function) and all(member.op.is_pure for member in op.body):
            axes = self._common(step.inputs)
            self._same.update(dict.fromkeys(step.outputs, axes))
            others = [member for member in op.body if member.origin.phase != Phase.UPDATE]
            if len(others) < len(op.body) and not any(member.flops for member in others):
                self._shared[step] = axes

    def _common(self, values: Sequence[Value]) -> Axes:
        known = [self._same.get(x, ()) for x in values if x.literal is None]
        return tuple(axis for axis in self._axes if all(axis in axes for axes in known))
