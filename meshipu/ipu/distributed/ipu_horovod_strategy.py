"""The strategy for a Horovod job, which here has one process."""

from meshipu.ipu.distributed._strategy import IPU, OneWorkerStrategy

__all__ = ["IPUHorovodStrategy", "IPUHorovodStrategyV1"]


class IPUHorovodStrategy(OneWorkerStrategy):
    """Its reductions span processes and not replicas, so those need a `CrossReplicaOptimizer`."""

    def __init__(self, ipu_device: str = IPU, variables_on_host: bool = False) -> None:
        super().__init__(ipu_device, variables_on_host, joins_replicas=False)


IPUHorovodStrategyV1 = IPUHorovodStrategy
