"""Finds the devices that a session offers, and places a mesh on them."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu.cluster.addresses import TfConfig
from meshipu.compat.internals import exporting
from meshipu.compat.internals.kernels import pool_memory
from meshipu.compat.process import honour_thread_counts
from meshipu.cores import lanes_fill, usable_cores
from meshipu.errors import LayoutError, UserError
from meshipu.ir.layout import STAGE_AXIS, Mesh, Pairs
from meshipu.runtime import servers

_LOG = logging.getLogger("meshipu")
LOCAL_TASK = "/job:localhost/replica:0/task:0"
_NAME_MORE = "For a device each, name that many different ones, or leave the names out."
_ADVICE = (
    "For a CPU device each, give the Estimator meshipu.run_config(mesh_shape), or give both the "
    "session and MeshImpl a meshipu.session_config(mesh_shape)."
)


def session_config(mesh_shape: Pairs) -> Any:
    """Returns a `tf.ConfigProto` with one logical CPU device for each device of the mesh.

    Where GPUs are visible, a mesh runs on those instead. TensorFlow's graph optimizer is off: it
    finds nothing to improve in a lowered graph, and takes seconds to look. With at most four
    cores each kernel gets one thread, because the lowering shares out the work itself.
    """
    config = device_config(mesh_shape)
    leave_cores_to_lanes(config)
    return config


def leave_cores_to_lanes(config: Any) -> None:
    """Gives each kernel one thread where lanes keep the cores busy, unless the user has chosen."""
    pool_memory()
    is_chosen = config.intra_op_parallelism_threads or "TF_NUM_INTRAOP_THREADS" in os.environ
    if lanes_fill(usable_cores()) and not is_chosen and not _count("GPU"):
        honour_thread_counts()
        config.intra_op_parallelism_threads = 1


def device_config(mesh_shape: Pairs) -> Any:
    """A `session_config` for programs whose ops cannot be shared out among lanes."""
    if TfConfig.read().workers:
        raise UserError(
            "TF_CONFIG names workers, and only a launch can watch over them. Start this program "
            "with `meshipu launch --open_port -- run SCRIPT`, or unset TF_CONFIG."
        )
    count = 1 if _count("GPU") else Mesh.parse(mesh_shape).size
    config = tf.ConfigProto(device_count={"CPU": count}, allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def _count(kind: str) -> int:
    """Counts logical devices without starting TensorFlow's runtime, which would freeze them."""
    visible = tf.config.get_visible_devices(kind)
    return sum(len(tf.config.get_logical_device_configuration(d) or [d]) for d in visible)


def _offered(config: Any) -> dict[str, list[str]]:
    """The local devices of a session with `config`, by kind."""
    counts = {kind: _count(kind) for kind in ("GPU", "CPU")}
    if config is not None:
        counts["CPU"] = config.device_count.get("CPU", 1)
        counts["GPU"] = min(counts["GPU"], config.device_count.get("GPU", counts["GPU"]))
    return {k: [f"{LOCAL_TASK}/device:{k}:{i}" for i in range(n)] for k, n in counts.items()}


def full_name(device: Any) -> str:
    try:
        parsed = tf.DeviceSpec.from_string(device)
    except (ValueError, AttributeError):
        raise LayoutError(
            f"Cannot read the device name {device!r}. Write names such as 'cpu:0' or 'gpu:1'."
        ) from None
    default = tf.DeviceSpec.from_string(f"{LOCAL_TASK}/device:CPU:0")
    return str(default.make_merged_spec(parsed).to_string())


def assign_devices(
    mesh: Mesh, named: Sequence[str] | None, config: Any, advice: str = _ADVICE
) -> list[str]:
    """Returns a full device name for each device of the mesh.

    Args:
        mesh: The mesh. If it is larger than the devices at hand, neighbours share a device.
        named: The devices to use. None, or only empty names, means those of the session.
        config: The session's `ConfigProto`, or None for a session without one.
        advice: What the warning about a folded mesh tells the user to do.
    """
    check_names(mesh, named)
    if exporting.in_progress.get():  # Whatever this process has, a server has one CPU device.
        return [full_name("cpu:0")] * mesh.size
    if goes_to_workers(named):
        warn_of_workers(mesh, named)
        announce("tensorflow", mesh, devices := spread(mesh), None)
        return devices
    offered = _offered(config)
    if named and any(named):
        devices = [full_name(device) for device in named]
        local = [device for device in devices if device.startswith(LOCAL_TASK)]
        if config is None and not tf.executing_eagerly():
            # A session that is yet to be made may have any number of CPU devices.
            local = [device for device in local if ":CPU:" not in device]
        require_devices(local, [*offered["CPU"], *offered["GPU"]])
    else:
        devices = (offered["GPU"] or offered["CPU"])[: mesh.size]

    announce("tensorflow", mesh, devices, _NAME_MORE if named and any(named) else advice)
    return [devices[i * len(devices) // mesh.size] for i in range(mesh.size)]


def check_names(mesh: Mesh, named: Sequence[str] | None) -> None:
    if isinstance(named, str):
        raise LayoutError(f"Give the devices as a list of names, such as [{named!r}].")
    if named is not None and len(named) > mesh.size:
        raise LayoutError(
            f"Mesh '{mesh}' has {mesh.size} devices, but {len(named)} are named. "
            f"Name at most {mesh.size}, or enlarge the mesh."
        )


def warn_of_workers(mesh: Mesh, named: Sequence[str] | None) -> None:
    if named and any(named):
        _LOG.warning("The mesh runs on the workers, in place of the devices that it names.")
    if mesh.size < (workers := len(servers.workers())):
        _LOG.warning(
            "The mesh has room for only %d of the %d workers. Give a larger mesh shape.",
            *(mesh.size, workers),
        )


def announce(backend: str, mesh: Mesh, devices: Sequence[str], advice: str | None) -> None:
    """Logs where a mesh runs. Given `advice`, it also warns if the mesh is folded."""
    distinct = list(dict.fromkeys(devices))
    _LOG.info("Running on %s, with the %s back end.", describe(distinct), backend)
    if advice and len(distinct) < mesh.size:
        _LOG.warning(
            "Mesh '%s' has %d devices and is folded onto %s, with the same results. %s",
            *(mesh, mesh.size, describe(distinct), advice),
        )


def goes_to_workers(named: Sequence[str] | None) -> bool:
    """Whether there are workers, and the names leave it open which of them to use."""
    is_decided = exporting.in_progress.get() or (named and all("/job:" in str(x) for x in named))
    return bool(servers.workers()) and not is_decided


def spread(
    mesh: Mesh, order: Sequence[str] | None = None, offered: Sequence[Sequence[str]] = ()
) -> list[str]:
    """Returns a device on some worker for each device of the mesh.

    Args:
        mesh: The mesh. Each worker gets an equal run of its devices.
        order: Its axes, such that devices along the last one are the likeliest to share a worker.
            By default the stages come first, and the others as the mesh lists them.
        offered: The devices of each worker, if they are not TensorFlow's.
    """
    if tf.executing_eagerly_outside_functions():
        raise LayoutError(
            "An eager program cannot use workers. Build it in a tf.Graph, use an Estimator, or "
            "launch it with `run --tf1`."
        )
    offered = offered or [worker.devices for worker in servers.workers()]
    order = order or sorted(mesh.sizes, key=lambda axis: axis != STAGE_AXIS)
    ranked = sorted(range(mesh.size), key=lambda i: [mesh.coordinates[i][axis] for axis in order])
    used = min(len(offered), mesh.size)
    devices: dict[int, str] = {}
    for index, names in enumerate(offered[:used]):
        own = ranked[index * mesh.size // used : (index + 1) * mesh.size // used]
        count = min(len(own), len(names))
        devices |= {x: names[i * count // len(own)] for i, x in enumerate(own)}
    return [devices[number] for number in range(mesh.size)]


def task_of(device: str) -> str:
    """The part of a full device name that says which process has the device."""
    return device.rpartition("/")[0]


def host_of(device: str) -> str:
    """The first CPU device of the process that has a device."""
    spec = tf.DeviceSpec.from_string(device)
    return str(spec.replace(device_type="CPU", device_index=0).to_string())


def is_remote(device: str) -> bool:
    return not device.startswith(LOCAL_TASK)


def require_devices(wanted: Iterable[str], present: Sequence[str]) -> None:
    """Raises LayoutError if any of the wanted devices is absent."""
    if absent := [device for device in dict.fromkeys(wanted) if device not in present]:
        raise LayoutError(
            f"The mesh needs {describe(absent)}, but there is only {describe(present)}. Name "
            "devices that exist or none at all. meshipu.session_config makes more CPU devices."
        )


def describe(devices: Sequence[str]) -> str:
    names = [
        re.sub(r"/job:worker/replica:0/task:(\d+)/device:", r"worker \1's ", name)
        for name in (device.removeprefix(f"{LOCAL_TASK}/device:") for device in devices)
    ]
    return (
        ", ".join(names) if len(names) <= 4 else f"{len(names)} devices ({names[0]} to {names[-1]})"
    )
