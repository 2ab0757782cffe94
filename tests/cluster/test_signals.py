"""Signals that come twice, or before there is a controller. No server starts."""

import contextlib
import signal
import subprocess
import types

import pytest

from meshipu.cli import controller
from meshipu.cluster import health, processes, supervisor


@pytest.fixture(autouse=True)
def default_handlers():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def test_one_ctrl_c_interrupts_the_controller_once(monkeypatch):
    clock = types.SimpleNamespace()
    monkeypatch.setattr(controller, "time", clock)
    controller._interrupt_once()
    ignored = []
    for now in (10.0, 10.01, 12.0):
        clock.monotonic = now.__float__
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
            ignored.append(now)
    assert ignored == [10.01]


def test_a_signal_while_the_workers_start_ends_the_launch(monkeypatch):
    started = []

    def start(*_, **options):
        if not started:
            signal.raise_signal(signal.SIGTERM)
        started.append(subprocess.Popen(["sleep", "20"]))
        return started[-1]

    monkeypatch.setattr(processes, "start", start)
    monkeypatch.setattr(health, "probe", lambda _: None)
    launch = supervisor.Launch(["train"], 1, [], None, True, max_restarts=1, timeout=30)
    assert supervisor.main(launch) == 128 + signal.SIGTERM
    assert [child.returncode for child in started] == [-signal.SIGKILL] * 2
