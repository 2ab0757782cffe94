"""The strategy for the instances that poprun starts, of which there is one here."""

from meshipu.ipu.distributed._strategy import IPU, OneWorkerStrategy

__all__ = ["IPUMultiReplicaStrategy", "PopDistStrategy"]


class PopDistStrategy(OneWorkerStrategy):
    """Inside a program its reductions span the replicas, so an optimizer sums their gradients."""

    def __init__(
        self, ipu_device: str = IPU, add_ipu_cross_replica_reductions: bool = True, **options: bool
    ) -> None:
        super().__init__(ipu_device, False, add_ipu_cross_replica_reductions, **options)


IPUMultiReplicaStrategy = PopDistStrategy
