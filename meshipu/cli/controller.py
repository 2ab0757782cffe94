"""The process in which a launch runs its command. Its arguments are those of `control`."""

import atexit
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from meshipu.cli.main import main
from meshipu.cluster import health, processes
from meshipu.cluster.addresses import LOOPBACK, Cluster
from meshipu.cluster.supervisor import FAULT
from meshipu.compat.process import load_tensorflow


def control(cluster: Cluster, timeout: float, command: Sequence[str]) -> int:
    """Runs the command. If a worker is at fault, the supervisor is left to say so."""

    def on_break(message: str) -> None:
        # A MonitoredSession would catch the error, and start over at the head of its input.
        if threading.current_thread() is threading.main_thread():
            if any(map(health.probe, cluster.workers)):
                _leave_now(FAULT)
            _give_up(message.strip().partition("\n")[0].rstrip(":."))

    def connect() -> None:
        load_tensorflow()
        from meshipu.runtime import links, servers

        servers.control(cluster, on_break)
        if {address.host for address in (cluster.controller, *cluster.workers)} != {LOOPBACK}:
            links.LinkWatch(servers.hosts(cluster), timeout, _give_up)

    try:
        status = main(command, connect)
    except Exception:
        if any(map(health.probe, cluster.workers)):
            return FAULT
        raise
    # A program, or the code that saves, may have put a lost worker's error in its own words.
    return FAULT if status in (1, 2) and _has_lost_worker(cluster) else status


def _interrupt_once() -> None:
    """Ctrl-C arrives twice: from the terminal, and from the supervisor, which passes signals on."""
    last = -math.inf

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() - last >= processes.ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)


def _give_up(problem: str) -> NoReturn:
    print(f"meshipu: {problem}.", file=sys.stderr)
    _leave_now(FAULT)


def _has_lost_worker(cluster: Cluster) -> bool:
    servers = sys.modules.get("meshipu.runtime.servers")
    return bool(servers and servers.workers() and any(map(health.probe, cluster.workers)))


def _leave_now(status: int) -> NoReturn:
    """After a failure, freeing a session may wait forever for its servers."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    _interrupt_once()
    outcome = 1
    # The first handler to be registered is the last to run.
    atexit.register(lambda: _leave_now(outcome) if outcome else None)
    try:
        outcome = control(Cluster.from_json(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
    except SystemExit as request:
        outcome = request.code if isinstance(request.code, int) else int(request.code is not None)
        raise
    sys.exit(outcome)
