"""A contestant's side of the protocol: it answers each JSON line on standard input with another."""

import contextlib
import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_GLANCE, _PATIENCE = 0.02, 2.0  # Seconds.


def serve(make: Callable[[], Any]) -> None:
    """Builds a contestant, then calls the method that each command names."""
    with _answer() as answer:
        answer["before_mb"] = memory_mb("VmRSS")
        contestant = make()
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        with _answer() as answer:
            answer |= getattr(contestant, command)(*arguments)


def memory_mb(field: str, pid: int | str = "self") -> float:
    """One of the sizes that Linux reports: `VmRSS` for now, or `VmHWM` for the peak."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else math.nan  # A sandbox's kernel may not keep it.


@contextlib.contextmanager
def _answer() -> Iterator[dict[str, Any]]:
    """Measures the block, and prints that together with what the block adds."""
    result: dict[str, Any] = {}
    began, used = time.perf_counter(), time.process_time()
    yield result
    measured = {
        "seconds": time.perf_counter() - began,
        "cpu_seconds": time.process_time() - used,
        "resident_mb": memory_mb("VmRSS"),
        "peak_mb": memory_mb("VmHWM"),
    }
    _fall_idle()
    print(json.dumps(measured | result), flush=True)


def _fall_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next contestant."""
    deadline = time.perf_counter() + _PATIENCE
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(_GLANCE)
        if time.process_time() - used < _GLANCE / 20:
            return
    print("This contestant is still busy after its turn, and slows the others.", file=sys.stderr)
