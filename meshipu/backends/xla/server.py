"""A `Host` in a process of its own, which joins others through `jax.distributed`.

JAX joins one cluster in a process's life, and ends the process when a peer is lost. A worker has to
outlast both, so it starts one of these for each run. The argument is a socket's descriptor.
"""

import os
import sys
import threading
from multiprocessing.connection import Connection
from typing import NoReturn

from meshipu.backends.xla.host import Host


def serve(connection: Connection) -> NoReturn:
    host = Host()
    while True:
        method, arguments = connection.recv()
        try:
            answer = True, getattr(host, method)(*arguments)
        except Exception as error:
            answer = False, f"{type(error).__name__}: {error}"
        connection.send(answer)


def _end_with_parent() -> NoReturn:
    """Also while the other thread waits in a collective."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)
