"""How many checkpoints a folder keeps, when several parts of a program have a say."""

from collections.abc import Iterable
from dataclasses import dataclass

# TensorFlow's defaults. Every config and saver has them, so they ask for nothing.
DEFAULT_NEWEST = 5
DEFAULT_HOURS = 10_000


class Asked(int):
    """A number of checkpoints that the user is known to have chosen, even if it is the default."""


@dataclass(frozen=True)
class Retention:
    """What has been asked for. None means that nothing has.

    Attributes:
        newest: How many recent checkpoints to keep; 0 for all.
        every_hours: Also keep one checkpoint, for good, from each span of this length.
        since: When the present span began, in seconds since 1970.
    """

    newest: int | None = None
    every_hours: float | None = None
    since: float | None = None

    @classmethod
    def most_generous(cls, requests: Iterable[tuple[int | None, float | None]]) -> "Retention":
        """Joins pairs of TensorFlow's `max_to_keep` and `keep_checkpoint_every_n_hours`."""
        requests = list(requests)
        counts = [int(n or 0) for n, _ in requests if n != DEFAULT_NEWEST or isinstance(n, Asked)]
        spans = [hours for _, hours in requests if hours and hours != DEFAULT_HOURS]
        return cls(0 if 0 in counts else max(counts, default=None), min(spans, default=None))

    def over(self, earlier: "Retention") -> "Retention":
        """Keeps what an earlier run asked for, wherever this one is silent."""
        newest = earlier.newest if self.newest is None else self.newest
        return Retention(newest, self.every_hours or earlier.every_hours, earlier.since)
