"""The parts of `tf.distribute` that a strategy for one worker, in graph mode, is built on."""

from collections.abc import Callable
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.distribute import one_device_strategy

# Takes a `tf.distribute.ReduceOp` and a value.
Reduce = Callable[[Any, Any], Any]


class OneWorker(one_device_strategy.OneDeviceExtended):
    """Computes on `device`, and makes resource variables on `variable_device`."""

    def __init__(self, strategy: Any, device: str, variable_device: str, reduce: Reduce) -> None:
        super().__init__(strategy, device)
        self._variable_device, self._reduce_with = variable_device, reduce

    def _create_variable(self, next_creator: Callable[..., Any], **kwargs: Any) -> Any:
        partner = kwargs.pop("colocate_with", None)
        with tf.device(self._variable_device) if partner is None else tf.colocate_with(partner):
            return next_creator(**kwargs | {"use_resource": True})

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        return self._reduce_with(reduce_op, value)

    def non_slot_devices(self, var_list: Any) -> Any:
        return min(var_list, key=lambda variable: variable.name)
