"""What the command line keeps in a checkpoint's record, so that later commands need no flags."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshipu.cli.recipes import Param
from meshipu.errors import UserError, suggest

_VERSION_KEY = "command_line"
_VERSION = 1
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
    # The stored settings of a run may lack these.
    micro_batches: int | None = None
    schedule: str | None = None
    recompute: bool | None = None

    def to_json(self) -> dict[str, Any]:
        optional = {field.name for field in dataclasses.fields(self) if field.default is None}
        items = dataclasses.asdict(self).items()
        return {_VERSION_KEY: _VERSION, **{k: v for k, v in items if v or k not in optional}}

    @classmethod
    def from_json(cls, stored: Any, folder: Path) -> "Settings | None":
        """Returns None for the settings of a run that the command line did not start."""
        if not isinstance(stored, Mapping) or _VERSION_KEY not in stored:
            return None
        fields = dataclasses.fields(cls)
        required = {field.name for field in fields if field.default is dataclasses.MISSING}
        if stored[_VERSION_KEY] != _VERSION or not stored.keys() >= required:
            raise UserError(
                f"The settings in {folder} are not of version {_VERSION}, the one that this "
                "meshipu reads. Upgrade meshipu."
            )
        return cls(**{field.name: stored[field.name] for field in fields if field.name in stored})

    def changes_from(self, earlier: "Settings") -> list[str]:
        """Describes each difference that would make a resumed run depart from the first one."""
        pairs = {
            "--model": (model_name(earlier.model), model_name(self.model)),
            "--batch_size": (earlier.batch_size, self.batch_size),
            "--seed": (earlier.seed, self.seed),
            "--loss_scale": (earlier.loss_scale or "the default", self.loss_scale or "the default"),
            **{
                f"parameter {name}": (earlier.params[name], value)
                for name, value in self.params.items()
                if name in earlier.params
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
