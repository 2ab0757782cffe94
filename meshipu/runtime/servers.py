"""TensorFlow's servers: the one that a worker runs, and the controller's, which joins them.

A worker knows only its own port. Each session of the controller tells it who the others are, and
has variables of its own there. So a worker serves one run after another, in clusters of any size.
"""

import contextlib
import importlib.metadata
import itertools
import json
import math
import os
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from meshipu import accelerators
from meshipu.cluster import health, processes
from meshipu.cluster.addresses import Address, Cluster
from meshipu.compat.internals.kernels import compute_exactly, has_onednn
from meshipu.compat.internals.servers import pin_python_ops, redirect_sessions, watch_runs
from meshipu.compat.internals.sessions import CPU_DEVICES
from meshipu.compat.internals.variables import named_handle
from meshipu.cost.room import Room, of_machine, of_process
from meshipu.errors import UserError
from meshipu.paths import AnyPath

# The controller's devices keep the names that they have in a process of their own.
_CONTROLLER_JOB = "localhost"
_WORKER_JOB = "worker"


class Worker(NamedTuple):
    """One worker of the cluster that this process controls, and the devices that a mesh may use.

    Attributes:
        memory: The most bytes that the process can hold, and the most that its machine can.
        accelerator: The kind that JAX can use there, if any.
    """

    name: str
    address: Address
    host: str
    devices: Sequence[str]
    memory: Sequence[float] = (math.inf, math.inf)
    accelerator: str | None = None


_workers: list[Worker] = []
_controllers: list[Address] = []
_servers: list[Any] = []
_on_break: list[Callable[[str], object]] = []


def workers() -> Sequence[Worker]:
    """The workers that this process controls, those of one host side by side. Usually none."""
    return _workers


def controller() -> Address:
    """Where the workers reach this process."""
    return _controllers[-1]


def room() -> Room:
    """The memory of the processes that a mesh runs on."""
    if not _workers:
        return of_process()
    total = 0.0
    for _, neighbours in itertools.groupby(_workers, lambda worker: worker.host):
        own, machine = zip(*(worker.memory for worker in neighbours))
        total += min(sum(own), max(machine))
    return Room(total, "for the workers together")


def serve(port: int) -> None:
    """Starts a worker's server, which listens on every interface until the process ends."""
    if tf.config.get_visible_devices("GPU"):
        compute_exactly()
    server = _start(f"localhost:{port}", {})
    with tf.Graph().as_default(), tf.Session(server.target) as session:
        memory = of_process().bytes, of_machine().bytes
        about = {"software": _software(), "host": socket.gethostname(), "memory": memory}
        _write_about(session, about | {"accelerator": accelerators.usable()})


def control(cluster: Cluster, on_break: Callable[[str], object]) -> None:
    """Makes every later session of this process span the cluster. It waits for the workers.

    Args:
        cluster: Where the processes listen.
        on_break: Is given TensorFlow's message when a run loses a connection.

    Raises:
        UserError: A worker runs other software than this process, or serves another run.
    """
    server = _start(str(cluster.controller), {"GPU": 0})
    found = [_meet(cluster, index) for index in range(len(cluster.workers))]
    hosts = [worker.host for worker in found]
    _workers[:] = sorted(found, key=lambda worker: hosts.index(worker.host))
    jobs = {_CONTROLLER_JOB: [cluster.controller], _WORKER_JOB: cluster.workers}
    members = tf.train.ClusterSpec({job: list(map(str, tasks)) for job, tasks in jobs.items()})

    def configure(config: Any) -> None:
        config.cluster_def.CopyFrom(members.as_cluster_def())
        config.isolate_session_state = True

    redirect_sessions(server.target, configure)
    pin_python_ops(f"/job:{_CONTROLLER_JOB}/replica:0/task:0/device:CPU:0")
    # For each new set of fetches, a new thread copies the whole graph and then frees the copy.
    watch_runs(server.target, on_break, after_first=processes.release_free_memory)
    _on_break[:], _controllers[:] = [on_break], [cluster.controller]


def report_break(message: str) -> None:
    """For a connection between workers that is not TensorFlow's."""
    for on_break in _on_break:
        on_break(message)


def hosts(cluster: Cluster) -> dict[str, str]:
    """The first CPU device of each process, by the name that messages use."""
    tasks = {f"The controller at {cluster.controller}": f"/job:{_CONTROLLER_JOB}/task:0"}
    tasks |= {cluster.name(i): f"/job:{_WORKER_JOB}/task:{i}" for i in range(len(cluster.workers))}
    return {name: f"{task}/device:CPU:0" for name, task in tasks.items()}


def require_shared(folder: AnyPath) -> None:
    """Raises UserError unless every worker sees the folder, where each saves its own slices."""
    if not _workers:
        return
    mark = folder / f".shared-{uuid.uuid4().hex}"
    mark.touch(mode=0o600)
    with contextlib.ExitStack() as marked, tf.Graph().as_default():
        marked.callback(mark.unlink)
        reads = []
        for worker in _workers:
            with tf.device(worker.devices[0]), tf.device("CPU:0"):
                reads.append(tf.io.read_file(str(mark)))
        with tf.Session() as session:
            for worker, read in zip(_workers, reads):
                try:
                    session.run(read)
                except (tf.errors.NotFoundError, tf.errors.PermissionDeniedError):
                    raise UserError(
                        f"{worker.name} cannot see what is in '{folder}'. Put the model directory "
                        "on storage that every host mounts at this path, and run as one user."
                    ) from None


def _start(address: str, counts: dict[str, int]) -> Any:
    # gRPC would send the cluster's traffic to the proxy that is meant for downloads.
    os.environ.setdefault("no_grpc_proxy", "*")
    config = tf.ConfigProto(device_count={"CPU": CPU_DEVICES, **counts})
    # TensorFlow refuses a session that gives a server the job that it started with.
    _servers.append(tf.distribute.Server({"unassigned": [address]}, config=config))
    return _servers[-1]


def _software() -> dict[str, str]:
    """All that has to agree for a graph to run on a worker, and to round alike."""
    return {
        "meshipu": importlib.metadata.version("meshipu"),
        "TensorFlow": tf.__version__,
        "oneDNN": "on" if has_onednn() else "off",
    }


def _about() -> Any:
    """Where a worker describes itself, in JSON. Every version of meshipu looks here."""
    with tf.device("CPU:0"):
        return named_handle("meshipu_worker", tf.string)


def _meet(cluster: Cluster, index: int) -> Worker:
    name, address = cluster.name(index), cluster.workers[index]
    while health.probe(address):  # The supervisor ends this wait if it takes too long.
        time.sleep(0.1)
    with tf.Graph().as_default(), tf.Session(f"grpc://{address}") as session:
        about = _read_about(session, name)
        # A new session would end those of the run that the worker serves.
        other = Address(*about.get("controller", cluster.controller))
        if other != cluster.controller and health.probe(other) is None:
            raise UserError(
                f"{name} serves the run whose controller is at {other}. Wait for it, stop it, or "
                "use other workers. `eval`, `predict` and `export` also run without any."
            )
        _write_about(session, about | {"controller": cluster.controller})
        specs = [tf.DeviceSpec.from_string(device.name) for device in session.list_devices()]
    for part, ours in _software().items():
        if (theirs := about["software"].get(part)) != ours:
            raise UserError(
                f"{name} has {part} {theirs}, but the controller has {part} {ours}. "
                "Make them the same on every host, and start that worker again."
            )
    kind = "GPU" if any(spec.device_type == "GPU" for spec in specs) else "CPU"
    count = sum(spec.device_type == kind for spec in specs)
    task = f"/job:{_WORKER_JOB}/replica:0/task:{index}"
    devices = [f"{task}/device:{kind}:{i}" for i in range(count)]
    return Worker(name, address, about["host"], devices, about["memory"], about["accelerator"])


def _write_about(session: Any, about: dict[str, Any]) -> None:
    session.run(tf.raw_ops.AssignVariableOp(resource=_about(), value=json.dumps(about)))


def _read_about(session: Any, name: str) -> Any:
    about = tf.raw_ops.ReadVariableOp(resource=_about(), dtype=tf.string)
    for _ in range(100):  # A worker's port opens a moment before it has described itself.
        try:
            return json.loads(session.run(about))
        except (tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
            time.sleep(0.2)
    raise UserError(
        f"{name} is a TensorFlow server of unknown version. Run `meshipu worker` there."
    )
