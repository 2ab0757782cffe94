"""Expands `--flagfile`.

Abseil's own reader takes a byte-order mark, a quote or a trailing comment as part of a flag, and
finds files only from the current folder. This one also finds the files that ship with meshipu.
"""

import re
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from meshipu.data import read_text
from meshipu.errors import UserError, suggest

_QUOTED = "\"[^\"]*\"|'[^']*'|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019"
# A value ends at a comment, at the next flag, or at a shell's line continuation.
_FLAG = re.compile(
    rf"""(?:--?|[\u2013\u2014])(?P<name>[A-Za-z][\w-]*)
         (?:(?:\s*=\s*?|\s+(?![\s#\\]|--))(?:\s*(?P<quoted>{_QUOTED})|(?P<plain>.*?)))??
         (?:\s+(?=--[A-Za-z])|\s+\#.*|\s+\\|$)""",
    re.VERBOSE,
)


class Argument(NamedTuple):
    """One word of the command line, and the "FILE, line N" that it came from, if any."""

    text: str
    origin: str | None = None


def shipped() -> dict[str, Path]:
    """The flag files that are installed with meshipu, by name."""
    folder = Path(str(resources.files("meshipu.flags")))
    return {path.stem: path for path in sorted(folder.glob("*.flags"))}


def expand(words: Sequence[str]) -> list[Argument]:
    """Puts each flag file's flags in its place, so that later flags override earlier ones."""
    return list(_expand(iter(Argument(word) for word in words), Path(), ()))


def _expand(
    arguments: Iterator[Argument], folder: Path, parents: tuple[Path, ...]
) -> Iterator[Argument]:
    for argument in arguments:
        flag, equals, name = argument.text.partition("=")
        if flag not in ("--flagfile", "-flagfile"):
            yield argument
            continue
        if not equals and not argument.origin:
            name = next(arguments, Argument("")).text
        path = _find(name, folder)
        if path.resolve() in parents:
            raise UserError(f"{argument.origin}: the flag file {path} includes itself.")
        yield from _expand(_read(path), path.parent, (*parents, path.resolve()))


def _find(name: str, folder: Path) -> Path:
    path = Path(name).expanduser()
    for candidate in (folder / path, path):
        if candidate.exists() and not candidate.is_dir():
            return candidate
    built_in = shipped()
    short = name.removeprefix("flags/").removesuffix(".flags")
    if short in built_in:
        return built_in[short]
    beside = [other.name for other in (folder / path).parent.glob("*.flags")]
    raise UserError(
        f"There is no flag file {name!r}.{suggest(path.name, [*beside, *built_in])} "
        f"Give a path, or one of: {', '.join(built_in)}."
    )


def _read(path: Path) -> Iterator[Argument]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        origin = f"{path}, line {number}"
        rest = line.strip()
        while rest and not rest.startswith(("#", "//")):
            match = _FLAG.match(rest)
            if not match:
                raise UserError(f"{origin}: cannot read {rest!r}. Write --name=value.")
            value = match["quoted"][1:-1] if match["quoted"] else match["plain"]
            suffix = "" if value is None else f"={value if match['quoted'] else value.strip()}"
            yield Argument(f"--{match['name']}{suffix}", origin)
            rest = rest[match.end() :].strip()
