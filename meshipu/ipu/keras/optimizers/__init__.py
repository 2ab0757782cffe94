"""The optimizers of `ipu.keras`, `keras.ipu` and `ipu_tensorflow_addons.keras`."""

from meshipu.ipu.keras._classes import refused
from meshipu.ipu.keras.optimizers.adam import AdamIpuOptimizer, LAMBIpuOptimizer
from meshipu.ipu.keras.optimizers.base import IpuOptimizerBase
from meshipu.ipu.keras.optimizers.sgd import SGDIpuOptimizer
from meshipu.ipu.keras.optimizers.wrappers import (
    CrossReplicaOptimizer,
    GradientAccumulationOptimizer,
    IpuOptimizer,
    MapGradientOptimizerInvertedChaining,
)

__all__ = [
    "AdamIpuOptimizer",
    "CrossReplicaOptimizer",
    "GradientAccumulationOptimizer",
    "IpuOptimizer",
    "IpuOptimizerBase",
    "LAMBIpuOptimizer",
    "MapGradientOptimizerInvertedChaining",
    "SGDIpuOptimizer",
]

_SCALING = "For a loss scale that adapts, use keras.mixed_precision.LossScaleOptimizer(optimizer)."

ALSGradientAccumulationOptimizer = refused("ALSGradientAccumulationOptimizer", _SCALING)
ALSOptimizer = refused("ALSOptimizer", _SCALING)
ALSOptimizerAdam = refused("ALSOptimizerAdam", _SCALING)
ALSOptimizerRMSProp = refused("ALSOptimizerRMSProp", _SCALING)
ALSOptimizerSGD = refused("ALSOptimizerSGD", _SCALING)
AutomaticLossScalingOptimizer = refused("AutomaticLossScalingOptimizer", _SCALING)
MapGradientOptimizer = refused(
    "MapGradientOptimizer", "Keras's is called MapGradientOptimizerInvertedChaining."
)
