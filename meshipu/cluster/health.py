"""Finds out whether workers answer.

A run cannot tell a slow worker from a hung one, and an open port proves nothing, since the kernel
accepts connections for a stopped process. So a probe waits for the greeting of HTTP/2, which
TensorFlow's server sends from threads that do no computing.
"""

import socket
import threading
import time

from meshipu.cluster.addresses import Address

_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_FRAME_TYPE, _SETTINGS = slice(3, 4), b"\x04"
_PROBE_SECONDS = 3.0
_PAUSE_SECONDS = 0.5


def probe(address: Address) -> OSError | None:
    """Returns why `address` did not answer, or None if it did."""
    try:
        with socket.create_connection(address, _PROBE_SECONDS) as connection:
            connection.sendall(_GREETING)
            if connection.recv(64)[_FRAME_TYPE] != _SETTINGS:
                return OSError("what listens there is not a meshipu worker")
    except OSError as error:
        return error
    return None


def reason(error: OSError) -> str:
    return (error.strerror or str(error)).lower()


def loss(error: OSError) -> str:
    """What a failed probe says about a worker that has answered before."""
    if isinstance(error, ConnectionRefusedError):
        return "has died: its port is closed"
    return f"is hung or unreachable ({reason(error)})"


class Watch:
    """Probes one worker from a thread, until `stop`.

    Args:
        address: Where it listens.
        timeout: The seconds of silence after which it counts as lost.
        startup: The same, until it has answered once.

    Attributes:
        problem: Once it is lost, the end of a sentence that starts with its name.
    """

    def __init__(self, address: Address, timeout: float, startup: float) -> None:
        self.problem: str | None = None
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, args=(address, timeout, startup), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self, address: Address, timeout: float, startup: float) -> None:
        has_answered, silence, last = False, 0.0, time.monotonic()
        while self.problem is None and not self._stopped.wait(_PAUSE_SECONDS):
            error, now = probe(address), time.monotonic()
            # Time that this process spent suspended is no fault of the worker's.
            silence, last = silence + min(now - last, 3 * _PROBE_SECONDS), now
            if error is None:
                has_answered, silence = True, 0.0
            elif has_answered and isinstance(error, ConnectionRefusedError):
                self.problem = loss(error)
            elif has_answered and silence >= timeout:
                self.problem = (
                    f"is hung or unreachable: no answer for {timeout:g} seconds ({reason(error)})"
                )
            elif not has_answered and silence >= startup:
                self.problem = f"did not come up within {startup:g} seconds ({reason(error)})"
