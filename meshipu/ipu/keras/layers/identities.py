"""Layers that hand on their inputs, and tell the compiler something about them."""

from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu.keras._classes import registered
from meshipu.ipu.ops.cross_replica_ops import assume_equal_across_replicas
from meshipu.ipu.ops.pipelining_ops import recomputation_checkpoint


class _Identity(tf.keras.layers.Layer):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_masking = True


@registered
class RecomputationCheckpoint(_Identity):
    """With recomputation on, a pipeline's backward pass starts again from here."""

    def call(self, inputs: Any) -> Any:
        return inputs if tf.executing_eagerly() else recomputation_checkpoint(inputs)


@registered
class AssumeEqualAcrossReplicas(_Identity):
    """`cross_replica_ops.assume_equal_across_replicas`."""

    def __init__(self, inplace: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.inplace = inplace

    def call(self, inputs: Any) -> Any:
        return assume_equal_across_replicas(inputs, self.inplace)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"inplace": self.inplace}
