"""What a process has configured: its IPU devices, and their random streams."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from meshipu.errors import UserError

_IPU_DEVICE = re.compile(r"(?:^|/)(?:device:)?IPU(?::(\d+|\*))?$", re.IGNORECASE)


@dataclass(frozen=True)
class System:
    """The options that matter without the hardware.

    Attributes:
        ipus: How many IPUs make up `/device:IPU:0`, `/device:IPU:1` and so on.
        allow_recompute: Whether pipelines compute activations again rather than store them.
        legacy: Whether the options came from `utils.create_ipu_config`.
    """

    ipus: tuple[int, ...] = (1,)
    allow_recompute: bool = False
    legacy: bool = False

    def span(self, ordinal: int) -> range:
        """The numbers of the IPUs in one device."""
        if ordinal >= len(self.ipus):
            raise UserError(
                f"The program uses /device:IPU:{ordinal}, but the last configured device is "
                f"/device:IPU:{len(self.ipus) - 1}. Set auto_select_ipus to a list with an "
                f"entry for each device, such as {[1] * (ordinal + 1)}, before the first run."
            )
        return range(sum(self.ipus[:ordinal]), sum(self.ipus[: ordinal + 1]))


@dataclass(frozen=True)
class Stream:
    """The random stream of a device since it was last restarted."""

    seed: int
    identical_replicas: bool
    runs: Iterator[int] = field(default_factory=itertools.count)


_system: System | None = None
_streams: dict[int, Stream] = {}


def configure(system: System | None) -> None:
    """Replaces the configuration. None clears it, and the streams too."""
    global _system
    _system = system
    if system is None:
        _streams.clear()


def is_configured() -> bool:
    return _system is not None


def current() -> System:
    return _system or System()


def restart_stream(seed: int, ordinal: int, identical_replicas: bool) -> None:
    _streams[ordinal] = Stream(seed, identical_replicas)


def stream(ordinal: int) -> Stream | None:
    return _streams.get(ordinal)


def ordinal_of(device: str) -> int | None:
    """The n of `/device:IPU:n`, or None for another kind of device."""
    match = _IPU_DEVICE.search(device)
    return match and (int(match[1]) if (match[1] or "*") != "*" else 0)
