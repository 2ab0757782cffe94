"""How a controller drives the workers' hosts. Plain functions stand for the lines to them."""

import socket
import threading
import time
from concurrent import futures

import pytest

from meshipu.backends.bridge import hosts
from meshipu.cluster.addresses import LOOPBACK, Address

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def connect(monkeypatch):
    with futures.ThreadPoolExecutor(2) as pool:

        def to(*lines):
            monkeypatch.setattr(hosts.servers, "workers", lambda: lines)
            monkeypatch.setattr(hosts, "_lines", lambda: lines)
            monkeypatch.setattr(hosts, "_pool", lambda: pool)
            monkeypatch.setattr(hosts, "_forgotten", [])

        yield to


def test_no_host_starts_a_step_until_all_have_ended_the_one_before(connect):
    heard = []

    def slow(method, arguments):
        time.sleep(0.05)
        heard.append(*arguments)

    connect(slow, lambda method, arguments: heard.append(*arguments))
    with futures.ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda number: hosts.call("run", number), range(4)))
    assert heard[::2] == heard[1::2]
    assert set(heard) == {0, 1, 2, 3}


def test_workers_forget_what_was_freed_before_the_next_run(connect):
    heard = []
    connect(lambda method, arguments: heard.append((method, {*arguments} & {-1, -2})))
    hosts.forget(-1)
    hosts.forget(-2)
    assert not heard
    hosts.make_room()
    assert heard == [("forget", {-1, -2})]


def test_a_hosts_process_ends_with_its_controller(monkeypatch):
    monkeypatch.setattr(hosts, "_PROBE_SECONDS", 0.01)
    monkeypatch.setattr(hosts.health, "_PROBE_SECONDS", 0.05)
    child = hosts._Child()
    try:
        with socket.create_server((LOOPBACK, 0)) as suspended:
            address = Address(*suspended.getsockname())
            watch = threading.Thread(target=child.end_with, args=[address], daemon=True)
            watch.start()
            watch.join(0.3)
            assert watch.is_alive()
        watch.join()
        with pytest.raises(RuntimeError, match=f"{hosts.LOST} with status -9"):
            child("free_port")
    finally:
        child.end()
