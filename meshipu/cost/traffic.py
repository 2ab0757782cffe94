"""What a run sends between devices."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

# The kind of a transfer from one pipeline stage to another.
SEND = "send"


class Collective(NamedTuple):
    """One collective of a run: `tensors` travel together, and each device offers `bytes`.

    The devices of `stage` take part, `times` times a run. The kind "send" goes from that stage
    to another.
    """

    kind: str
    axes: tuple[str, ...]
    tensors: int
    bytes: int
    operation: str
    stage: int = 0
    times: int = 1


def bytes_by_axis(traffic: Iterable[Collective]) -> dict[str, int]:
    sent: dict[str, int] = collections.Counter()
    for collective in traffic:
        for axis in collective.axes:
            sent[axis] += collective.bytes * collective.times
    return sent
