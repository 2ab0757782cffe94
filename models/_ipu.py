"""What the example IPU models share."""

from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import ipu


def spread(optimizer: tf.train.Optimizer, params: Mapping[str, Any]) -> tf.train.Optimizer:
    """Makes `optimizer` apply the mean gradient of a step's replicas and micro-batches."""
    if params.get("replicas", 1) > 1:
        optimizer = ipu.optimizers.CrossReplicaOptimizer(optimizer)
    if params.get("micro_batches", 1) > 1:
        optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(
            optimizer, params["micro_batches"], reduction_method="mean"
        )
    return optimizer
