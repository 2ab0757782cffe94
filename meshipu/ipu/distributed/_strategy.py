"""What the strategies for several processes come to when there is one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.compat.internals.one_worker import OneWorker
from meshipu.errors import UserError
from meshipu.ipu._core import system
from meshipu.ipu._tracing import binding, tracing
from meshipu.ipu.ops import cross_replica_ops

IPU = "/device:IPU:0"


class OneWorkerStrategy(tf.distribute.Strategy):
    """`scope` places variables, and `run` calls a function under the IPU device's scope.

    Args:
        ipu_device: The device.
        variables_on_host: Whether variables stay on the CPU.
        joins_replicas: Whether a reduction inside a program, such as an optimizer's sum of its
            gradients, spans the device's replicas.
    """

    def __init__(self, ipu_device: str, variables_on_host: bool, joins_replicas: bool) -> None:
        if tf.executing_eagerly():
            raise UserError(
                f"{type(self).__name__} builds a graph, but eager execution is on. With one "
                "process, ipu_strategy.IPUStrategy does the same eagerly."
            )
        if system.ordinal_of(ipu_device) is None:
            raise UserError(f"{ipu_device!r} is not an IPU device, such as {IPU!r}.")

        def reduce(op: Any, value: Any) -> Any:
            if not (joins_replicas and tracing.inside_program()):
                return value
            if op == tf.distribute.ReduceOp.SUM:
                return cross_replica_ops.cross_replica_sum(value)
            return cross_replica_ops.cross_replica_mean(value)

        home = "/device:CPU:0" if variables_on_host else ipu_device
        super().__init__(OneWorker(self, ipu_device, home, reduce))

    def scope(self) -> Any:
        binding.watch(tf.get_default_graph())
        return super().scope()

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Any = None,
    ) -> Any:
        """Calls `fn` as it is. TensorFlow's own `run` would hand it to AutoGraph."""
        with self.scope():
            return self.extended.call_for_each_replica(fn, tuple(args), kwargs)

    experimental_run_v2 = run
