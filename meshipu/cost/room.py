"""Compares the least memory that work can take with the most that it can get.

`footprint` predicts a peak. A refusal must be certain, so this counts only what has to exist at one
moment, in whichever order TensorFlow runs the kernels.
"""

import collections
import contextlib
import math
import resource
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from meshipu.cost.hardware import machine_memory
from meshipu.errors import UserError

STATE = "the weights and any optimizer state"
_ROOT = Path("/")


class TooLargeError(UserError):
    """Work that cannot fit in the memory that there is."""


class Room(NamedTuple):
    """The most bytes that some processes can hold, and where that limit comes from."""

    bytes: float
    source: str

    def __str__(self) -> str:
        return f"{_size(self.bytes)} {self.source}"


class Kernel(NamedTuple):
    """One unit of work. `allocates` has the bytes of those outputs that get memory of their own."""

    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    allocates: Mapping[Hashable, int]


def of_machine() -> Room:
    swap = _swap()
    return Room(machine_memory() + swap, "on this machine" + ", swap included" * bool(swap))


def of_process() -> Room:
    """The machine's memory, unless a control group or a resource limit allows less."""
    rooms, swap = [of_machine()], _swap()
    rooms += [Room(limit + swap, "in this container or job") for limit in _group_limits()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        rooms.append(Room(limit, "under `ulimit -v`"))
    return min(rooms)


def require(room: Room, subject: str, needs: Mapping[str, int], advice: str) -> None:
    """Raises TooLargeError unless all `needs`, which are bytes by their purpose, fit at once."""
    if (total := sum(needs.values())) > room.bytes:
        parts = "".join(f"\n  - {_size(count)} for {what}" for what, count in needs.items())
        raise TooLargeError(
            f"{subject} needs at least {_size(total)} of memory, and there is {room}."
            f"{parts}\n{advice}"
        )


def least_held(kernels: Sequence[Kernel]) -> int:
    """The bytes that some moment must hold. Each kernel comes after those that it depends on.

    When a kernel ends, a tensor has to exist if that kernel depends on its maker, and one of its
    users depends on that kernel.
    """
    # A set of kernels is an integer, with a bit for each.
    upstream: dict[Hashable, int] = collections.defaultdict(int)
    before_use: dict[Hashable, int] = collections.defaultdict(int)
    for position, kernel in enumerate(kernels):
        ancestors = 0
        for x in kernel.inputs:
            ancestors |= upstream[x]
        for x in kernel.inputs:
            before_use[x] |= ancestors
        upstream.update(dict.fromkeys(kernel.outputs, ancestors | 1 << position))
    downstream: dict[Hashable, int] = collections.defaultdict(int)
    held = np.zeros(len(kernels))
    for position, kernel in reversed(list(enumerate(kernels))):
        descendants = 1 << position
        for y in kernel.outputs:
            descendants |= downstream[y]
        for x in kernel.inputs:
            downstream[x] |= descendants
        for y, count in kernel.allocates.items():
            during = (descendants & before_use[y] | 1 << position).to_bytes(len(held) // 8 + 1)
            held += np.unpackbits(np.frombuffer(during, np.uint8))[::-1][: len(held)] * float(count)
    return math.floor(held.max(initial=0))


def require_for_step(
    room: Room, variables: int, batch: int, programs: Iterable[Sequence[Kernel]], advice: str
) -> None:
    """Raises TooLargeError unless the variables fit beside the batch, and beside each program."""
    spare = room.bytes - variables
    # Most programs would fit even if they freed nothing.
    crowded = [own for own in programs if sum(sum(x.allocates.values()) for x in own) > spare]
    needs = {
        STATE: variables,
        "the tensors that a step holds at once": max([batch, *map(least_held, crowded)]),
    }
    require(room, "The model", needs, advice)


def _size(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.3g} MB"


def _lines(path: str) -> list[str]:
    """Nothing, on a system that has no such file."""
    with contextlib.suppress(OSError):
        return (_ROOT / path).read_text().splitlines()
    return []


def _swap() -> int:
    return sum(1024 * int(x.split()[1]) for x in _lines("proc/meminfo") if "SwapTotal:" in x)


def _group_limits() -> Iterator[int]:
    """The limits of this process's control group and of those above it, in either version."""
    files = {"": "{}/memory.max", "memory": "memory/{}/memory.limit_in_bytes"}
    for line in _lines("proc/self/cgroup"):
        _, controller, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents) if controller in files else ():
            limits = _lines(f"sys/fs/cgroup/{files[controller].format(folder)}")
            yield from map(int, filter(str.isdigit, limits))
