"""A traced program, and the questions that translation asks about its ops."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals import control_flow, graphs
from meshipu.compat.internals.tags import attribute, forward_op
from meshipu.ipu._core import indices, system, tags
from meshipu.ipu._core.markers import Pipeline, Region, meaning_of, region_of, waits_of, walk
from meshipu.runtime.functions import Tensor

# The ops that use a variable without changing it.
READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VarIsInitializedOp", "VariableShape"}
)
FUNCTIONAL = control_flow.BRANCHES | control_flow.LOOPS | control_flow.CALLS


@dataclass(eq=False)
class Program:
    """One call of `ipu_compiler.compile`.

    Attributes:
        region: The template's ops.
        start: Has the control dependencies that surrounded the call.
        results: The tensors that the user's function returned.
        effects: The ops that it returned.
        outputs: The identities that stand for the results outside, and one for the program's end.
        first_iteration: See `tracing.compile_program`.
        keys: Each replica's random key, if whoever runs the program supplies them.
    """

    region: Region
    start: Any
    results: Sequence[Tensor]
    effects: Sequence[Any]
    outputs: Sequence[Tensor]
    first_iteration: Tensor = None
    keys: Tensor = None

    @cached_property
    def ops(self) -> list[Any]:
        """The ops that run."""
        return needed_ops([*self.results, *self.effects], self.region)

    @property
    def ordinal(self) -> int | None:
        """The n of the `/device:IPU:n` that the program is placed on."""
        ordinals = (system.ordinal_of(op.device) for op in (*self.ops, self.start))
        return next((ordinal for ordinal in ordinals if ordinal is not None), None)

    @property
    def shards(self) -> int:
        """One more than the highest shard in use."""
        used = [0]
        for op in walk(self.ops):
            meaning = meaning_of(op)
            used += meaning.shards if isinstance(meaning, Pipeline) else tags.shards_of(op) or ()
        return max(used) + 1


def needed_ops(roots: Iterable[Any], region: Container[Any]) -> list[Any]:
    """The ops of `region` that some tensors and ops depend on, in program order."""
    found: set[Any] = set()
    pending = [root if isinstance(root, tf.Operation) else root.op for root in roots]
    while pending:
        op = pending.pop()
        if op not in found and is_made_in(op, region):
            found.add(op)
            pending += sources(op)
    # Taking a loop's gradient gives the loop new inputs, which are younger than it is.
    ordered: dict[Any, None] = {}
    pending = sorted(found, key=graphs.serial_number, reverse=True)
    while pending:
        missing = [op for op in sources(pending[-1]) if op in found and op not in ordered]
        if missing:
            pending += missing
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def own_ops(ops: Sequence[Any]) -> list[Any]:
    """Leaves out the ops inside loops and pipelines, for which their markers stand."""
    regions = list(filter(None, map(region_of, ops)))
    return [op for op in ops if not any(op in region for region in regions)]


def sources(op: Any) -> list[Any]:
    return [*(x.op for x in op.inputs), *waits_of(op)]


def awaited_by(op: Any) -> list[Any]:
    """An op's control inputs, less those by which an optimizer holds an op's gradients together.

    That keeps an update from racing a read, which program order does here. It would also compute
    gradients that nothing uses, such as that of a model's input.
    """
    forward = forward_op(op) if op.type == "NoOp" else None
    return [
        x
        for x in waits_of(op)
        if forward is None or forward_op(x) is not forward or graphs.is_stateful(x) or not x.outputs
    ]


def is_made_in(op: Any, region: Container[Any]) -> bool:
    return op in region and not _stays_outside(op)


def _stays_outside(op: Any) -> bool:
    """Whether `op` is something to feed, or a resource. There is one of it for all replicas."""
    if op.type == "PlaceholderWithDefault":
        return op.inputs[0].op.type == "Const" and not op.graph.building_function
    if op.graph.building_function and op.type.startswith("Anonymous"):
        return False  # It makes a new resource each time, such as an iterator.
    makes_resource = any(x.dtype == tf.resource or graphs.is_reference(x) for x in op.outputs)
    return op.type == "Placeholder" or (makes_resource and not op.inputs)


def must_be_opened(op: Any) -> bool:
    """Whether the engine has to see inside one of TensorFlow's own loops, branches or calls.

    One that only computes, on one shard, runs as it is. A call's variables may be on any shard, and
    `jit_compile` means the IPU's compiler.
    """
    takes_resource = any(x.dtype == tf.resource for x in op.inputs)
    if op.type in control_flow.CALLS and (takes_resource or attribute(op, "_XlaMustCompile")):
        return True
    own = tags.shards_of(op)
    return any(
        (graphs.is_stateful(inner) and inner.type not in READS and inner.type not in FUNCTIONAL)
        or tags.shards_of(inner) not in (None, own)
        or (inner.type == "OneHot" and indices.bounds_of(inner))
        for inner in walk([op])
    )
