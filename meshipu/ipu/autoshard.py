"""Cuts a model that has already been built into shards that need about the same memory."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.graphs import colocated_with
from meshipu.compat.internals.tags import forward_op
from meshipu.errors import UserError
from meshipu.ipu import sharding
from meshipu.ipu._core import markers, tags
from meshipu.ipu._tracing import binding
from meshipu.passes.pipeline.cuts import balanced_cuts, sections_between

__all__ = ["automatic_sharding", "ipu_autoshard"]

_Op: TypeAlias = tf.Operation


@contextlib.contextmanager
def ipu_autoshard() -> Iterator[None]:
    """Marks the ops made inside as the forward pass, for when their names would mislead."""
    graph = tf.get_default_graph()
    start = len(graph.get_operations())
    yield
    for op in graph.get_operations()[start:]:
        graph.add_to_collection(sharding._IPU_AUTOSHARD, op)


def automatic_sharding(
    num_shards: int,
    input_ts: tf.Tensor,
    loss_ts: tf.Tensor,
    edge_filter: Callable[[tuple[str, str]], bool] | None = None,
    frozen_inference: bool = False,
) -> None:
    """Tags the IPU ops that exist, so call it after `minimize` and before the first run.

    The model is cut only where a single edge joins the input's side to the loss's. A shard costs
    the bytes of its weights, their slots, and the activations that gradients read.

    Args:
        num_shards: The input lands on shard 0, and the loss on the last.
        input_ts: The model's input, inside the program or as given to `compile`.
        loss_ts: Its loss or output, inside the program or as `compile` returned it.
        edge_filter: Returns True for the (source, destination) op names not to cut between.
        frozen_inference: Cuts all the edges that leave an op, and counts constants and outputs.
    """
    if num_shards < 1:
        raise UserError(f"num_shards must be at least 1, but it is {num_shards}.")
    for name, tensor in ("input_ts", input_ts), ("loss_ts", loss_ts):
        if not tf.is_symbolic_tensor(tensor):
            raise TypeError(f"{name} must be one tensor of the graph, but it is {tensor!r}.")
    loss = _inner(loss_ts).op
    ipu_ops = [op for op in loss.graph.get_operations() if tags.is_ipu(op)]
    if not ipu_ops:
        raise UserError("No ops placed on IPU device to shard. Build the model in an ipu_scope.")
    sources = _forward_pass(loss)

    def may_cut(source: _Op, destination: _Op) -> bool:
        return not (edge_filter and edge_filter((source.name, destination.name)))

    pieces = sections_between(sources, _entry(sources, input_ts), loss, may_cut, frozen_inference)
    if len(pieces) < num_shards:
        raise UserError(
            f"There are fewer subgraphs ({len(pieces)}) than available shards ({num_shards}). A "
            "skip connection or a shared weight rules out every cut that it spans. Use fewer "
            "shards, or place the ops with ipu_shard."
        )
    costs = _frozen_costs(sources) if frozen_inference else _training_costs(sources, loss.graph)
    groups = balanced_cuts([sum(costs[op] for op in piece) for piece in pieces], num_shards)
    for shard, group in enumerate(groups):
        for op in itertools.chain.from_iterable(pieces[index] for index in group):
            tags.set_shard(op, shard)
    _tag_the_rest(ipu_ops)


def _forward_pass(loss: _Op) -> dict[_Op, list[_Op]]:
    """The forward ops that the loss needs, in the graph's order, each with those that feed it."""
    marked = loss.graph.get_collection(sharding._IPU_AUTOSHARD)
    named = marked or filter(_is_forward, loss.graph.get_operations())
    # An infeed gives features and labels from one op, which would join the input to the loss.
    allowed = {op for op in named if not isinstance(markers.meaning_of(op), markers.Feed)}
    if loss not in allowed:
        where = "inside ipu_autoshard()" if marked else "by the forward pass, on an IPU device"
        raise UserError(f"loss_ts must be computed {where}, but {loss.name!r} is not.")
    sources: dict[_Op, list[_Op]] = {}
    pending = [loss]
    while pending:
        op = pending.pop()
        if op not in sources:
            feeders = dict.fromkeys(_inner(tensor).op for tensor in op.inputs)
            sources[op] = [feeder for feeder in feeders if feeder in allowed]
            pending += sources[op]
    return {op: sources[op] for op in loss.graph.get_operations() if op in sources}


def _is_forward(op: _Op) -> bool:
    if op.type in ("ReadVariableOp", "VarHandleOp"):  # TensorFlow often gives these no device.
        return True
    return tags.is_ipu(op) and not any(x in op.name.lower() for x in ("gradients/", "/update_"))


def _inner(tensor: tf.Tensor) -> tf.Tensor:
    """For a result of `compile` or of a loop, the tensor inside that it stands for."""
    loop = markers.meaning_of(tensor.op)
    if isinstance(loop, markers.Loop):
        return _inner(loop.states[tensor.value_index].next)
    for program in binding.watch(tensor.graph).programs:
        for output, result in zip(program.outputs, program.results):
            if output is tensor:
                return _inner(result)
    return tensor


def _origin(tensor: tf.Tensor) -> tf.Tensor:
    """Looks back through the ops that hand an argument to a program or a loop."""
    op = tensor.op
    hands_on = op.type == "Identity" or isinstance(markers.meaning_of(op), markers.Given)
    return _origin(op.inputs[0]) if hands_on and op.inputs else tensor


def _entry(sources: dict[_Op, list[_Op]], input_ts: tf.Tensor) -> _Op:
    """The input's op, or else the first forward op that it feeds."""
    if input_ts.op in sources:
        return input_ts.op
    for op in sources:
        if any(_origin(tensor) is _origin(input_ts) for tensor in op.inputs):
            return op
    raise UserError(f"The loss does not depend on input_ts, {input_ts.name!r}, through IPU ops.")


def _training_costs(sources: dict[_Op, list[_Op]], graph: tf.Graph) -> Counter[_Op]:
    costs: Counter[_Op] = Counter()
    trainable = {variable.op for variable in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)}
    for variable in graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES):
        # A slot is colocated with its weight.
        for owner in trainable & {variable.op, *colocated_with(variable.op)}:
            costs[owner] += _bytes(variable)
    for op in sources:
        if op.type != "ReadVariableOp":
            for output in op.outputs:
                if any(forward_op(reader) for reader in output.consumers()):
                    costs[op] += _bytes(output)
    return costs


def _frozen_costs(sources: dict[_Op, list[_Op]]) -> Counter[_Op]:
    return Counter({op: sum(map(_bytes, op.outputs)) for op in sources})


def _bytes(tensor: tf.Tensor | tf.Variable) -> int:
    """An unknown dimension counts as 1."""
    dtype = tensor.dtype.base_dtype
    if tensor.shape.rank is None or not (dtype.is_numeric or dtype.is_bool):
        return 0
    return dtype.size * math.prod(1 if n is None else n for n in tensor.shape.as_list())


def _tag_the_rest(ipu_ops: Sequence[_Op]) -> None:
    """Gives each other op the shard of a partner, or else of an input, or else of a consumer."""

    def inherit(op: _Op, relatives: Sequence[_Op]) -> None:
        shards = next(filter(None, map(tags.shards_of, relatives)), None)
        if shards and not sharding.has_attr(op, tags.ATTRIBUTE):
            tags.set_shard(op, shards[0])

    sharding.propagate_sharding(ipu_ops[0].graph)
    untagged = [op for op in ipu_ops if not sharding.has_attr(op, tags.ATTRIBUTE)]
    while untagged:
        for op in untagged:
            inherit(op, [*colocated_with(op), *(tensor.op for tensor in op.inputs)])
        for op in reversed(untagged):
            inherit(op, [reader for output in op.outputs for reader in output.consumers()])
        left = [op for op in untagged if not sharding.has_attr(op, tags.ATTRIBUTE)]
        if len(left) == len(untagged):
            break
        untagged = left
    for op in untagged:
        tags.set_shard(op, 0)
