"""`horovod.tensorflow.keras` for one process."""

from meshipu.ipu.sdk.horovod.tensorflow import *  # noqa: F403
from meshipu.ipu.sdk.horovod.tensorflow.keras import callbacks as callbacks
