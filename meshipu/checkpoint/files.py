"""Which files make a checkpoint, and which checkpoints a folder holds."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import CheckpointError, reaching
from meshipu.paths import AnyPath, PathLike, Url, as_path
from meshipu.runtime import servers

BASENAME = "model.ckpt"
STATE_FILE = "checkpoint"

_DATA = r"\.data-\d{5}-of-\d{5}"
_RECORD = ".meshipu.json"
_MARKER = ".meshipu.incomplete"
_READERS = ".meshipu.reader"
_WILDCARD = re.compile(r"[*?\[]")
_PART = re.compile(rf"(?P<name>.+?)({_DATA}|\.index|\.meta|{re.escape(_RECORD)})")


@dataclass(frozen=True)
class Checkpoint:
    """The files that share one prefix, such as `run/model.ckpt-20`."""

    prefix: AnyPath

    @property
    def step(self) -> int | None:
        """The step in the name, if there is one."""
        match = re.search(r"-(\d+)$", self.prefix.name)
        return int(match[1]) if match else None

    @property
    def index(self) -> AnyPath:
        return self.part(".index")

    @property
    def record(self) -> AnyPath:
        return self.part(_RECORD)

    @property
    def marker(self) -> AnyPath:
        """Exists while the checkpoint is being written or deleted."""
        return self.part(_MARKER)

    @property
    def readers(self) -> AnyPath:
        """The name that its readers claim, where there are no locks."""
        return self.part(_READERS)

    @property
    def has_our_name(self) -> bool:
        return self.prefix.name == f"{BASENAME}-{self.step}"

    def part(self, suffix: str) -> AnyPath:
        return self.prefix.with_name(self.prefix.name + suffix)

    def files(self) -> list[AnyPath]:
        matches = map(_PART.fullmatch, _names(self.prefix.parent))
        return [self.prefix.parent / m[0] for m in matches if m and m["name"] == self.prefix.name]

    def data_files(self) -> list[AnyPath]:
        return [path for path in self.files() if re.fullmatch(_DATA, path.suffix)]

    def __str__(self) -> str:
        return str(self.prefix)


def has_wildcard(path: PathLike) -> bool:
    return bool(_WILDCARD.search(os.fsdecode(path)))


def is_ours_to_read(path: PathLike) -> bool:
    """False if it is a pattern, in TensorFlow's first format, or a folder that points elsewhere."""
    if has_wildcard(path):
        return False
    place = checked_path(path)
    with reaching(place):
        if place.is_dir():
            return any(place.glob("*.index")) or not tf.train.latest_checkpoint(str(place))
        if _PART.fullmatch(place.name) or not place.is_file():
            return True
    try:
        tf.train.NewCheckpointReader(str(place))
    except tf.errors.OpError:
        return True  # Our own message says what is nearby.
    return False


def checked_path(path: PathLike | Url) -> AnyPath:
    """Refuses a path at which TensorFlow's own reader would find nothing."""
    place = as_path(path)
    if found := _WILDCARD.search(str(place)):
        raise CheckpointError(
            f"TensorFlow reads the {found[0]!r} in '{place}' as a wildcard, and would not find the "
            "checkpoints there. Use a path without *, ? or [."
        )
    if isinstance(place, Path):
        # A worker may have been started in another folder.
        return place.absolute() if servers.workers() else place
    if place.scheme not in (known := tf.io.gfile.get_registered_schemes()):
        raise CheckpointError(
            f"TensorFlow has no file system for '{place}'. Use a local folder, or a URL that "
            f"starts with one of: {', '.join(sorted(f'{x}://' for x in known if x))}."
        )
    if not place.name:
        raise CheckpointError(f"'{place}' names no folder. Add one, as in '{place}runs/first'.")
    return place


def list_checkpoints(folder: AnyPath) -> list[Checkpoint]:
    """Returns the finished checkpoints, whole or damaged, oldest first.

    The files decide, not the state file: it may be lost, empty or one save behind.
    """
    names = _names(folder)
    found = set()
    for match in filter(None, map(_PART.fullmatch, names)):
        # A lone `words.index` or `notes.meta` is somebody else's file.
        if "ckpt" in match["name"] or match[2].startswith(".data"):
            found.add(match["name"])
    finished = [Checkpoint(folder / name) for name in sorted(found) if name + _MARKER not in names]
    return sorted(finished, key=lambda each: -1 if each.step is None else each.step)


def list_run(folder: AnyPath) -> list[Checkpoint]:
    """Returns the checkpoints of the folder's own run, without copies or pretrained weights.

    A stock run may use another name. The state file tells which, and without it the steps do.
    """
    checkpoints, listed = list_checkpoints(folder), read_state(folder)
    own = [each for each in checkpoints if each.has_our_name or each.prefix.name in listed]
    return own or [each for each in checkpoints if each.step is not None]


def read_state(folder: AnyPath) -> list[str]:
    """Returns the names in TensorFlow's state file, the newest last; none if it is unreadable."""
    try:
        state = tf.train.get_checkpoint_state(str(folder))
        if state is None and isinstance(file := folder / STATE_FILE, Url):
            # TensorFlow hides a failed request. This raises it, unless it has passed.
            with reaching(file), contextlib.suppress(FileNotFoundError):
                file.read_bytes()
                state = tf.train.get_checkpoint_state(str(folder))
    except CheckpointError:
        raise
    except ValueError:
        return []
    paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []
    return [os.path.basename(path) for path in paths]


def list_unfinished(folder: AnyPath) -> list[Checkpoint]:
    """Returns the checkpoints whose writing or deleting has begun and not ended."""
    marked = [name for name in _names(folder) if name.endswith(_MARKER)]
    return [Checkpoint(folder / name.removesuffix(_MARKER)) for name in marked]


def list_lone_records(folder: AnyPath) -> list[Checkpoint]:
    """Returns the checkpoints of which only the record is left."""
    matches = filter(None, map(_PART.fullmatch, _names(folder)))
    with_more = {match["name"] for match in matches if match[2] != _RECORD}
    return [each for each in list_checkpoints(folder) if each.prefix.name not in with_more]


def _names(folder: AnyPath) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"Cannot read the folder '{folder}': {error.strerror}.") from error
