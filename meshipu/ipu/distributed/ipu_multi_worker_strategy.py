"""The strategy for a TensorFlow cluster, which here has one worker."""

from typing import Any

from meshipu.errors import UserError
from meshipu.ipu.distributed._strategy import IPU, OneWorkerStrategy

__all__ = ["IPUMultiWorkerStrategy", "IPUMultiWorkerStrategyV1"]


class IPUMultiWorkerStrategy(OneWorkerStrategy):
    """Its reductions span workers and not replicas, so those need a `CrossReplicaOptimizer`."""

    def __init__(
        self, cluster_resolver: Any, ipu_device: str = IPU, variables_on_host: bool = False
    ) -> None:
        cluster = cluster_resolver.cluster_spec()
        tasks = {job: cluster.num_tasks(job) for job in cluster.jobs if job != "evaluator"}
        if sum(tasks.values()) > 1:
            raise UserError(
                f"IPUMultiWorkerStrategy runs one worker here, but the cluster has {tasks}. Start "
                "one process, and give it the IPUs of all replicas with auto_select_ipus."
            )
        super().__init__(ipu_device, variables_on_host, joins_replicas=False)
        self._cluster_resolver = cluster_resolver

    @property
    def cluster_resolver(self) -> Any:
        return self._cluster_resolver


IPUMultiWorkerStrategyV1 = IPUMultiWorkerStrategy
