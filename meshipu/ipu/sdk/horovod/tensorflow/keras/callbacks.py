"""The callbacks that keep Horovod's processes in step. The only process always is."""

import tensorflow as tf

from meshipu.ipu import distributed
from meshipu.ipu.keras._classes import refused


class BroadcastGlobalVariablesCallback(tf.keras.callbacks.Callback):
    """The variables are the root's already."""

    def __init__(self, root_rank: int, device: str = "") -> None:
        super().__init__()
        distributed.check_root(root_rank)


class MetricAverageCallback(tf.keras.callbacks.Callback):
    """The logs are the mean over all processes already."""

    def __init__(self, device: str = "") -> None:
        super().__init__()
        distributed.init()


LearningRateScheduleCallback, LearningRateWarmupCallback = (
    refused(name, "Install Horovod, or use keras.callbacks.LearningRateScheduler.")
    for name in ("LearningRateScheduleCallback", "LearningRateWarmupCallback")
)
