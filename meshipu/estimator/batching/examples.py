"""Finds a model's batch dimension, and whether the model keeps its examples apart."""

import math
from collections.abc import Iterable
from typing import Any

from meshipu.compat.internals.estimator import imported_tensor, shifted_dimension
from meshipu.estimator.batching.inputs import tensors_in
from meshipu.named import mtf
from meshipu.named.operations import Cumsum, WithGradient
from meshipu.runtime.host_ops import ancestors


class Examples:
    """How a batch of `size` examples, imported from `inputs`, flows through an mtf graph."""

    def __init__(self, graph: Any, inputs: Any, size: int) -> None:
        self._size = size
        self._names: set[str] = set()
        self._mixed: set[Any] = set()
        sources = {x.op for x in tensors_in(inputs)}
        # The tensors that hold a row for each example, and the dimension that counts them.
        self._rows: dict[Any, Any] = {}
        for op in graph.operations:
            if isinstance(op, mtf.ImportOperation):
                if not sources.isdisjoint(ancestors([imported_tensor(op)])):
                    self._add_import(op.outputs[0])
                continue
            batch = {self._rows[x] for x in op.inputs if x in self._rows}
            if len(batch) > 1 or not self._mixed.isdisjoint(op.inputs):
                self._mixed.update([op, *op.outputs])
            elif batch and _keeps_apart(op, *batch):
                self._rows.update(dict.fromkeys(op.outputs, *batch))
            elif batch:
                self._mixed.update([op, *op.outputs])

    def axis(self, x: Any) -> int | None:
        """Returns the position of the batch dimension in `x`, if it has one."""
        for axis, dimension in enumerate(x.shape.dims):
            if dimension.name in self._names and dimension.size == self._size:
                return axis
        return None

    def leads(self, x: Any) -> bool:
        """Whether the first dimension of `x` has the batch's size, under whatever name."""
        return x.shape.to_integer_list[:1] == [self._size]

    def apart(self, results: Iterable[Any]) -> bool:
        """Whether no result, a tensor or an assignment, combines values of two examples.

        In doubt the answer is no, which only costs time.
        """
        return self._mixed.isdisjoint(results)

    def _add_import(self, x: Any) -> None:
        if self.leads(x):
            self._rows[x] = x.shape.dims[0]
            self._names.add(x.shape.dims[0].name)
        else:
            self._mixed.add(x)


def _keeps_apart(op: Any, batch: Any) -> bool:
    if not op.outputs or any(batch not in x.shape.dims for x in op.outputs):
        return False
    if isinstance(op, mtf.ReshapeOperation):
        return _before(op.inputs[0], batch) == _before(op.outputs[0], batch)
    if isinstance(op, mtf.ShiftOperation):
        return shifted_dimension(op) != batch
    if isinstance(op, Cumsum):
        return op.dim != batch
    # Every operation calls all its dimensions splittable until it says otherwise, as stock ones do.
    stock = type(op).__module__ == mtf.Operation.__module__
    trusted = stock or isinstance(op, mtf.SlicewiseOperation | WithGradient)
    loops = isinstance(op, mtf.WhileLoopOperation)
    return trusted and not loops and batch.name not in op.unsplittable_dims


def _before(x: Any, dimension: Any) -> int:
    return math.prod(x.shape.to_integer_list[: x.shape.dims.index(dimension)])
