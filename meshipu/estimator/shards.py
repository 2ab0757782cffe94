"""Runs a data-parallel TPU program as its shards would: each on its own part of the batch.

One replica on the whole batch steps alike only if the loss is a plain mean. So the model function
is built for the first shard, its ops are copied for the others, and `cross_replica_sum` adds them.
"""

import functools
import operator
import re
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import graphs

# As on a TPU, what the first shard writes by itself, such as a moving mean, is what is kept.
_WRITES = re.compile(r"Assign|(Resource)?(Sparse)?Apply|(Resource)?Scatter(?!Nd$)")


class Shards:
    """The shards of one training graph.

    Args:
        count: How many there are.
        batch: The features and labels of all of them.
        axes: For each tensor of `batch`, the axis along which to cut it; None to give it whole.
        stacked: Instead, each tensor has a first axis with an entry for each shard.

    Attributes:
        first: The first shard's part of `batch`.
    """

    def __init__(self, count: int, batch: Any, axes: Any, stacked: bool) -> None:
        self._count = count
        self._sums: list[tuple[tf.Operation, Sequence[Sequence[int]]]] = []
        flat = tf.nest.flatten(batch)
        self._parts = [self._cut(x, axis, stacked) for x, axis in zip(flat, tf.nest.flatten(axes))]
        self.first = tf.nest.pack_sequence_as(batch, [parts[0] for parts in self._parts])

    def sum(self, x: Any, group_assignment: Any = None, name: str | None = None) -> tf.Tensor:
        """Stands for `cross_replica_sum`. It adds nothing until `join` is called."""
        groups = [range(self._count)] if group_assignment is None else group_assignment

        @tf.custom_gradient
        def total(x: tf.Tensor) -> Any:
            marker = tf.identity(x, name)
            self._sums.append((marker.op, groups))
            return marker, lambda gradient: self.sum(gradient, groups)

        return total(tf.convert_to_tensor(x))

    def join(self, wanted: Sequence[tf.Tensor]) -> list[list[tf.Tensor]]:
        """Builds the other shards. Returns, for each of `wanted`, its value on every shard."""
        sums = [op.outputs[0] for op, _ in self._sums]
        fed = [parts for parts in self._parts if isinstance(parts[0], tf.Tensor)]
        ops = _own_ops([*sums, *wanted], {parts[0].op for parts in fed})
        shards = [[*sums, *wanted]]
        for shard in range(1, self._count):
            swaps = {parts[0].name: parts[shard] for parts in fed}
            shards.append(graphs.copy_ops(ops, swaps, shards[0], f"shard_{shard}"))
        each = [list(values) for values in zip(*shards)]
        for (_, groups), markers in zip(self._sums, each):
            for group in ([markers[shard].op for shard in group] for group in groups):
                total = functools.reduce(operator.add, (marker.inputs[0] for marker in group))
                for marker in group:
                    graphs.replace_input(marker, 0, total)
        return each[len(sums) :]

    def _cut(self, x: Any, axis: int | None, stacked: bool) -> list[Any]:
        if not isinstance(x, tf.Tensor):
            return [x] * self._count
        if stacked or axis is None or x.shape.rank == 0:
            parts = tf.unstack(x, self._count) if stacked else [x] * self._count
        else:
            parts = tf.split(x, self._count, axis)
        return [tf.identity(part) for part in parts]


def _own_ops(roots: Sequence[tf.Tensor], inputs: Collection[tf.Operation]) -> list[tf.Operation]:
    """The ops behind `roots` that each shard runs for itself."""
    own, pending = set(), [x.op for x in roots]
    while pending:
        op = pending.pop()
        is_source = not (op.inputs or op.control_inputs)
        is_state = op.type in ("VarHandleOp", "VariableV2") or _WRITES.match(op.type)
        if not (op in own or op in inputs or is_source or is_state):
            own.add(op)
            pending += [*(x.op for x in op.inputs), *op.control_inputs]
    return sorted(own, key=graphs.serial_number)
