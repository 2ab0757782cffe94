"""Horovod's calls, for a job of one process. Its replicas are those of the IPU configuration."""

import enum
import importlib
import os
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.errors import UserError

__all__ = [
    "Adasum",
    "Average",
    "Sum",
    "allgather",
    "allreduce",
    "broadcast",
    "init",
    "local_rank",
    "local_size",
    "rank",
    "shutdown",
    "size",
]

ReduceOp = enum.Enum("ReduceOp", "Average Sum Adasum")
Average, Sum, Adasum = ReduceOp.Average, ReduceOp.Sum, ReduceOp.Adasum

# Where poprun, horovodrun, Open MPI and MPICH say how many processes they have started.
_COUNTS = ("POPDIST_NUM_INSTANCES", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_MODULES = ("ipu_horovod_strategy", "popdist_strategy")


def size() -> int:
    """1. Processes that a launcher started together would each train alone, so they are refused."""
    for name in _COUNTS:
        if os.environ.get(name, "1") not in ("", "1"):
            raise UserError(
                f"{name} is {os.environ[name]}, but an IPU program runs as one instance here. "
                "Start one process, and give it the IPUs of all replicas with auto_select_ipus."
            )
    return 1


def rank() -> int:
    return size() - 1


local_size, local_rank = size, rank


def init(comm: Any = None) -> None:
    """Checks that this is the only process."""
    size()


def shutdown() -> None:
    """One process has no connection to close."""


def allreduce(tensor: Any, op: ReduceOp | None = None) -> Any:
    """The mean or sum over processes, which is this one's value."""
    if not isinstance(op, ReduceOp | None):
        raise UserError(f"The op of an allreduce is Average, Sum or Adasum, not {op!r}.")
    return _own(tensor, "allreduce")


def allgather(tensor: Any, name: str | None = None) -> Any:
    """All processes' tensors, joined along the first axis."""
    return _own(tensor, name or "allgather")


def broadcast(tensor: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """The value that the process `root_rank` has."""
    check_root(root_rank)
    return _own(tensor, name or "broadcast")


def check_root(root_rank: int) -> None:
    if root_rank != rank():
        raise UserError(f"root_rank is {root_rank!r}, but the only process has the rank 0.")


def _own(tensor: Any, name: str) -> Any:
    size()
    return tf.identity(tensor, name)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
