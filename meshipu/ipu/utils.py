"""The older way to configure IPUs, their random streams, and the profiling names."""

import operator
from collections.abc import Sequence
from typing import Any

from meshipu.errors import UserError
from meshipu.ipu._core import system
from meshipu.ipu.config import (
    DeviceConnectionType,
    ExecutionProfileType,
    IPUConfig,
    IpuOptions,
    MergeRemoteBuffersBehaviour,
    SchedulingAlgorithm,
    SelectionOrder,
    configure_ipu_system,
)

__all__ = [
    "DeviceConnectionType",
    "ExecutionProfileType",
    "IPUConfig",
    "MergeRemoteBuffersBehaviour",
    "SchedulingAlgorithm",
    "SelectionOrder",
    "auto_select_ipus",
    "configure_ipu_system",
    "create_ipu_config",
    "extract_all_strings_from_event_trace",
    "extract_compile_reports",
    "extract_execute_reports",
    "get_num_of_ipus_in_device",
    "move_variable_initialization_to_cpu",
    "reset_ipu_seed",
    "running_on_ipu_model",
    "select_ipus",
    "set_compilation_options",
    "set_convolution_options",
    "set_floating_point_behaviour_options",
    "set_gcl_options",
    "set_io_tile_options",
    "set_ipu_connection_type",
    "set_ipu_model_options",
    "set_matmul_options",
    "set_norm_options",
    "set_optimization_options",
    "set_pooling_options",
    "set_recomputation_options",
    "set_report_options",
    "set_serialization_options",
]


def create_ipu_config(*hardware_options: Any, **named_hardware_options: Any) -> IpuOptions:
    """Returns options for the functions below. Every argument is about hardware or its reports."""
    return IpuOptions()


def auto_select_ipus(opts: IpuOptions, num_ipus: int | Sequence[int]) -> IpuOptions:
    """Makes one device out of `num_ipus` IPUs, or one for each entry of a list."""
    _without_devices(opts).auto_select_ipus = num_ipus
    return opts


def select_ipus(opts: IpuOptions, indices: Sequence[int]) -> IpuOptions:
    """Makes a device of one IPU for each hardware id."""
    _without_devices(opts).select_ipus = indices
    return opts


def set_recomputation_options(
    opts: IpuOptions, allow_recompute: bool = True, allow_stateful_recompute: bool | None = None
) -> IpuOptions:
    """Lets pipelines recompute activations. Random ops then repeat their numbers."""
    _config_of(opts).allow_recompute = bool(allow_recompute)
    return opts


def set_norm_options(
    opts: IpuOptions,
    use_stable_statistics: bool = False,
    experimental_distributed_batch_norm_replica_group_size: int = 1,
) -> IpuOptions:
    """Statistics are always stable. A group size above 1 is refused when `opts` is applied."""
    size = experimental_distributed_batch_norm_replica_group_size
    _config_of(opts).norms.experimental.distributed_batch_norm_replica_group_size = size
    return opts


def _set_hardware_options(opts: IpuOptions, *options: Any, **named_options: Any) -> IpuOptions:
    """Returns `opts` as it is: these options only tune the hardware."""
    _config_of(opts)
    return opts


set_compilation_options = _set_hardware_options
set_convolution_options = _set_hardware_options
set_floating_point_behaviour_options = _set_hardware_options
set_gcl_options = _set_hardware_options
set_io_tile_options = _set_hardware_options
set_ipu_connection_type = _set_hardware_options
set_ipu_model_options = _set_hardware_options
set_matmul_options = _set_hardware_options
set_optimization_options = _set_hardware_options
set_pooling_options = _set_hardware_options
set_report_options = _set_hardware_options
set_serialization_options = _set_hardware_options


def reset_ipu_seed(
    seed: int,
    device: str = "/device:IPU:0",
    cpu_device: str = "cpu",
    experimental_identical_replicas: bool = False,
) -> None:
    """Restarts a device's random stream at once, also for programs that have already run."""
    system.restart_stream(operator.index(seed), _ordinal(device), experimental_identical_replicas)


def get_num_of_ipus_in_device(ipu_device: str, device: str = "cpu") -> int:
    return len(system.current().span(_ordinal(ipu_device)))


def running_on_ipu_model() -> bool:
    """False: programs ask in order to leave out replication, which works here."""
    return False


def move_variable_initialization_to_cpu(graph: Any = None) -> None:
    """Does nothing, since initial values take no memory from a program here."""


def extract_all_strings_from_event_trace(events: Sequence[bytes]) -> str:
    """Empty, like the trace: only the hardware's compiler makes events."""
    return ""


def extract_compile_reports(events: Sequence[bytes]) -> list[tuple[str, str]]:
    return []


def extract_execute_reports(events: Sequence[bytes]) -> list[tuple[str, str]]:
    return []


def _config_of(opts: IpuOptions) -> IPUConfig:
    if not isinstance(opts, IpuOptions):
        raise TypeError(
            "`opts` must be an IpuOptions instance, from create_ipu_config(), but it is a "
            f"{type(opts).__name__}. The options of an IPUConfig are set as attributes."
        )
    return opts.config


def _without_devices(opts: IpuOptions) -> IPUConfig:
    config = _config_of(opts)
    if config.auto_select_ipus != [] or config.select_ipus != []:
        raise UserError("IPU devices have already been configured in these options.")
    return config


def _ordinal(device: str) -> int:
    ordinal = system.ordinal_of(device)
    if ordinal is None:
        raise UserError(f"{device!r} is not an IPU device, such as '/device:IPU:0'.")
    return ordinal
