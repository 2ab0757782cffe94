"""What a program is compiled for."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from meshipu.errors import UserError, suggest
from meshipu.ir import timetable
from meshipu.ir.layout import Layout, axes_text, read_axes
from meshipu.ir.types import Symbol

SHARDING_LEVELS = ("optimizer", "weights")


@dataclass(frozen=True)
class Options:
    """How a batch goes through the stages, and how they save memory. None changes the answer."""

    micro_batches: int = 1
    schedule: str = "interleaved"
    recompute: bool = False
    shard_state: str | None = None

    @classmethod
    def parse(
        cls, micro_batches: Any, schedule: Any, recompute: Any, shard_state: Any = None
    ) -> "Options":
        """Checks a user's arguments. None stands for the default."""
        count = cls.micro_batches if micro_batches is None else micro_batches
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 1:
            raise UserError(f"micro_batches is {count!r}; it must be a whole number, at least 1.")
        if recompute not in (None, False, True):
            raise UserError(f"recompute is {recompute!r}; it must be True or False.")
        name = timetable.check_name(cls.schedule if schedule is None else schedule)
        sharding = None if shard_state is None else check_sharding(shard_state)
        return cls(int(count), name, bool(recompute), sharding)

    @property
    def shard_level(self) -> str | None:
        """One of `SHARDING_LEVELS`, if state is sharded."""
        return self.shard_state and self.shard_state.partition(":")[0]

    @property
    def shard_axes(self) -> tuple[str, ...]:
        """The axes that `shard_state` names. If it names none, it means all of the batch's."""
        _, _, axes = (self.shard_state or "").partition(":")
        return read_axes(axes) if axes else ()


def check_sharding(given: Any) -> str:
    """Returns a level, perhaps with axes as in "weights:a+b", or raises UserError."""
    level, colon, rest = (part.strip() for part in str(given).partition(":"))
    if not isinstance(given, str) or level not in SHARDING_LEVELS:
        raise UserError(
            f"shard_state is {given!r}.{suggest(level, SHARDING_LEVELS)} Use 'optimizer' to split "
            "the optimizer's state among the replicas, or 'weights' to split the weights too."
        )
    axes = read_axes(rest) if colon else ()
    if "" in axes or len(set(axes)) < len(axes):
        raise UserError(
            f"shard_state is {given!r}. After the colon, name each axis to shard over once, as in "
            f"'{level}:rows' or '{level}:rows+cols'."
        )
    return level + colon + axes_text(axes)


@dataclass(frozen=True)
class GivenOptions:
    """The options that a user has set. None leaves one to a stored run, a search or the default.

    A `shard_state` of "none" asks for the state to be kept whole.
    """

    micro_batches: int | None = None
    schedule: str | None = None
    recompute: bool | None = None
    shard_state: str | None = None

    def over(self, others: "GivenOptions") -> "GivenOptions":
        """Takes from `others` what these leave open."""
        return replace(others, **{name: x for name, x in vars(self).items() if x is not None})

    @property
    def arguments(self) -> dict[str, Any]:
        """As `Lowering` and the estimators take them."""
        return vars(self) | ({"shard_state": None} if self.shard_state == "none" else {})

    @property
    def settled(self) -> Options:
        """With defaults for all that is open."""
        return Options.parse(**self.arguments)


OPTION_NAMES = tuple(x.name for x in fields(Options))


@dataclass(frozen=True)
class Context:
    """What every pass is told, besides its program.

    Attributes:
        layout: With the `stage` axis, if there is one.
        homes: The stage of each variable that another program has placed already.
    """

    layout: Layout = field(default_factory=Layout)
    options: Options = field(default_factory=Options)
    homes: Mapping[Symbol, int] = field(default_factory=dict)

    @property
    def is_plain(self) -> bool:
        """Whether there is one stage, one micro-batch, and no saving of memory."""
        options = self.options
        saves_memory = options.recompute or options.shard_state
        return self.layout.mesh.stages == options.micro_batches == 1 and not saves_memory
