"""Where the processes of a run listen, as flags or `TF_CONFIG` give it."""

import json
import os
import re
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from meshipu.errors import UserError, suggest

EXPOSURE = (
    "TensorFlow's server listens on every interface, has no authentication and runs any graph "
    "sent to it, so whoever reaches the port can read and write this user's files."
)
LOOPBACK = "127.0.0.1"

_CHIEFS = ("chief", "master")
_TASKS = (*_CHIEFS, "worker", "evaluator")
_NAME = r"[\w-]{1,63}(\.[\w-]{1,63})*\.?"
_ADDRESS = re.compile(rf"(?P<host>\[[0-9A-Fa-f:.]+\]|{_NAME}):(?P<port>\d{{1,5}})", re.ASCII)
_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: Any, origin: str) -> Self:
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match or not 0 < int(match["port"]) < 2**16:
            raise UserError(f"{origin} has the address {text!r}. Write HOST:PORT, as in a:2222.")
        return cls(match["host"].strip("[]"), int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Cluster:
    """A controller, which builds the graph and reads the input, and the workers that compute."""

    controller: Address
    workers: tuple[Address, ...]

    def name(self, index: int) -> str:
        return f"Worker {index} at {self.workers[index]}"

    def to_json(self) -> str:
        return json.dumps([self.controller, *self.workers])

    @classmethod
    def from_json(cls, text: str) -> Self:
        controller, *workers = (Address(*pair) for pair in json.loads(text))
        return cls(controller, tuple(workers))


class TfConfig(NamedTuple):
    """What `TF_CONFIG` says. `own` is the worker that its `task` names.

    An evaluator stands outside the cluster, so it is told of no workers and no chief.
    """

    workers: tuple[Address, ...] = ()
    chief: Address | None = None
    own: Address | None = None

    @classmethod
    def read(cls) -> Self:
        jobs, kind, index = _tf_config()
        if kind == "evaluator":
            return cls()
        chiefs, workers = [*jobs.pop("chief", ()), *jobs.pop("master", ())], jobs.pop("worker", ())
        if workers:  # Without them, Estimator would wait for a server on the chief.
            jobs.pop("evaluator", None)
        if jobs or len(chiefs) > 1:
            extra = f"the job {next(iter(jobs))!r}" if jobs else f"{len(chiefs)} chiefs"
            raise UserError(
                f"TF_CONFIG's cluster has {extra}. A mesh has only workers and at most one chief."
            )
        addresses, own = parse_workers(workers, "TF_CONFIG"), None
        if kind == "worker":
            if not 0 <= index < len(addresses):
                raise UserError(
                    f"TF_CONFIG's task is worker {index}, but its cluster lists "
                    f"{len(addresses)} workers, which count from 0."
                )
            own = addresses[index]
        return cls(addresses, Address.parse(chiefs[0], "TF_CONFIG") if chiefs else None, own)


def is_evaluator() -> bool:
    return _tf_config()[1] == "evaluator"


def require_controller() -> None:
    """Raises UserError unless `TF_CONFIG` has no task, or the one task that is to train.

    That is the chief, or worker 0 if there is none. A scheduler starts one command on every task.
    """
    jobs, kind, index = _tf_config()
    has_chief = bool(jobs.keys() & _CHIEFS)
    if kind is None or (index == 0 and (kind in _CHIEFS or (kind == "worker" and not has_chief))):
        return
    advice = {
        "worker": "run `meshipu worker --open_port` here",
        "evaluator": "run `meshipu eval` here, or `meshipu run` a program that only evaluates",
    }.get(kind, "run nothing here")
    raise UserError(
        f"TF_CONFIG makes this host {kind} {index}, and only "
        f"{'the chief' if has_chief else 'worker 0'} trains and controls the workers. Run this "
        f"command there, and {advice}."
    )


def _tf_config() -> tuple[dict[str, list[Any]], str | None, int]:
    """The jobs that have tasks, and this process's type and index."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = {job: tasks for job, tasks in config.get("cluster", {}).items() if tasks}
        task = dict(config.get("task", {}))
        kind, index = task.get("type"), int(task.get("index", 0))
        if not all(isinstance(tasks, list) for tasks in jobs.values()):
            raise TypeError("each job needs a list of addresses")
        if kind is None and index:
            raise TypeError("its task has an index and no type")
    except (ValueError, TypeError, AttributeError) as error:
        raise UserError(f"Cannot read TF_CONFIG: {error}. Write it as {_EXAMPLE}") from None
    if kind is not None and kind not in _TASKS:
        raise UserError(
            f"TF_CONFIG's task has the type {kind!r}, for which a mesh has no use."
            f"{suggest(str(kind), _TASKS)} The types are: {', '.join(_TASKS)}."
        )
    return jobs, kind, index


def parse_workers(texts: Iterable[Any], origin: str) -> tuple[Address, ...]:
    workers = tuple(Address.parse(text, origin) for text in texts)
    for worker in workers:
        if workers.count(worker) > 1:
            raise UserError(f"{origin} lists {worker} twice. Give each worker a port of its own.")
    return workers


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server((LOOPBACK, 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def require_free(port: int) -> None:
    try:
        with socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(("", port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {error.strerror}. Pick another.") from None


def own_host(towards: Address) -> str:
    """This machine's address on the route to another. Nothing is sent to find it."""
    family, kind, _, _, peer = socket.getaddrinfo(*towards, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as trial:
        trial.connect(peer)
        return str(trial.getsockname()[0])
