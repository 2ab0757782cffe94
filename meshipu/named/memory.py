"""Applies the options that save memory, and says so if one can save none."""

import warnings
from collections.abc import Sequence

from meshipu.errors import LayoutWarning
from meshipu.plan.gathering import gather_late
from meshipu.plan.layout import Layout
from meshipu.plan.partition import Partition
from meshipu.plan.passes import Pipelining
from meshipu.plan.program import Instruction, Value
from meshipu.plan.recomputation import recompute
from meshipu.plan.rules import partition
from meshipu.plan.staging import Outline, Staging
from meshipu.plan.state_sharding import ShardedState, replica_axes


def lay_out(
    program: Sequence[Instruction], layout: Layout, outline: Outline, options: Pipelining
) -> Partition:
    """Partitions a whole program, with the state sharded if the options say so."""
    if options.shard_state and replica_axes(layout):
        return ShardedState(program, layout, options.shard_state, outline.gradients)
    if options.shard_state:
        _warn(
            "shard_state has no effect: there are no replicas to share the state among. They are "
            "the devices along the axis that splits 'batch', as with the rule 'batch:replica'."
        )
    return partition(program, layout)


def defer(
    local: Partition,
    staging: Staging,
    written: Sequence[Value],
    outline: Outline,
    options: Pipelining,
) -> None:
    """Moves recomputed activations, and then gathered weights, to just before their uses."""
    program = local.instructions
    # Without assignments, there is no telling what will be fetched.
    wanted = written or [x for instruction in program for x in instruction.outputs]
    if options.recompute:
        before = len(program)
        program[:] = recompute(program, staging, wanted, pipelined=options.micro_batches > 1)
        if len(program) == before and (written or outline.gradients):
            _warn(
                "recompute has no effect: repeating work would not lower this model's peak. It "
                "needs several layers, whose gradients are computed outside of any mtf.while_loop."
            )
    if options.shard_state == "weights":
        program[:] = gather_late(program, staging, wanted, replica_axes(local.layout))


def _warn(message: str) -> None:
    warnings.warn(message, LayoutWarning, stacklevel=2)
