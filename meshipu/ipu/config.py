"""Says how many IPUs each `/device:IPU:n` has. Options that tune the hardware are only accepted."""

import dataclasses
import enum
import logging
import numbers
from typing import Any

from meshipu.errors import UserError
from meshipu.ipu._core import system
from meshipu.ipu._option_tree import Option, OptionTree

__all__ = [
    "DeviceConnectionType",
    "ExecutionProfileType",
    "IPUConfig",
    "MergeRemoteBuffersBehaviour",
    "SchedulingAlgorithm",
    "SelectionOrder",
    "StochasticRoundingBehaviour",
    "configure_ipu_system",
    "reset_ipu_configuration",
]

DeviceConnectionType = enum.Enum("DeviceConnectionType", "ALWAYS ON_DEMAND PRE_COMPILE NEVER")
ExecutionProfileType = enum.Enum(
    "ExecutionProfileType", "NO_PROFILE DEVICE_PROFILE IPU_PROFILE TILE_PROFILE"
)
MergeRemoteBuffersBehaviour = enum.Enum(
    "MergeRemoteBuffersBehaviour", "NO_MERGING MERGE IF_BENEFICIAL"
)
SchedulingAlgorithm = enum.Enum(
    "SchedulingAlgorithm", "CHOOSE_BEST CLUSTERING POST_ORDER LOOK_AHEAD SHORTEST_PATH"
)
SelectionOrder = enum.Enum("SelectionOrder", "AUTO ZIGZAG SNAKE HOOF")


class StochasticRoundingBehaviour(enum.Enum):
    OFF = enum.auto()
    ON = enum.auto()
    REPLICA_IDENTICAL_ONLY = enum.auto()

    @staticmethod
    def from_bool(value: bool) -> "StochasticRoundingBehaviour":
        return StochasticRoundingBehaviour["ON" if value else "OFF"]


def _each(names: str, default: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), default)


_OPTIONS = {
    "auto_select_ipus": Option([], (int, list, tuple)),
    "select_ipus": Option([], (int, list, tuple)),
    "allow_recompute": False,
    "norms": {
        "experimental": {"distributed_batch_norm_replica_group_size": 1},
        "use_stable_statistics": False,
    },
    "experimental": {
        "multi_replica_distribution": _each("process_count process_index", 0),
        **_each("always_rearrange_copies_on_the_host enable_prng_stability", False),
        "enable_remote_buffer_embedding": False,
    },
    # Nothing reads the rest.
    "selection_order": SelectionOrder.AUTO,
    "serialization_output_folder": "",
    **_each("compilation_poplar_options gcl_poplar_options", {}),
    **_each("convolutions pooling slices", {"poplar_options": {}}),
    "matmuls": {"clear_pass_type": False, "poplar_options": {}},
    "device_connection": {
        "type": DeviceConnectionType.ALWAYS,
        "version": Option("", (str, int)),
        "enable_remote_buffers": False,
    },
    "floating_point_behaviour": {
        **_each("inv div0 oflo nanoo set_all", False),
        "esr": Option(StochasticRoundingBehaviour.OFF, (StochasticRoundingBehaviour, bool)),
    },
    "io_tiles": {
        "num_io_tiles": 0,
        "place_ops_on_io_tiles": False,
        "available_memory_proportion": 0.9,
    },
    "ipu_model": {"compile_ipu_code": True, "tiles_per_ipu": 0, "version": "ipu2"},
    "optimizations": {
        "math": {"fast": False, "dot_strength": True},
        "merge_remote_buffers": MergeRemoteBuffersBehaviour.IF_BENEFICIAL,
        "minimum_remote_tensor_size": 128,
        **_each("combine_embedding_lookups combine_matmuls enable_fast_math", False),
        **_each(
            """enable_dynamic_slice_replacement enable_gather_simplifier enable_graph_outlining
            merge_infeed_io_copies prefetch_data_streams""",
            True,
        ),
        **_each(
            """cholesky_block_size maximum_all_gather_buffer_size
            maximum_cross_replica_sum_buffer_size maximum_inter_ipu_copies_buffer_size
            maximum_reduce_many_buffer_size maximum_reduce_scatter_buffer_size
            maximum_send_recv_cluster_size triangular_solve_expander_block_size""",
            0,
        ),
    },
    "scheduling": {
        "algorithm": SchedulingAlgorithm.CHOOSE_BEST,
        "maximum_scheduler_lookahead_depth": 5,
        "maximum_scheduler_search_space_size": 64,
    },
}


class IPUConfig(OptionTree):
    """The options of a process. `auto_select_ipus = 4` makes `/device:IPU:0` out of four IPUs."""

    def __init__(self) -> None:
        super().__init__(_OPTIONS)

    def configure_ipu_system(self, device: str = "cpu") -> None:
        configure_ipu_system(self, device)


@dataclasses.dataclass
class IpuOptions:
    """The older kind of configuration, which `utils.create_ipu_config` makes."""

    config: IPUConfig = dataclasses.field(default_factory=IPUConfig)


def system_of(config: IPUConfig | IpuOptions) -> system.System:
    """Checks either kind of configuration, and returns what matters in it."""
    if isinstance(config, IpuOptions):
        return dataclasses.replace(system_of(config.config), legacy=True)
    if not isinstance(config, IPUConfig):
        raise TypeError(
            "`config` must be an IpuOptions instance, from utils.create_ipu_config(), or an "
            f"IPUConfig, but it is {config!r}."
        )
    if config.norms.experimental.distributed_batch_norm_replica_group_size != 1:
        raise UserError(
            "Replicas cannot share the statistics of a batch norm layer. Leave "
            "distributed_batch_norm_replica_group_size at 1, and either use group_norm or average "
            "the moments yourself with cross_replica_mean."
        )
    if config.experimental.multi_replica_distribution.process_count > 1:
        raise UserError(
            "Replicas cannot be spread with multi_replica_distribution. Leave its process_count "
            "unset, and select the IPUs of all replicas in one process."
        )
    counts = _integers("auto_select_ipus", config.auto_select_ipus, least=1)
    ids = _integers("select_ipus", config.select_ipus, least=0)
    if counts and ids:
        raise UserError("Only one of `auto_select_ipus` and `select_ipus` can be set.")
    if len(set(ids)) < len(ids):
        raise UserError(f"select_ipus takes different ids, not counts, but it is {list(ids)}.")
    return system.System(counts or (1,) * max(len(ids), 1), bool(config.allow_recompute))


def configure_ipu_system(
    config: IPUConfig | IpuOptions, device: str = "cpu", reset_configuration: bool = True
) -> None:
    """Applies a configuration to the process, at any time before a program's first run."""
    wanted = system_of(config)
    if system.is_configured() and system.current() != wanted:
        if not reset_configuration:
            raise UserError(
                "IPU devices have already been configured, with other options. Call "
                "reset_ipu_configuration() first."
            )
        logging.getLogger("meshipu").warning(
            "Replacing the IPU configuration. Programs that have already run keep the old one."
        )
    system.configure(wanted)


def reset_ipu_configuration() -> None:
    system.configure(None)


def _integers(name: str, value: Any, least: int) -> tuple[int, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(n, bool) or not isinstance(n, numbers.Integral) for n in entries):
        raise TypeError(f"{name} is {value!r}, but it must be of type int, or a list of ints.")
    if any(n < least for n in entries):
        raise UserError(f"{name} is {value!r}, but each number must be at least {least}.")
    return tuple(map(int, entries))
