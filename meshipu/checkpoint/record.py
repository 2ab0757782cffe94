"""The record beside each checkpoint: what is needed, besides tensors, to go on from it."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from meshipu.checkpoint.errors import CheckpointError

FORMAT = "meshipu.checkpoint"
VERSION = 1

_TYPES: dict[str, Any] = {
    "version": int,
    "step": int,
    "seed": int | None,
    "data_position": int,
    "mesh_shape": str | None,
    "layout": str | None,
    "batch_size": int | None,
    "features": dict | None,
    "dimensions": dict,
}


@dataclass(frozen=True)
class Record:
    """Plain JSON data. Nothing in it is ever run.

    Attributes:
        step: The global step.
        seed: The seed of the run.
        data_position: The steps taken since the input last ran out.
        model: The name of the model function, for people to read.
        settings: Whatever the trainer was given to keep.
        mesh_shape: The mesh that wrote the checkpoint. Any other can read it.
        layout: That mesh's layout rules.
        batch_size: Examples in a training batch.
        features: The `dtype` and `shape` of one example, as a dict of those two, or a dict of
            such dicts under `named` when the features are a dict.
        dimensions: Each variable's dimension names.
    """

    step: int = 0
    seed: int | None = None
    data_position: int = 0
    model: str | None = None
    settings: Any = None
    mesh_shape: str | None = None
    layout: str | None = None
    batch_size: int | None = None
    features: dict[str, Any] | None = None
    dimensions: dict[str, list[str]] = field(default_factory=dict)


def to_json(record: Record) -> str:
    content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(record)}
    return json.dumps(content, indent=1) + "\n"


def from_json(text: str | bytes, source: str) -> Record:
    """Reads a record. Unknown keys are skipped, so that a version can gain optional ones.

    Raises:
        CheckpointError: The record is of a later version.
        ValueError: The text is not a record.
    """
    content = json.loads(text)
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"its format is not {FORMAT!r}")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"'{source}' has version {version}, and this meshipu reads up to version "
            f"{VERSION}. Upgrade meshipu."
        )
    for name, kind in _TYPES.items():
        if not isinstance(content.get(name), kind):
            raise ValueError(f"its {name} is {content.get(name)!r}")
    known = {each.name for each in dataclasses.fields(Record)}
    return Record(**{name: value for name, value in content.items() if name in known})
