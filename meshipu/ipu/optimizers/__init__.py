"""Wrappers that change how an optimizer gets its gradients. They nest in any order."""

from meshipu.ipu.gradient_accumulation import GradientAccumulationReductionMethod
from meshipu.ipu.optimizers.cross_replica_optimizer import CrossReplicaOptimizer
from meshipu.ipu.optimizers.gradient_accumulation_optimizer import (
    CrossReplicaGradientAccumulationOptimizer,
    CrossReplicaGradientAccumulationOptimizerV2,
    GradientAccumulationOptimizer,
    GradientAccumulationOptimizerV2,
)
from meshipu.ipu.optimizers.ipu_optimizer import IpuOptimizer
from meshipu.ipu.optimizers.map_gradient_optimizer import MapGradientOptimizer
from meshipu.ipu.optimizers.sharded_optimizer import ShardedOptimizer

__all__ = [
    "CrossReplicaGradientAccumulationOptimizer",
    "CrossReplicaGradientAccumulationOptimizerV2",
    "CrossReplicaOptimizer",
    "GradientAccumulationOptimizer",
    "GradientAccumulationOptimizerV2",
    "GradientAccumulationReductionMethod",
    "IpuOptimizer",
    "MapGradientOptimizer",
    "ShardedOptimizer",
]
