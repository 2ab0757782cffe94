"""Which files make a checkpoint, and which checkpoints a folder holds."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import CheckpointError
from meshipu.runtime import servers

BASENAME = "model.ckpt"
STATE_FILE = "checkpoint"

_DATA = r"\.data-\d{5}-of-\d{5}"
_RECORD = ".meshipu.json"
_MARKER = ".meshipu.incomplete"
_PART = re.compile(rf"(?P<name>.+?)({_DATA}|\.index|\.meta|{re.escape(_RECORD)})")

PathLike = str | bytes | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """The files that share one prefix, such as `run/model.ckpt-20`."""

    prefix: Path

    @property
    def step(self) -> int | None:
        """The step in the name, if there is one."""
        match = re.search(r"-(\d+)$", self.prefix.name)
        return int(match[1]) if match else None

    @property
    def index(self) -> Path:
        return Path(f"{self.prefix}.index")

    @property
    def record(self) -> Path:
        return Path(f"{self.prefix}{_RECORD}")

    @property
    def marker(self) -> Path:
        """Exists while the checkpoint is being written or deleted."""
        return Path(f"{self.prefix}{_MARKER}")

    @property
    def has_our_name(self) -> bool:
        return self.prefix.name == f"{BASENAME}-{self.step}"

    def files(self) -> list[Path]:
        matches = map(_PART.fullmatch, _names(self.prefix.parent))
        return [self.prefix.parent / m[0] for m in matches if m and m["name"] == self.prefix.name]

    def data_files(self) -> list[Path]:
        return [path for path in self.files() if re.fullmatch(_DATA, path.suffix)]

    def __str__(self) -> str:
        return str(self.prefix)


def is_local(path: PathLike) -> bool:
    """Whether `local_path` accepts it."""
    return not re.search(r"^\w+://|[*?\[]", os.fsdecode(path))


def is_ours_to_read(path: PathLike) -> bool:
    """False if it is remote, in TensorFlow's first format, or a folder that points elsewhere."""
    if not is_local(path):
        return False
    place = Path(os.fsdecode(path))
    if place.is_dir():
        return any(place.glob("*.index")) or not tf.train.latest_checkpoint(str(place))
    if _PART.fullmatch(place.name) or not place.is_file():
        return True
    try:
        tf.train.NewCheckpointReader(str(place))
    except tf.errors.OpError:
        return True  # Our own message says what is nearby.
    return False


def local_path(path: PathLike) -> Path:
    """Refuses a path on which locks, renames or TensorFlow's own reader would not work."""
    text = os.fsdecode(path)
    if re.match(r"\w+://", text):
        raise CheckpointError(f"'{text}' is not a local path. Use a local or mounted folder.")
    if found := re.search(r"[*?\[]", text):
        raise CheckpointError(
            f"TensorFlow reads the {found[0]!r} in '{text}' as a wildcard, and would not find the "
            "checkpoints there. Use a path without *, ? or [."
        )
    # A worker may have been started in another folder.
    return Path(text).absolute() if servers.workers() else Path(text)


def list_checkpoints(folder: Path) -> list[Checkpoint]:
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


def list_run(folder: Path) -> list[Checkpoint]:
    """Returns the checkpoints of the folder's own run, without copies or pretrained weights.

    A stock run may use another name. The state file tells which, and without it the steps do.
    """
    checkpoints, listed = list_checkpoints(folder), read_state(folder)
    own = [each for each in checkpoints if each.has_our_name or each.prefix.name in listed]
    return own or [each for each in checkpoints if each.step is not None]


def read_state(folder: Path) -> list[str]:
    """Returns the names in TensorFlow's state file, the newest last; none if it is unreadable."""
    try:
        state = tf.train.get_checkpoint_state(str(folder))
    except ValueError:
        return []
    paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path] if state else []
    return [os.path.basename(path) for path in paths]


def list_unfinished(folder: Path) -> list[Checkpoint]:
    """Returns the checkpoints whose writing or deleting has begun and not ended."""
    marked = [name for name in _names(folder) if name.endswith(_MARKER)]
    return [Checkpoint(folder / name.removesuffix(_MARKER)) for name in marked]


def _names(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise CheckpointError(f"Cannot read the folder '{folder}': {error.strerror}.") from error
