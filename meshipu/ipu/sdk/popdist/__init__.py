"""What poprun tells an instance. There is no poprun, so this is the only one, with one replica."""

from collections.abc import Callable, Collection
from typing import Any

from meshipu.ipu import distributed

getNumInstances = getNumLocalReplicas = getNumTotalReplicas = distributed.size
getInstanceIndex = getLocalInstanceIndex = getReplicaIndexOffset = distributed.rank
init = synchronize = distributed.init


def isPopdistEnvSet() -> bool:
    """False: poprun did not start this process."""
    return distributed.size() > 1


def getNumIpusPerReplica() -> int:
    """1, as it is whenever poprun has not said otherwise."""
    return 1


def execute_on_instances(
    instances: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Calls `function` if this instance, 0, is among `instances`."""
    return function(*args, **kwargs) if getInstanceIndex() in instances else None
