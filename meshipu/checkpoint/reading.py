"""Finds, lists and checks checkpoints. Nothing here changes one."""

import collections
import contextlib
import functools
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from meshipu.checkpoint.errors import CheckpointError, reaching, summarize
from meshipu.checkpoint.files import Checkpoint, checked_path, list_checkpoints, list_run
from meshipu.checkpoint.lock import Hold
from meshipu.checkpoint.record import Record, from_json
from meshipu.compat.internals.savers import slice_keys
from meshipu.paths import AnyPath, PathLike, Url, as_path

logger = logging.getLogger("meshipu")

# TensorFlow's reader raises the last two for errors that it has no class for.
_READ_ERRORS = (tf.errors.OpError, RuntimeError, ValueError, IndexError)


@dataclass(frozen=True)
class Verdict:
    """The result of reading every byte of a checkpoint.

    Attributes:
        path: The checkpoint's prefix.
        step: The step in its name.
        problem: What is damaged, naming the file; None if the checkpoint is intact.
        non_finite: The variables that hold a NaN or an infinity.
    """

    path: str
    step: int | None
    problem: str | None = None
    non_finite: Sequence[str] = ()


@dataclass(frozen=True)
class Variable:
    """A stored tensor. Its dimension names are known only from the record."""

    name: str
    dtype: str
    shape: Sequence[int]
    dimensions: Sequence[str] | None


@dataclass(frozen=True)
class Contents:
    """What one checkpoint holds, and the size of its files."""

    path: str
    step: int | None
    bytes: int
    record: Record | None
    variables: Sequence[Variable]


def find(path: PathLike | Url) -> str:
    """Returns the prefix of an intact checkpoint.

    Args:
        path: A model folder, for its newest intact checkpoint; one checkpoint's prefix or any
            of its files; or a SavedModel.
    """
    with hold(path) as held:
        return held.path


def latest(folder: PathLike | Url) -> str | None:
    """Returns the prefix of the newest intact checkpoint, or None if there are no checkpoints.

    Raises:
        CheckpointError: There are checkpoints, and all are damaged.
    """
    return find(folder) if list_run(checked_path(folder)) else None


def named_by_state(folder: PathLike | Url) -> str | None:
    """Returns the checkpoint that the folder's state file names, wherever it is, if it exists."""
    path = tf.train.latest_checkpoint(str(folder))
    return path and find(path)


def hold(path: PathLike | Url) -> Hold:
    """Finds a checkpoint as `find` does, and keeps a trainer from deleting it for now."""
    while True:
        with reaching(path), contextlib.suppress(_Dropped):
            checkpoints = _checkpoints_at(path)
            if checked_path(path).is_dir():
                return _newest_intact(list_run(checked_path(path)) or checkpoints)
            return _if_intact(*checkpoints)


def read_record(path: PathLike | Url) -> Record | None:
    """Returns the record of `find(path)`, or None if meshipu has had no part in that run."""
    with hold(path) as held, reaching(path):
        return _record_or_heir(Checkpoint(as_path(held.path)))


def inspect(path: PathLike | Url) -> Contents:
    """Describes the checkpoint `find(path)`."""
    with hold(path) as held, reaching(path):
        return _contents(Checkpoint(as_path(held.path)))


def _contents(checkpoint: Checkpoint) -> Contents:
    record = _record_or_heir(checkpoint)
    dimensions = record.dimensions if record else {}
    reader = tf.train.NewCheckpointReader(str(checkpoint))
    dtypes = reader.get_variable_to_dtype_map()
    variables = [
        Variable(name, dtypes[name].name, shape, dimensions.get(name))
        for name, shape in sorted(reader.get_variable_to_shape_map().items())
    ]
    step = int(reader.get_tensor("global_step")) if "global_step" in dtypes else checkpoint.step
    size = sum(file.stat().st_size for file in checkpoint.files())
    return Contents(str(checkpoint), step, size, record, variables)


def verify(path: PathLike | Url) -> list[Verdict]:
    """Reads every byte of every checkpoint at `path`, oldest first."""
    verdicts = []
    with reaching(path):
        for checkpoint in _checkpoints_at(path):
            with contextlib.suppress(_Dropped), _hold(checkpoint):
                verdicts.append(_unless_dropped(checkpoint, _examine(checkpoint)))
    return verdicts or verify(path)


def check(checkpoint: Checkpoint) -> Verdict:
    """Verifies one checkpoint, unless this process has already and its files are unchanged."""
    return _check_once(checkpoint, _stamp(checkpoint))


@functools.lru_cache(maxsize=64)
def _check_once(checkpoint: Checkpoint, stamp: object) -> Verdict:
    return _examine(checkpoint)


@functools.lru_cache(maxsize=64)
def _warn_once(checkpoint: Checkpoint, stamp: object, problem: str, instead: Checkpoint) -> None:
    logger.warning("Checkpoint '%s' is damaged: %s. Using '%s'.", checkpoint, problem, instead)


def _stamp(checkpoint: Checkpoint) -> object:
    try:
        return tuple(map(_version, checkpoint.files()))
    except FileNotFoundError:  # A trainer is deleting it.
        return object()


def _version(file: AnyPath) -> object:
    if isinstance(file, Path):
        local = file.stat()
        return local.st_ino, local.st_size, local.st_ctime_ns
    stat = file.stat()
    return stat if stat.st_mtime else tuple(map(hash, file.blocks()))


def _checkpoints_at(path: PathLike | Url) -> list[Checkpoint]:
    place = checked_path(path)
    if (exported := Checkpoint(place / "variables" / "variables")).files():
        return [exported]
    if place.is_dir():
        if checkpoints := list_checkpoints(place):
            return checkpoints
        below = [*place.glob("*/*ckpt*.index"), *place.glob("*/saved_model.pb")]
        folders = sorted({f"'{file.parent}'" for file in below})[-3:]
        advice = f"Did you mean {' or '.join(folders)}?" if folders else "Train there first."
        raise CheckpointError(f"There is no checkpoint in '{place}'. {advice}")
    siblings = list_checkpoints(place.parent)
    for checkpoint in siblings:
        if place == checkpoint.prefix or place in checkpoint.files():
            return [checkpoint]
    names = ", ".join(sibling.prefix.name for sibling in siblings)
    nearby = f" '{place.parent}' holds {names}." if names else ""
    raise CheckpointError(f"There is no folder or checkpoint '{place}'.{nearby}")


class _Dropped(Exception):
    """A trainer has deleted a checkpoint since its folder was listed."""


def _hold(checkpoint: Checkpoint) -> Hold:
    held = Hold(checkpoint)
    _require_present(checkpoint)
    return held


def _require_present(checkpoint: Checkpoint) -> None:
    # The marker is the first file to come and the last to go.
    if checkpoint.marker.exists() or not checkpoint.files():
        raise _Dropped


def _unless_dropped(checkpoint: Checkpoint, verdict: Verdict) -> Verdict:
    """A hold may hold nothing, so what looks like damage may be a trainer's deleting."""
    if verdict.problem:
        _require_present(checkpoint)
    return verdict


def _if_intact(checkpoint: Checkpoint) -> Hold:
    held = _hold(checkpoint)
    if problem := _unless_dropped(checkpoint, check(checkpoint)).problem:
        others = reversed(list_checkpoints(checkpoint.prefix.parent))
        intact = next((other for other in others if not check(other).problem), None)
        offer = f"The newest intact one is '{intact}'." if intact else "No other is intact."
        raise CheckpointError(f"Checkpoint '{checkpoint}' is damaged: {problem}. {offer}")
    return held


def _newest_intact(checkpoints: Sequence[Checkpoint]) -> Hold:
    problems: dict[Checkpoint, str] = {}
    for checkpoint in reversed(checkpoints):
        held = _hold(checkpoint)
        if problem := _unless_dropped(checkpoint, check(checkpoint)).problem:
            problems[checkpoint] = problem
            continue
        for damaged, problem in problems.items():
            _warn_once(damaged, _stamp(damaged), problem, checkpoint)
        return held
    listed = "".join(f"\n  - {problem}" for problem in problems.values())
    raise CheckpointError(
        f"Every checkpoint in '{checkpoints[0].prefix.parent}' is damaged. Restore the files from "
        f"a backup, or train in another folder.{listed}"
    )


def _record_of(checkpoint: Checkpoint) -> Record | None:
    if not checkpoint.record.exists():
        return None
    return from_json(checkpoint.record.read_bytes(), str(checkpoint.record))


def _record_or_heir(checkpoint: Checkpoint) -> Record | None:
    """Without a record of its own, a checkpoint takes the seed and settings of the one before."""
    if checkpoint.record.exists() or not checkpoint.has_our_name:
        return _record_of(checkpoint)
    step = checkpoint.step or 0
    for older in reversed(list_run(checkpoint.prefix.parent)):
        if (older.step or 0) < step and not check(older).problem and (record := _record_of(older)):
            _warn_of_heir(checkpoint, older)
            return record.moved_to(step)
    return None


@functools.lru_cache(maxsize=64)
def _warn_of_heir(checkpoint: Checkpoint, older: Checkpoint) -> None:
    logger.warning("'%s' is missing. Using the settings in '%s'.", checkpoint.record, older.record)


def _examine(checkpoint: Checkpoint) -> Verdict:
    """TensorFlow's reader reports a failed request as it does damage, so that is ruled out."""
    verdict = _read_through(checkpoint)
    remote = (
        [file for file in checkpoint.files() if isinstance(file, Url)] if verdict.problem else []
    )
    for file in remote:
        with reaching(file), contextlib.suppress(FileNotFoundError):
            collections.deque(file.blocks(), maxlen=0)
    return _read_through(checkpoint) if remote else verdict


def _read_through(checkpoint: Checkpoint) -> Verdict:
    def damaged(problem: str) -> Verdict:
        return Verdict(str(checkpoint), checkpoint.step, problem)

    for file in checkpoint.files():
        with reaching(file):
            try:
                file.open("rb").close() if isinstance(file, Path) else file.stat()
            except FileNotFoundError:
                return damaged(f"'{file}' is missing")
    try:
        record = _record_of(checkpoint)
    except CheckpointError:
        raise
    except ValueError as error:
        return damaged(f"'{checkpoint.record}' is not a valid record ({error})")
    if not checkpoint.index.exists():
        return damaged(f"'{checkpoint.index}' is missing")
    try:
        reader = tf.train.NewCheckpointReader(str(checkpoint))
        dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
        slices = slice_keys(reader)
    except _READ_ERRORS as error:
        return damaged(f"'{checkpoint.index}' cannot be read ({summarize(error)})")
    # The reader stops without a word at a bad block of the index.
    if not dtypes or (record and not record.dimensions.keys() <= dtypes.keys()):
        return damaged(f"'{checkpoint.index}' has lost some of its entries")
    non_finite = []
    for name, dtype in sorted(dtypes.items()):
        if not dtype.is_numpy_compatible:
            continue  # Such as an iterator's state, which only a restore reads.
        # One stored slice at a time, since the whole may not fit in this process.
        entries, finite = 0, True
        for key in slices.get(name, [name]):
            try:
                value = reader.get_tensor(key)
            except _READ_ERRORS as error:
                return damaged(_blame(checkpoint, name, summarize(error)))
            entries += np.size(value)
            finite = finite and (not dtype.is_floating or bool(np.isfinite(value).all()))
        if entries < math.prod(shapes[name]):
            return damaged(f"'{checkpoint.index}' has lost some of its entries")
        if not finite:
            non_finite.append(name)
    return Verdict(str(checkpoint), checkpoint.step, None, tuple(non_finite))


def _blame(checkpoint: Checkpoint, variable: str, reason: str) -> str:
    """Names the data file at fault, as nearly as TensorFlow's message allows."""
    files = checkpoint.data_files()
    if not files:
        return f"'{checkpoint}.data-*' is missing"
    count = int(files[0].suffix[-5:])
    expected = [checkpoint.part(f".data-{shard:05}-of-{count:05}") for shard in range(count)]
    if missing := [file for file in expected if file not in files]:
        return f"'{missing[0]}' is missing"
    if shard := re.search(r" shard (\d+) \(", reason):
        files = expected[int(shard[1]) :][:1]
    fault = "fails its checksum" if "Checksum" in reason else f"cannot be read ({reason})"
    return f"{variable!r} in " + " or ".join(f"'{file}'" for file in files) + f" {fault}"
