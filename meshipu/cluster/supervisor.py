"""Runs one command in a controller process, watches the workers, and starts over after a fault.

A run that waits for a lost worker cannot be woken from inside. So the watching is done from a
process that holds no TensorFlow, and that kills the controller. Checkpoints survive any kill.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

from meshipu.cluster import health, processes
from meshipu.cluster.addresses import (
    EXPOSURE,
    LOOPBACK,
    Address,
    Cluster,
    free_ports,
    own_host,
    require_free,
)
from meshipu.cores import gpus
from meshipu.errors import UserError

# The controller's status when it has lost touch with a worker, and the run's after a fault.
FAULT = os.EX_TEMPFAIL

_MISTAKE = 2
_POLL_SECONDS = 0.1
# A local worker's death is seen at once, so it may take its time to load on a crowded machine.
_LOCAL_STARTUP_SECONDS = 120.0
_PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True)
class Launch:
    """What to run, and where: on `processes` local workers, or else on the given `workers`."""

    command: Sequence[str]
    processes: int | None
    workers: Sequence[str]
    controller: str | None
    open_port: bool
    max_restarts: int
    timeout: float

    def take_over(self) -> NoReturn:
        """Replaces this process, since only one that has no threads can enter a namespace."""
        sys.stdout.flush()
        os.execv(sys.executable, [*_PYTHON, __name__, json.dumps(vars(self))])


class _Fault(Exception):
    """A process of the run is lost. The message names it."""


class _Supervisor:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._controller: subprocess.Popen[bytes] | None = None
        self._signal: int | None = None
        self._shares: list[tuple[Sequence[int], Sequence[str]]] = []
        self._settings: dict[str, str] = {}
        if count := launch.processes:
            cores, ids = processes.own_cores(), gpus()
            self._shares += zip(processes.share_out(cores, count), processes.share_out(ids, count))
            for kind, units in (("core", cores), ("GPU", ids)):
                if 0 < (found := len(units)) < count:
                    _say(f"meshipu: warning: {count} workers share {found} {_noun(kind, units)}.")
            if 0 < len(ids) < count:  # NCCL refuses two processes on one GPU.
                self._settings = {"JAX_PLATFORMS": "cpu"}

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._pass_on)
        restarts, most = 0, self._launch.max_restarts
        while self._signal is None:
            try:
                return self._attempt()
            except _Fault as fault:
                if restarts == most or self._signal:
                    spent = f" --max_restarts={most} is used up." if 0 < most == restarts else ""
                    _say(f"meshipu: error: {fault}.{spent}")
                    return FAULT
                restarts += 1
                _say(f"meshipu: warning: {fault}. Restart {restarts} of {most}.")
        return 128 + self._signal

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        """The controller saves before it ends, and needs the workers for that."""
        self._signal = number
        if self._controller:
            self._controller.send_signal(number)

    def _attempt(self) -> int:
        launch, cluster = self._launch, self._cluster()
        startup = max(launch.timeout, _LOCAL_STARTUP_SECONDS if launch.processes else 0)
        with contextlib.ExitStack() as stack:
            workers = []
            for index, (address, (cores, ids)) in enumerate(zip(cluster.workers, self._shares)):
                command = ["meshipu.cli.commands.worker", str(address.port)]
                # In a process group of its own, a worker is spared the terminal's Ctrl-C.
                options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "process_group": 0}
                worker = _start(stack, command, ids or None, cores, self._settings, **options)
                workers.append(worker)
                listed = f"{_noun('core', cores)} {','.join(map(str, sorted(cores)))}"
                listed += f" and {_noun('GPU', ids)} {','.join(ids)}" if ids else ""
                _say(f"{cluster.name(index)} is process {worker.pid}, on {listed}.")
            command = ["meshipu.cli.controller", cluster.to_json(), str(launch.timeout)]
            controller = self._controller = _start(stack, [*command, *launch.command], [])
            if self._signal:  # It came while there was no controller to pass it to.
                return 128 + self._signal
            watches = [health.Watch(each, launch.timeout, startup) for each in cluster.workers]
            for watch in watches:
                stack.callback(watch.stop)
            while (status := controller.poll()) is None:
                _check(cluster, workers, [watch.problem for watch in watches])
                time.sleep(_POLL_SECONDS)
            if status == 0 or self._signal:
                return status if status >= 0 else 128 - status
            if status == FAULT:
                errors = map(health.probe, cluster.workers)
                problems = [health.loss(error) if error else None for error in errors]
                _check(cluster, workers, problems)
                other = "" if workers else ", or another run has taken over a worker"
                raise _Fault(f"Each worker answers, but a connection has broken{other}")
            if status < 0:
                raise _Fault(f"The controller {processes.ending(status)}")
            return status

    def _cluster(self) -> Cluster:
        launch = self._launch
        if launch.processes:
            local = [Address(LOOPBACK, port) for port in free_ports(launch.processes + 1)]
            return Cluster(local[0], tuple(local[1:]))
        workers = tuple(Address.parse(text, "--workers") for text in launch.workers)
        if launch.controller:
            controller = Address.parse(launch.controller, "--controller")
            require_free(controller.port)
            return Cluster(controller, workers)
        hosts = []
        for index, worker in enumerate(workers):
            try:
                hosts.append(own_host(worker))
            except OSError as error:
                self._pause(launch.timeout * bool(launch.max_restarts))  # A route may come back.
                name = f"Worker {index} at {worker}"
                raise _Fault(f"{name} is unreachable ({health.reason(error)})") from None
        # Only a worker on this host can use a loopback address.
        host = min(hosts, key=lambda host: host == "::1" or host.startswith("127."))
        return Cluster(Address(host, *free_ports(1)), workers)

    def _pause(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while self._signal is None and time.monotonic() < end:
            time.sleep(_POLL_SECONDS)


def _start(
    stack: contextlib.ExitStack,
    command: Sequence[str],
    ids: Sequence[str] | None,
    cores: Sequence[int] = (),
    settings: Mapping[str, str] | None = None,
    **options: Any,
) -> "subprocess.Popen[bytes]":
    """Starts a module that is killed and reaped when `stack` closes.

    It sees the GPUs that have these `ids`, or with None, what this process sees.
    """
    # Estimator would read TF_CONFIG as a cluster with parameter servers.
    environment = {name: value for name, value in os.environ.items() if name != "TF_CONFIG"}
    environment |= settings or {}
    if ids is not None:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
    child = processes.start([*_PYTHON, *command], cores, env=environment, **options)
    stack.callback(child.wait)
    stack.callback(child.kill)
    return child


def _check(
    cluster: Cluster, local: Sequence["subprocess.Popen[bytes]"], problems: list[str | None]
) -> None:
    for index, worker in enumerate(local):
        if (status := worker.poll()) is not None:
            problems[index] = processes.ending(status)
    if lost := [f"{cluster.name(i)} {problem}" for i, problem in enumerate(problems) if problem]:
        raise _Fault(". ".join(lost))


def _noun(kind: str, units: Sequence[object]) -> str:
    return kind + "s" * (len(units) > 1)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _isolate() -> None:
    try:
        processes.enter_private_network()
    except OSError as error:
        raise UserError(
            f"Cannot make a private network namespace for the workers: {health.reason(error)}. "
            f"--open_port runs them without one. {EXPOSURE}"
        ) from None


def main(launch: Launch) -> int:
    try:
        if not launch.open_port:
            _isolate()
        return _Supervisor(launch).run()
    except UserError as error:
        _say(f"meshipu: error: {error}")
        return _MISTAKE


if __name__ == "__main__":
    sys.exit(main(Launch(**json.loads(sys.argv[1]))))
