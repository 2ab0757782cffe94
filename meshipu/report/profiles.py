"""Reads and writes hardware profiles, which are small TOML files."""

import dataclasses
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from typing import Any

from meshipu.cost.hardware import Hardware, Link, assumed_hardware
from meshipu.cost.makers import PROFILES
from meshipu.data import read_text
from meshipu.errors import UserError, suggest

Profile = Hardware | str | os.PathLike[str] | None

VERSION = 1
_VERSION_KEY = "meshipu_hardware"
_LINKS = ("inside_host", "between_hosts")
_COUNTS = ("shared_cores", "devices_per_host", "torus_dimensions")
_CHOICES = f"the path of a profile, or one of: {', '.join(PROFILES)}."
_UNITS = {
    "memory": "bytes",
    "flops": "operations a second",
    "bandwidth": "bytes a second",
    "latency": "seconds",
}
# Anything beyond these was surely written in gigabytes, teraflops or microseconds.
_LEAST_AMOUNT, _LONGEST_LATENCY = 1e5, 0.5


def resolve(profile: Profile) -> Hardware:
    if profile is None:
        return assumed_hardware()
    if not isinstance(profile, Hardware | str | os.PathLike):
        raise UserError(f"hardware is {profile!r}. Give a Hardware, {_CHOICES}")
    if isinstance(profile, Hardware):
        _check(_table(profile), "The hardware")
        return profile
    name = os.fspath(profile).lower()
    if os.path.isfile(profile):
        return read(profile)
    if name in PROFILES:
        return PROFILES[name]
    if re.fullmatch(r"[\w -]+", name):
        raise UserError(
            f"There is no hardware {os.fspath(profile)!r}.{suggest(name, PROFILES)} Give {_CHOICES}"
        )
    return read(profile)


def read(path: str | os.PathLike[str]) -> Hardware:
    """Raises UserError with all that is wrong with the file."""
    try:
        table = tomllib.loads(read_text(path).replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        raise UserError(
            f"{path} is not TOML: {error}. Write NAME = VALUE, with numbers such as 1.5e9."
        ) from None
    if _VERSION_KEY not in table:
        raise UserError(
            f"{path} is no hardware profile: it does not start with {_VERSION_KEY} = {VERSION}. "
            "`meshipu hardware` writes one."
        )
    if (version := table.pop(_VERSION_KEY)) != VERSION:
        advice = "Write numbers without quotes." if isinstance(version, str) else "Upgrade meshipu."
        raise UserError(f"{path} has version {version!r}, and this one reads {VERSION}. {advice}")
    table["name"] = table.get("name") or os.path.basename(path)
    _check(table, f"The hardware profile {path}")
    table.update({name: Link(**table[name]) for name in _LINKS if name in table})
    return Hardware(**table)


def _table(hardware: Hardware) -> dict[str, Any]:
    return {name: x for name, x in dataclasses.asdict(hardware).items() if x is not None}


def _check(table: Mapping[str, Any], subject: str) -> None:
    if problems := list(_problems(table, Hardware, "")):
        raise UserError("\n  - ".join([f"{subject} is wrong:", *problems]))


def _problems(table: Mapping[str, Any], kind: type, prefix: str) -> Iterator[str]:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name, field in fields.items():
        if name not in table and field.default is dataclasses.MISSING:
            yield f"{prefix}{name} is missing."
    for name, value in table.items():
        said = f"{prefix}{name} is {value!r}; it must be"
        if name not in fields:
            misplaced = prefix and name in Hardware.__dataclass_fields__
            advice = " Move it above the first [section]." if misplaced else suggest(name, fields)
            yield f"There is no setting {prefix}{name}.{advice}"
        elif name in _LINKS:
            if isinstance(value, dict):
                yield from _problems(value, Link, f"{name}.")
            else:
                yield f"{said} a section, [{name}], with a bandwidth and a latency."
        elif name == "name":
            if not isinstance(value, str) or len(value.splitlines()) > 1:
                yield f"{said} one line of text, in quotes."
        elif name in _COUNTS:
            if type(value) is not int or value < 1:
                yield f"{said} a whole number, at least 1."
        else:
            is_time = name.endswith("latency")
            low, high = (0, _LONGEST_LATENCY) if is_time else (_LEAST_AMOUNT, math.inf)
            if (
                isinstance(value, bool)
                or not isinstance(value, int | float)
                or not low <= value < high
            ):
                yield f"{said} a number of {_unit(name)}, such as {'5e-6' if is_time else '8e10'}."


def _unit(name: str) -> str:
    return _UNITS[name.rpartition("_")[2]]


def to_text(hardware: Hardware) -> str:
    def lines(table: Mapping[str, Any]) -> Iterator[str]:
        for name, value in table.items():
            if name in (*_COUNTS, "name"):
                yield f"{name} = {json.dumps(value, ensure_ascii=False)}"
            else:
                yield f"{name} = {value:.3g}  # {_unit(name)}"

    table = _table(hardware)
    links = {name: table.pop(name) for name in _LINKS if name in table}
    sections = [line for name, link in links.items() for line in ("", f"[{name}]", *lines(link))]
    return "\n".join([f"{_VERSION_KEY} = {VERSION}", *lines(table), *sections]) + "\n"
