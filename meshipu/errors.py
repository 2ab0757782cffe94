"""The errors and warnings that a user's own input can cause."""

import difflib
import importlib
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, Self


class UserError(ValueError):
    """A mistake in the user's input. The message says what is wrong and what would work.

    Attributes:
        line: Where in the user's model it was made, as in "net.py, line 3", if that is known.
        details: Lines to show below the message.
    """

    line = ""
    details: Sequence[str] = ()

    def at(self, line: str) -> Self:
        """Notes the model's line, unless one is known."""
        self.line = self.line or line
        return self

    def __str__(self) -> str:
        return "\n".join([f"{self.line}: " * bool(self.line) + self._message(), *self.details])

    def _message(self) -> str:
        return super().__str__()


class LayoutError(UserError):
    """A mesh shape, layout or device list that cannot be used."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems: Sequence[str] = problems

    def _message(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"The mesh and layout have {len(self.problems)} problems:"]
        return "\n".join([*lines, *(f"  - {problem}" for problem in self.problems)])


class LayoutWarning(UserWarning):
    """A mesh axis or layout rule that has no effect."""


def check_count(name: str, value: Any, least: int = 1) -> int | None:
    """Returns an optional whole number, or says why `value` is not one."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise UserError(f"{name} is {value!r}; it must be a whole number, at least {least}.")
    return int(value)


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Returns a module that only an optional extra installs, or says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{purpose} needs the package {error.name}. Run: pip install 'meshipu[{extra}]'"
        ) from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the known name nearest to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(known)}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
