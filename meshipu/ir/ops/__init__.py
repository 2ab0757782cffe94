"""The kinds of instruction. `AnyOp` lists them all, so mypy proves a `match` over it complete."""

from meshipu.ir.ops.arithmetic import (
    Accumulate,
    Contract,
    Convolve,
    Cumsum,
    Map,
    Reduce,
    Reduction,
    Role,
)
from meshipu.ir.ops.attention import Attending, Attention, AttentionDims, AttentionGradient
from meshipu.ir.ops.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    Exchange,
    ReduceScatter,
)
from meshipu.ir.ops.control import Cond, Function, Fused, Group, Loop, Pipeline, Tiled, Work
from meshipu.ir.ops.effects import After, Call, Foreign, Mode, Native, Print, Target, Write
from meshipu.ir.ops.indexing import CheckRange, Gather, Lookup, Overwrite, Scatter, SegmentSum, TopK
from meshipu.ir.ops.movement import Arrange, Copy, Rename, Reshape, Split, Window
from meshipu.ir.ops.sources import Coordinate, Input, Iota, Key, MicroBatch, Read

AnyCollective = AllGather | AllReduce | AllToAll | Exchange | ReduceScatter
# What one device computes from its own slices, with one result and no effect.
AnyKernel = (
    (Contract | Convolve | Cumsum | Iota | Map | Reduce)
    | (Gather | Overwrite | Scatter | TopK)
    | (Arrange | Reshape | Split | Window)
)
# What passes replace, so that no back end meets it.
AnyAbstract = Accumulate | Lookup | MicroBatch | Rename | SegmentSum
AnyOp = (
    (AnyAbstract | AnyCollective | AnyKernel)
    | (Attention | AttentionGradient)
    | (Coordinate | Input | Key | Read)
    | (After | Call | CheckRange | Foreign | Native | Print | Write)
    | (Cond | Function | Fused | Loop | Pipeline | Tiled)
)

__all__ = [
    "Accumulate",
    "After",
    "AllGather",
    "AllReduce",
    "AllToAll",
    "AnyAbstract",
    "AnyCollective",
    "AnyKernel",
    "AnyOp",
    "Arrange",
    "Attending",
    "Attention",
    "AttentionDims",
    "AttentionGradient",
    "Call",
    "CheckRange",
    "Collective",
    "Cond",
    "Contract",
    "Convolve",
    "Coordinate",
    "Copy",
    "Cumsum",
    "Exchange",
    "Foreign",
    "Function",
    "Fused",
    "Gather",
    "Group",
    "Input",
    "Iota",
    "Key",
    "Lookup",
    "Loop",
    "Map",
    "MicroBatch",
    "Mode",
    "Native",
    "Overwrite",
    "Pipeline",
    "Print",
    "Read",
    "Reduce",
    "ReduceScatter",
    "Reduction",
    "Rename",
    "Reshape",
    "Role",
    "Scatter",
    "SegmentSum",
    "Split",
    "Target",
    "Tiled",
    "TopK",
    "Window",
    "Work",
    "Write",
]
