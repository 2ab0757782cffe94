"""The record beside each checkpoint: what is needed, besides tensors, to go on from it."""

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from meshipu.checkpoint.errors import CheckpointError
from meshipu.checkpoint.retention import Retention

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
    "data_seed": int | None,
    "bookmark": dict | None,
    "pipelines": list | None,
    "data_place": list | None,
    "draws": int | None,
    "retention": dict | None,
}


@dataclass(frozen=True)
class Bookmark:
    """Digests by which to know again the input that training has left unfinished.

    Attributes:
        first: Of the first batch.
        last: Of the last batch taken, if that is known.
        pipeline: Of the ops that make the batches. None if they come from a Python generator.
    """

    first: int
    last: int | None
    pipeline: str | None


@dataclass(frozen=True)
class Record:
    """Plain JSON data. Nothing in it is ever run.

    Attributes:
        step: The global step.
        seed: The seed of the run.
        data_position: The batches taken in this pass over the input.
        model: The name of the model function, for people to read.
        settings: Whatever the trainer was given to keep.
        mesh_shape: The mesh that wrote the checkpoint. Any other can read it.
        layout: That mesh's layout rules.
        batch_size: Examples in a training batch.
        features: The `dtype` and `shape` of one example, as a dict of those two, or a dict of
            such dicts under `named` when the features are a dict.
        dimensions: Each variable's dimension names.
        data_seed: The seed of this pass over the input.
        bookmark: Identifies the input, if `data_position` is not 0.
        pipelines: Digests of the inputs that have been read with `data_seed`.
        data_place: Where an input that keeps its own place was, in its own terms.
        draws: The runs so far that have drawn from `tf.random`.
        retention: Which checkpoints the run has been asked to keep.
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
    # The trainer's own bookkeeping, which does not describe the model.
    data_seed: int | None = field(default=None, compare=False)
    bookmark: Bookmark | None = field(default=None, compare=False)
    pipelines: list[str] = field(default_factory=list, compare=False)
    data_place: list[int] | None = field(default=None, compare=False)
    draws: int | None = field(default=None, compare=False)
    retention: Retention | None = field(default=None, compare=False)

    def moved_to(self, step: int) -> "Record":
        """The record that a later step would have had, at one batch a step."""
        steps = step - self.step
        return dataclasses.replace(
            self,
            step=step,
            data_position=self.data_position + steps,
            bookmark=self.bookmark and dataclasses.replace(self.bookmark, last=None),
            draws=None if self.draws is None else self.draws + steps,
        )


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
    for name, part in (("bookmark", Bookmark), ("retention", Retention)):
        try:
            content[name] = content.get(name) and _from_keys(part, content[name])
        except TypeError:
            raise ValueError(f"its {name} is {content[name]!r}") from None
    return _from_keys(Record, content)


def _from_keys(kind: Any, content: Any) -> Any:
    return kind(**{x.name: content[x.name] for x in dataclasses.fields(kind) if x.name in content})
