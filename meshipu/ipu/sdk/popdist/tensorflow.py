"""Fits an IPU configuration to the instance."""

from typing import Any

from meshipu.errors import check_count
from meshipu.ipu import distributed, utils
from meshipu.ipu.config import IPUConfig


def set_ipu_config(config: Any, ipus_per_replica: int, configure_device: bool = True) -> Any:
    """Selects the IPUs of the instance's one replica, in either kind of configuration."""
    distributed.init()
    check_count("ipus_per_replica", ipus_per_replica)
    if configure_device and isinstance(config, IPUConfig):
        config.auto_select_ipus = ipus_per_replica
    elif configure_device:
        utils.auto_select_ipus(config, ipus_per_replica)
    return config
