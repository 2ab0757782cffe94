"""What the strategies for several processes come to when there is one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.ipu import distributed, scopes
from meshipu.ipu.eager.ipu_strategy import IPUExtended, IPUStrategy

IPU = "/device:IPU:0"


class OneWorkerStrategy(IPUStrategy):
    """An `IPUStrategy` that, in a graph, leaves it to the user's function to compile a program.

    Args:
        ipu_device: The device.
        variables_on_host: Whether a graph's variables stay on the CPU.
        joins_replicas: Whether a reduction inside a program, such as an optimizer's sum of its
            gradients, spans the device's replicas.
        **options: Those of `IPUStrategy`.
    """

    def __init__(
        self, ipu_device: str, variables_on_host: bool, joins_replicas: bool, **options: Any
    ) -> None:
        distributed.init()
        self._on_host, self._joins_replicas = variables_on_host, joins_replicas
        super().__init__(ipu_device, **options)

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Any = None,
    ) -> Any:
        if tf.executing_eagerly_outside_functions():
            return super().run(fn, args, kwargs, options)
        with scopes.ipu_scope(self._ipu_device):
            return self._on_replica(fn, *args, **kwargs or {})

    def _extend(self, ipu_device: str, cpu_device: str) -> IPUExtended:
        return _OneWorker(self, ipu_device, cpu_device)


class _OneWorker(IPUExtended):
    def _create_variable(self, next_creator: Callable[..., Any], **options: Any) -> Any:
        def create(**own: Any) -> Any:
            with tf.device(self._cpu_device if self._container_strategy()._on_host else ""):
                return next_creator(**own | {"use_resource": True})

        return super()._create_variable(create, **options)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        if not self._container_strategy()._joins_replicas:
            return value
        return super()._reduce_to(reduce_op, value, destinations, options)
