"""What the command line keeps in a checkpoint's record, so that later commands need no flags."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from meshipu import durable
from meshipu.cli.recipes import Param
from meshipu.data.files import read_bytes
from meshipu.errors import UserError, suggest
from meshipu.passes.options import OPTION_NAMES, GivenOptions
from meshipu.paths import AnyPath

_VERSION_KEY = "command_line"
_VERSION = 1
_OPTIONAL = ("files", "eval_every", "eval_batches", "plain")
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Settings:
    """Everything but the layout that decides what a run computes, and how it is pipelined."""

    model: str
    params: Mapping[str, Param]
    data: str | None
    data_fingerprint: str
    example: str  # The types and shapes of one example's features.
    batch_size: int
    seed: int
    loss_scale: str | None
    train_steps: int
    # These are stored only if they are set.
    options: GivenOptions = field(default_factory=GivenOptions)
    files: Sequence[str] | None = None  # The params that name a file in the model directory.
    eval_every: int | None = None
    eval_batches: int | None = None
    plain: bool | None = None  # The data is text, and no chats.

    @property
    def is_packed(self) -> bool:
        """Whether the run reads `Documents`."""
        return "'positions'" in self.example

    @property
    def is_import(self) -> bool:
        """Whether `meshipu import` wrote them, so that there has been no data."""
        return not self.data_fingerprint

    def to_json(self) -> dict[str, Any]:
        required = {name: getattr(self, name) for name in _required()}
        optional = self.options.arguments | {name: getattr(self, name) for name in _OPTIONAL}
        own = required | {"params": self._stored_params()}
        return {_VERSION_KEY: _VERSION, **own, **{k: v for k, v in optional.items() if v}}

    @classmethod
    def from_json(cls, stored: Any, folder: AnyPath) -> "Settings | None":
        """Returns None for the settings of a run that the command line did not start."""
        if not isinstance(stored, Mapping) or _VERSION_KEY not in stored:
            return None
        if stored[_VERSION_KEY] != _VERSION or not stored.keys() >= set(_required()):
            raise UserError(
                f"The settings in {folder} are not of version {_VERSION}, the one that this "
                "meshipu reads. Upgrade meshipu."
            )
        known = {name: stored[name] for name in _required()}
        params = known["params"] = dict(stored["params"])
        for name in stored.get("files", ()):
            params[name] = str(folder / Path(params[name]).name)
        options = GivenOptions(*map(stored.get, OPTION_NAMES))
        known |= {name: stored.get(name) for name in _OPTIONAL}
        return cls(**known, options=options)

    def keep_files(self, folder: AnyPath) -> None:
        """Copies the files that `params` name into the model directory, which then stands alone."""
        stored = self._stored_params()
        for name in self.files or ():
            if not (kept := folder / str(stored[name])).exists():
                folder.mkdir(parents=True, exist_ok=True)
                durable.replace(kept, read_bytes(str(self.params[name]), unpack=False))

    def _stored_params(self) -> dict[str, Param]:
        """A file is named after its contents, so each checkpoint finds the one that it had."""
        params = dict(self.params)
        for name in self.files or ():
            path = str(params[name])
            digest = hashlib.sha256(read_bytes(path, unpack=False)).hexdigest()[:16]
            params[name] = f"{name}-{digest}{Path(path).suffix}"
        return params

    def changes_from(self, earlier: "Settings") -> list[str]:
        """Describes each difference that would make a resumed run depart from the first one."""
        before = {
            name: Path(str(value)).name if name in (earlier.files or ()) else value
            for name, value in earlier.params.items()
        }
        pairs = {
            "--model": (model_name(earlier.model), model_name(self.model)),
            "--batch_size": (earlier.batch_size, self.batch_size),
            "--seed": (earlier.seed, self.seed),
            "--loss_scale": (earlier.loss_scale or "the default", self.loss_scale or "the default"),
            **{
                f"parameter {name}": (before[name], value)
                for name, value in self._stored_params().items()
                if name in before
            },
        }
        changes = [
            f"{name} was {old}, and is now {new}"
            for name, (old, new) in pairs.items()
            if old != new
        ]
        if self.data_fingerprint != earlier.data_fingerprint:
            old, new = (run.data or "the model's own data" for run in (earlier, self))
            changes.append(
                f"the contents of {new} have changed"
                if old == new
                else f"--data was {old}, and is now {new}"
            )
        return changes


def _required() -> list[str]:
    return [x.name for x in dataclasses.fields(Settings) if x.name not in ("options", *_OPTIONAL)]


def model_name(model: str) -> str:
    """A `--model` value without its folder, which may change between runs."""
    return Path(model).name


def resolve_params(
    model: str, defaults: Mapping[str, Param], stored: Mapping[str, Param], texts: Mapping[str, str]
) -> dict[str, Param]:
    """Flags override stored values, which override defaults. A default gives the type."""
    params = {**defaults, **{name: value for name, value in stored.items() if name in defaults}}
    problems = []
    for name, text in texts.items():
        if name not in defaults:
            known = ", ".join(f"{key}={value}" for key, value in defaults.items())
            advice = (
                f"{suggest(name, defaults)} Its parameters are: {known}."
                if defaults
                else f" Declare it with @meshipu.recipe(params={{{name!r}: DEFAULT}})."
            )
            problems.append(f"Model {model_name(model)} has no parameter {name!r}.{advice}")
            continue
        try:
            params[name] = _convert(text, defaults[name])
        except (ValueError, KeyError):
            kind = {bool: "true or false", int: "a whole number"}.get(type(defaults[name]))
            problems.append(f"Parameter {name} takes {kind or 'a finite number'}, not {text!r}.")
    if problems:
        raise UserError("\n".join(problems))
    return params


def _convert(text: str, default: Param) -> Param:
    if isinstance(default, bool):
        return _TRUTH[text.lower()]
    value = type(default)(text)
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(text)
    return value
