"""`horovod.tensorflow` for one process, whose values are already those of the whole job."""

import enum
from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError
from meshipu.ipu import distributed
from meshipu.ipu.distributed import (
    Adasum,
    Average,
    Sum,
    allgather,
    broadcast,
    init,
    local_rank,
    local_size,
    rank,
    shutdown,
    size,
)

__all__ = [
    "Adasum",
    "Average",
    "BroadcastGlobalVariablesHook",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Sum",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]

Compression = enum.Enum("Compression", "none fp16")
# These say how tensors travel between processes.
_TRANSPORT = frozenset(
    "compression device_dense device_sparse groups name num_groups sparse_as_dense".split()
)


def allreduce(tensor: Any, average: bool | None = None, *, op: Any = None, **options: Any) -> Any:
    _check("allreduce", options)
    return distributed.allreduce(tensor, op)


def DistributedOptimizer(
    optimizer: Any, *, op: Any = Average, backward_passes_per_step: int = 1, **options: Any
) -> Any:
    """`optimizer` itself."""
    _check("DistributedOptimizer", options)
    if backward_passes_per_step != 1:
        raise UserError(
            "backward_passes_per_step needs Horovod itself. Install it, or wrap the optimizer in "
            "ipu.optimizers.GradientAccumulationOptimizerV2."
        )
    return optimizer


def DistributedGradientTape(gradtape: Any, *, op: Any = Average, **options: Any) -> Any:
    """`gradtape` itself."""
    _check("DistributedGradientTape", options)
    return gradtape


def broadcast_variables(variables: Iterable[Any], root_rank: int) -> Any:
    return broadcast_global_variables(root_rank)


def broadcast_global_variables(root_rank: int) -> Any:
    """An op with nothing to do, since the variables are the root's."""
    distributed.check_root(root_rank)
    return tf.no_op()


def broadcast_object(obj: Any, root_rank: int = 0, session: Any = None, name: Any = None) -> Any:
    distributed.check_root(root_rank)
    return obj


def allgather_object(obj: Any, session: Any = None, name: Any = None) -> list[Any]:
    return [obj] * size()


class BroadcastGlobalVariablesHook(tf.train.SessionRunHook):
    """`broadcast_global_variables`, as a hook."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        distributed.check_root(root_rank)


def _check(who: str, options: Iterable[str]) -> None:
    init()
    if others := sorted(set(options) - _TRANSPORT):
        raise UserError(f"{who} takes {', '.join(others)} only where Horovod itself is installed.")
