"""One host call of an IPU estimator: what its loop is built from, and what comes out of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.control_flow import inner_graphs
from meshipu.errors import UserError
from meshipu.ipu._core import markers, tags
from meshipu.ipu._estimation.supply import Supply

_WRITES = ("AssignAddVariableOp", "AssignSubVariableOp", "AssignVariableOp")


@dataclass(frozen=True)
class Call:
    """What the loop of one mode is built from.

    Attributes:
        first_step: The global step when the host call starts.
    """

    supply: Supply
    first_step: tf.Tensor
    mode: str
    params: Any
    config: Any


class Results:
    """Arranges what each iteration of a host call has enqueued.

    Attributes:
        raw: The outfeed's nest, whose tensors are `[iterations, (replicas,) ...]`.
        batches: How many of those entries, over all replicas, are for the input's own batches.
    """

    def __init__(self, raw: Any, replicas: int, batches: tf.Tensor) -> None:
        self.raw, self._replicas, self.batches = raw, replicas, batches

    def rows(self, x: tf.Tensor) -> tf.Tensor:
        """A row for each of the input's own batches, in its order."""
        if self._replicas > 1:
            shape = tf.shape(x)
            x = tf.reshape(x, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))
        return x[: self.batches]

    def stacked(self, x: tf.Tensor) -> tf.Tensor:
        """`[iterations, (replicas,) ...]`. If some replica went without, `[batches, 1, ...]`."""
        rows = self.rows(x)
        if self._replicas == 1:
            return rows
        width = tf.where(tf.equal(self.batches % self._replicas, 0), self._replicas, 1)
        return tf.reshape(rows, tf.concat([[self.batches // width, width], tf.shape(rows)[1:]], 0))

    def means(self, x: tf.Tensor) -> tf.Tensor:
        """The mean of each row, in float32."""
        rows = tf.cast(self.rows(x), tf.float32)
        return tf.reduce_mean(tf.reshape(rows, [self.batches, -1]), 1)


@dataclass(frozen=True)
class Loop:
    """A traced loop.

    Attributes:
        program: Runs it.
        outfeed: Holds an entry for each iteration afterwards.
        finish: Builds the host's side. Returns some of `losses` (one for each batch), `loss` (if
            it is not their mean), and an EstimatorSpec's other fields.
    """

    program: Any
    outfeed: Any
    finish: Callable[[Results], dict[str, Any]]
    hooks: Sequence[tf.train.SessionRunHook] = ()
    scaffold: tf.train.Scaffold | None = None


def shards_used(ops: Sequence[tf.Operation]) -> int:
    return 1 + max((max(tags.shards_of(op) or [0]) for op in markers.walk(ops)), default=0)


def take_summaries(kind: str | None = None) -> list[tf.Tensor]:
    """Takes the program's summaries, of one op type or all, out of the host's collection."""
    summaries = tf.get_collection_ref(tf.GraphKeys.SUMMARIES)
    taken = [x for x in summaries if tags.is_ipu(x.op) and kind in (None, x.op.type)]
    # What a branch computes exists only in there.
    taken = [x for x in taken if not x.graph.building_function]
    summaries[:] = [x for x in summaries if not any(x is other for other in taken)]
    return taken


def refuse_step_writes(ops: Sequence[tf.Operation]) -> None:
    if _writes(ops, tf.train.get_global_step().handle):
        raise UserError(
            "Illegal increment of the `global_step` variable in the `model_fn`: the estimator "
            "advances it after each host call. Do not pass global_step to minimize or "
            "apply_gradients."
        )


def _writes(ops: Sequence[tf.Operation], handle: tf.Tensor) -> bool:
    for op in ops:
        if any(x is handle for x in op.inputs):
            if op.type in _WRITES:
                return True
            for graph in inner_graphs(op):
                # A function's parameters are the op's last inputs.
                inner = [b for a, b in zip(op.inputs[::-1], graph.inputs[::-1]) if a is handle]
                if any(_writes(graph.get_operations(), each) for each in inner):
                    return True
    return False
