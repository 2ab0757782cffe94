"""Places a mesh on JAX's devices. They go by the names that TensorFlow would give them."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow.compat.v1 as tf

from meshipu import accelerators
from meshipu.backends.bridge import hosts
from meshipu.backends.xla import sites
from meshipu.compat.process import configure_gpus
from meshipu.errors import LayoutError
from meshipu.ir.layout import Mesh
from meshipu.runtime import devices, servers

# Each CPU device has a thread. A larger mesh is folded.
_MOST_CPUS = 64
# Those of each worker, and the number of each among all.
_offered: list[list[str]] = []
_numbers: dict[str, int] = {}


def assign(mesh: Mesh, named: Sequence[str] | None, config: Any) -> list[str]:
    """As `runtime.devices.assign_devices`. Only an axis's divisor can be folded."""
    if tf.executing_eagerly_outside_functions():
        raise LayoutError(
            "The xla back end runs a graph in a session, and this program is eager. Build it in a "
            "tf.Graph, use an Estimator, or choose the tensorflow back end."
        )
    devices.check_names(mesh, named)
    if devices.goes_to_workers(named):
        devices.warn_of_workers(mesh, named)
        placed = spread(mesh)
    else:
        pool = _local(None)
        if config is not None and "GPU" in config.device_count and ":GPU:" in "".join(pool):
            pool = pool[: config.device_count["GPU"]] or _local("cpu")
        if named and any(named):
            pool = list(dict.fromkeys(map(devices.full_name, named)))
            if not servers.workers() and all(":CPU:" in device for device in pool):
                pool = _local("cpu")[: len(pool)]  # A program may number CPU devices as it likes.
            devices.require_devices(pool, list(_numbers))
        placed = [pool[number] for number in sites.folding(mesh, sites.fit(mesh, len(pool)))]
    advice = "Only a divisor of an axis's size can lie on as many devices."
    if ":CPU:" in placed[0] and mesh.size <= _MOST_CPUS:
        advice = f"For a CPU device each, set JAX_NUM_CPU_DEVICES={mesh.size}."
    devices.announce("xla", mesh, placed, advice)
    return placed


def spread(mesh: Mesh, order: Sequence[str] | None = None) -> list[str]:
    """As `runtime.devices.spread`."""
    real = sites.fit(mesh, len(_offered) * min(map(len, _offered)))
    placed = devices.spread(real, order, _offered)
    return [placed[number] for number in sites.folding(mesh, real)]


def site_of(mesh: Mesh, names: Sequence[str]) -> sites.Site:
    platform = tf.DeviceSpec.from_string(names[0]).device_type.lower()
    return sites.Site.of(mesh, [_numbers[name] for name in names], platform)


def start(wanted: int) -> None:
    """JAX fixes its number of CPU devices when it starts, so the first mesh decides."""
    configure_gpus()  # Or else the first session takes their memory.
    workers = servers.workers()
    if not workers:
        hosts.call("ask_for_cpus", min(wanted, _MOST_CPUS))
        _local(None)
    elif not _offered:
        import jax

        # To compile a user's function, JAX starts. It must not take a TPU that a worker here has.
        jax.config.update("jax_platforms", "cpu")
        found = hosts.join(min(-(-wanted // len(workers)), _MOST_CPUS))
        for worker, (platform, numbers) in zip(workers, found):
            _offered.append(_named(devices.task_of(worker.devices[0]), platform, numbers))


@functools.cache
def _local(platform: str | None) -> list[str]:
    if servers.workers():
        return []
    ((found, numbers),) = hosts.call("devices", platform)
    if found == "cpu" and platform is None:
        accelerators.report_idle()
    return _named(devices.LOCAL_TASK, found, numbers)


def _named(task: str, platform: str, numbers: Sequence[int]) -> list[str]:
    names = [f"{task}/device:{platform.upper()}:{i}" for i in range(len(numbers))]
    _numbers.update(zip(names, numbers))
    return names
