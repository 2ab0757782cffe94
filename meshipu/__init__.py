"""Mesh TensorFlow models on current TensorFlow, with the same answer under every layout.

Importing this package changes nothing and loads no TensorFlow. Each name loads on first use.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from meshipu.errors import LayoutError, LayoutWarning, UserError

if TYPE_CHECKING:
    from meshipu import checkpoint, data, ipu, nn
    from meshipu.activation import activate
    from meshipu.checkpoint import CheckpointError, NonFiniteError
    from meshipu.cli.recipes import TrainingLoop, recipe
    from meshipu.cost.hardware import Hardware, Link
    from meshipu.estimator.check import check_layouts
    from meshipu.estimator.estimator import Estimator, run_config
    from meshipu.estimator.hooks import RestoreHook, SaverListener
    from meshipu.estimator.loop.pacing import Progress
    from meshipu.estimator.model import ModelOutput
    from meshipu.estimator.safe import SafeEstimator
    from meshipu.estimator.spec import model_fn
    from meshipu.marks import stage_boundary
    from meshipu.named import mtf
    from meshipu.named.corrections.indices import checked_indices
    from meshipu.named.loss_scale import LossScaleOptimizer
    from meshipu.named.lowering import Lowering
    from meshipu.named.mesh_impl import MeshImpl
    from meshipu.report.explaining import explain
    from meshipu.report.measuring import measure_hardware
    from meshipu.report.planning import plan_layouts
    from meshipu.runtime.devices import session_config

__version__ = "0.1.0"

__all__ = [
    "CheckpointError",
    "Estimator",
    "Hardware",
    "LayoutError",
    "LayoutWarning",
    "Link",
    "LossScaleOptimizer",
    "Lowering",
    "MeshImpl",
    "ModelOutput",
    "NonFiniteError",
    "Progress",
    "RestoreHook",
    "SafeEstimator",
    "SaverListener",
    "TrainingLoop",
    "UserError",
    "activate",
    "check_layouts",
    "checked_indices",
    "checkpoint",
    "data",
    "explain",
    "ipu",
    "measure_hardware",
    "model_fn",
    "mtf",
    "nn",
    "plan_layouts",
    "recipe",
    "run_config",
    "session_config",
    "stage_boundary",
]

_HOMES = {
    "CheckpointError": "meshipu.checkpoint",
    "Estimator": "meshipu.estimator.estimator",
    "Hardware": "meshipu.cost.hardware",
    "Link": "meshipu.cost.hardware",
    "LossScaleOptimizer": "meshipu.named.loss_scale",
    "Lowering": "meshipu.named.lowering",
    "MeshImpl": "meshipu.named.mesh_impl",
    "ModelOutput": "meshipu.estimator.model",
    "NonFiniteError": "meshipu.checkpoint",
    "Progress": "meshipu.estimator.loop.pacing",
    "RestoreHook": "meshipu.estimator.hooks",
    "SafeEstimator": "meshipu.estimator.safe",
    "SaverListener": "meshipu.estimator.hooks",
    "TrainingLoop": "meshipu.cli.recipes",
    "activate": "meshipu.activation",
    "check_layouts": "meshipu.estimator.check",
    "checked_indices": "meshipu.named.corrections.indices",
    "explain": "meshipu.report.explaining",
    "measure_hardware": "meshipu.report.measuring",
    "model_fn": "meshipu.estimator.spec",
    "mtf": "meshipu.named",
    "plan_layouts": "meshipu.report.planning",
    "recipe": "meshipu.cli.recipes",
    "run_config": "meshipu.estimator.estimator",
    "session_config": "meshipu.runtime.devices",
    "stage_boundary": "meshipu.marks",
}


def __getattr__(name: str) -> Any:
    if name in ("checkpoint", "data", "ipu", "nn"):
        value = importlib.import_module(f"meshipu.{name}")
    elif name in _HOMES:
        value = getattr(importlib.import_module(_HOMES[name]), name)
    else:
        raise AttributeError(f"module 'meshipu' has no attribute {name!r}")
    # Whichever name has brought `tf.estimator` back, it is corrected before a program can use it.
    if "tensorflow.compat.v1.estimator" in sys.modules:
        importlib.import_module("meshipu.estimator")
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
