"""What the operating system does for a launch: a private network, cores, and no orphans."""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

# A launcher often passes on a signal that its whole process group has also been sent. One that
# comes again within this time is that echo.
ECHO_SECONDS = 1.0

# From Linux's headers.
_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_SET_PARENT_DEATH_SIGNAL = 1
_SET_INTERFACE_FLAGS, _UP = 0x8914, 0x1

_LIBC = ctypes.CDLL(None, use_errno=True)
_Unit = TypeVar("_Unit")


def enter_private_network() -> None:
    """Leaves this process and its future children with only a loopback interface of their own.

    Call it before any thread starts.

    Raises:
        OSError: The system has no network namespaces, or does not let this user make one.
    """
    if sys.platform != "linux":
        raise OSError("only Linux has them")
    if _LIBC.unshare(_NEW_NETWORK):
        # Without privileges it takes a user namespace too, in which the user keeps their ids.
        user, group = os.geteuid(), os.getegid()
        if _LIBC.unshare(_NEW_USER | _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def own_cores() -> list[int]:
    """The cores that this process may use, with the threads of each physical core side by side."""
    if sys.platform != "linux":
        return list(range(os.cpu_count() or 1))

    def first_sibling(core: int) -> int:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
        try:
            return int(siblings.read_text().replace("-", ",").split(",")[0])
        except (OSError, ValueError):
            return core

    return sorted(os.sched_getaffinity(0), key=lambda core: (first_sibling(core), core))


def share_out(units: Sequence[_Unit], workers: int) -> list[Sequence[_Unit]]:
    """Equal shares of cores or GPUs, since the slowest worker sets the pace.

    With too few, workers take turns.
    """
    each = len(units) // workers
    if units and not each:
        return [[units[index % len(units)]] for index in range(workers)]
    return [units[index * each : (index + 1) * each] for index in range(workers)]


def start(
    command: Sequence[str], cores: Sequence[int] = (), **options: Any
) -> "subprocess.Popen[bytes]":
    """Starts a child on `cores`. The kernel kills it when this thread ends, however that is."""
    parent = os.getpid()

    def bind() -> None:
        _LIBC.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        if cores:
            os.sched_setaffinity(0, cores)

    return subprocess.Popen(
        command, preexec_fn=bind if sys.platform == "linux" else None, **options
    )


def release_free_memory() -> None:
    """Gives the system back what glibc keeps for each thread that has once used much memory."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def ending(status: int) -> str:
    """How a child ended, as the end of a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
