"""A model folder, as its one trainer sees it: repaired on opening, and written atomically.

A marker file stands beside a checkpoint while it is written or deleted. Whatever is marked when
the folder is opened is a killed trainer's leftover. Whatever is unmarked was once whole, so if it
is damaged now it is set aside, not deleted.
"""

import contextlib
import itertools
import json
import logging
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from meshipu import durable, paths
from meshipu.checkpoint import reading
from meshipu.checkpoint.errors import CheckpointError, NonFiniteError, writing
from meshipu.checkpoint.files import (
    BASENAME,
    STATE_FILE,
    Checkpoint,
    checked_path,
    list_lone_records,
    list_run,
    list_unfinished,
    read_state,
)
from meshipu.checkpoint.lock import FolderLock
from meshipu.checkpoint.record import Record, to_json
from meshipu.checkpoint.retention import DEFAULT_NEWEST, Retention
from meshipu.paths import AnyPath, PathLike, Url, as_path

logger = logging.getLogger("meshipu")

DAMAGED_FOLDER = "damaged"

# The scratch files of TensorFlow's saver and of `durable.replace`.
_SCRATCH = re.compile(
    r".*ckpt-\d+(_temp(_[0-9a-f]{32})?|\.(index|meta|data-\d{5}-of-\d{5})\.(tempstate\d+|tmp\w{32}))"
    rf"|({STATE_FILE}|graph\.pbtxt|.+\.meshipu\.json)\.tmp([0-9a-f]{{32}})?"
    r"|metrics\.jsonl\.tmp[0-9a-f]{32}"
)


class Store:
    """Locks a model folder and makes it ready to resume from.

    Args:
        folder: Created if need be.
        keep, keep_every_hours: The fields of a first `Retention`.

    Attributes:
        newest: The prefix of the newest checkpoint, which is intact; None in a fresh folder.
        resumed: What the newest checkpoint held when the folder was opened.
        lock: Keeps other trainers out.
        basename: New checkpoints are named this, and their step.
    """

    def __init__(
        self, folder: PathLike | Url, keep: int | None = None, keep_every_hours: float | None = None
    ) -> None:
        self.folder, self.basename = checked_path(folder), BASENAME
        self.lock = FolderLock(self.folder)
        try:
            with writing("checkpoints", self.folder):
                self._sweep()
                self.newest = reading.latest(self.folder)
                self._recent = self._repair()
            self.resumed = reading.inspect(self.newest) if self.newest else None
        except BaseException:
            self.close()
            raise
        self._found = list(self._recent)
        self.retain(Retention(keep, keep_every_hours))

    def retain(self, asked: Retention) -> None:
        """Sets which checkpoints later saves keep. Where it is silent, the record holds."""
        recorded = self.resumed and self.resumed.record and self.resumed.record.retention
        self._retention = asked.over(recorded or Retention())
        if self._retention.every_hours and not self._retention.since:
            self._retention = replace(self._retention, since=time.time())
        # Whoever wrote a folder that has no such record may have asked to keep everything.
        self._spared = [] if recorded or asked.newest is not None else self._found

    def close(self) -> None:
        """Unlocks the folder."""
        self.lock.close()

    def save(self, record: Record, write: Callable[[str], object], changed: bool = False) -> None:
        """Adds the checkpoint for `record.step` wholly or not at all, then drops old ones.

        Args:
            record: Goes beside the tensors.
            write: Writes the tensors under the prefix that it is given.
            changed: Whether to replace the tensors of a step that is already saved. Otherwise
                they only get the new record.

        Raises:
            NonFiniteError: A variable that was finite in the last checkpoint no longer is.
            CheckpointError: The files cannot be written.
        """
        checkpoint = Checkpoint(self.folder / f"{self.basename}-{record.step}")
        with writing(f"the checkpoint for step {record.step}", self.folder):
            self.lock.confirm()
            recent = [*(each for each in self._recent if each != checkpoint), checkpoint]
            recent, surplus, retention = self._choose(recent)
            record = replace(record, retention=retention)
            if not checkpoint.index.exists() or reading.check(checkpoint).problem:
                self._set_aside(checkpoint)
                self._write(checkpoint, record, write)
            elif changed:
                self._rewrite(checkpoint, record, write)
            else:
                durable.replace(checkpoint.record, to_json(record).encode())
            self.newest, self._retention = str(checkpoint), retention
            self.lock.confirm()
            # One that is being read stays listed, and goes at a later save.
            self._recent = [x for x in surplus if not self.lock.mark_unless_held(x)] + recent
            self._write_state(self._recent)
            self._sweep()

    def _choose(
        self, listed: Sequence[Checkpoint]
    ) -> tuple[list[Checkpoint], list[Checkpoint], Retention]:
        """Returns those that stay listed and those to delete. The others are kept for good."""
        retention = self._retention
        listed = [*(each for each in listed[:-1] if each not in self._spared), listed[-1]]
        keep = DEFAULT_NEWEST if retention.newest is None else retention.newest
        # A smaller number thins a folder by one checkpoint a save at most, in case it is a slip.
        count = keep and max(keep, len(self._found) - len(self._spared))
        surplus = []
        for old in listed[:-count] if count else ():
            # On a file system that keeps no times, the present has to do.
            written = (old.index.stat().st_mtime or time.time()) if old.index.exists() else 0.0
            hours, since = retention.every_hours, retention.since
            if hours and since and written > since + hours * 3600:
                retention = replace(retention, since=written)
            elif old.prefix.name == f"{self.basename}-{old.step}":
                surplus.append(old)
        return listed[-count:], surplus, retention

    def _rewrite(
        self, checkpoint: Checkpoint, record: Record, write: Callable[[str], object]
    ) -> None:
        """The old files wait among those set aside, so that a kill loses neither version."""
        before = reading.check(checkpoint)
        place = self._move_aside(checkpoint.prefix.name, checkpoint.files())
        try:
            self._write(checkpoint, record, write, before)
        except BaseException:
            self.lock.confirm()
            # Until the marker is gone, the old files would be swept away with the new ones.
            self._sweep()
            for file in place.iterdir():
                file.replace(str(self.folder / file.name))
            _discard(place)
            raise
        _discard(place)

    def _write(
        self,
        checkpoint: Checkpoint,
        record: Record,
        write: Callable[[str], object],
        replaced: reading.Verdict | None = None,
    ) -> None:
        try:
            checkpoint.marker.touch()
            durable.sync(self.folder)
            write(str(checkpoint))
            self.lock.confirm()
            checkpoint.record.write_text(to_json(record), encoding="utf-8")
            for path in (*checkpoint.files(), self.folder):
                durable.sync(path)
            self._accept(checkpoint, replaced)
            self.lock.confirm()
            checkpoint.marker.unlink()
        except BaseException:
            with contextlib.suppress(OSError, CheckpointError):
                self._sweep()
            raise
        durable.sync(self.folder)

    def _accept(self, checkpoint: Checkpoint, replaced: reading.Verdict | None) -> None:
        """Reads a new checkpoint back, before it can displace an older one."""
        verdict = reading.check(checkpoint)
        if verdict.problem:
            raise CheckpointError(
                f"The checkpoint for step {checkpoint.step} was damaged as it was written: "
                f"{verdict.problem}. Earlier checkpoints are whole. Check the disk."
            )
        if verdict.non_finite and self.newest:
            # A model may hold infinities on purpose, such as a mask. Those were there before.
            before = (replaced or reading.check(Checkpoint(as_path(self.newest)))).non_finite
            if turned := [name for name in verdict.non_finite if name not in before]:
                raise diverged(f"{_some(turned)} became NaN or infinite", checkpoint.step, self)

    def _sweep(self) -> None:
        self.lock.confirm()
        for checkpoint in list_unfinished(self.folder):
            for path in (*checkpoint.files(), checkpoint.marker):
                path.unlink()
        for checkpoint in list_lone_records(self.folder):
            # A stock saver drops its old checkpoints, and leaves our records behind.
            if self._is_superseded(checkpoint):
                checkpoint.record.unlink()
        for path in self.folder.iterdir():
            if _SCRATCH.fullmatch(path.name):
                paths.remove(path)

    def _is_superseded(self, checkpoint: Checkpoint) -> bool:
        return [checkpoint] != list_run(self.folder)[-1:]

    def _repair(self) -> list[Checkpoint]:
        """Makes the state file name the newest intact checkpoint. Returns those that it lists."""
        listed, state = read_state(self.folder), self.folder / STATE_FILE
        if not listed and state.is_file() and state.stat().st_size:
            _warn_of_damage(state, self._move_aside(STATE_FILE, [state]))
        if self.newest is None:
            # Programs start from another folder's checkpoint by naming it here. It is never listed.
            if listed and (elsewhere := reading.named_by_state(self.folder)):
                self.newest = elsewhere
                return []
            if listed:
                raise CheckpointError(
                    f"'{self.folder / STATE_FILE}' names the checkpoint {listed[-1]}, whose files "
                    "are gone, and no other is left. Restore them, or delete that file to start "
                    "again from step 0."
                )
            (self.folder / STATE_FILE).unlink(missing_ok=True)
            return []
        newest = Checkpoint(as_path(self.newest))
        checkpoints = list_run(self.folder)
        position = checkpoints.index(newest)
        for damaged in checkpoints[position + 1 :]:
            self._set_aside(damaged)
        # As in TensorFlow, a checkpoint that the state file does not list is kept for good.
        recent = [each for each in checkpoints[:position] if each.prefix.name in listed] + [newest]
        if listed[-1:] != [newest.prefix.name]:
            fault = f"names {listed[-1]}" if listed else "is missing or unreadable"
            logger.warning(
                "The state file '%s' %s. Resuming from the newest intact checkpoint, %s.",
                *(self.folder / STATE_FILE, fault, newest.prefix.name),
            )
        # Always written, because a copied folder's state file may point into the original.
        self._write_state(recent)
        return recent

    def _set_aside(self, checkpoint: Checkpoint) -> None:
        if files := checkpoint.files():
            _warn_of_damage(checkpoint.prefix, self._move_aside(checkpoint.prefix.name, files))

    def _move_aside(self, name: str, files: Sequence[AnyPath]) -> AnyPath:
        base = self.folder / DAMAGED_FOLDER / name
        places = itertools.chain(
            [base], (base.with_name(f"{name}.{n}") for n in itertools.count(2))
        )
        place = next(place for place in places if not place.exists())
        place.mkdir(parents=True)
        for file in files:
            file.replace(str(place / file.name))
        return place

    def _write_state(self, recent: Sequence[Checkpoint]) -> None:
        names = [json.dumps(each.prefix.name, ensure_ascii=False) for each in recent]
        lines = [f"model_checkpoint_path: {names[-1]}\n"]
        lines += [f"all_model_checkpoint_paths: {name}\n" for name in names]
        durable.replace(self.folder / STATE_FILE, "".join(lines).encode())


def diverged(what: str, step: int | None, store: Store | None = None) -> NonFiniteError:
    """Returns the error that ends a run whose loss or weights are no longer finite."""
    kept = f" The newest checkpoint is still '{store.newest}'." if store and store.newest else ""
    return NonFiniteError(
        f"Training stopped at step {step}: {what}. That step was not saved.{kept}"
    )


def _discard(place: AnyPath) -> None:
    paths.remove(place)
    with contextlib.suppress(OSError):
        place.parent.rmdir()


def _warn_of_damage(path: AnyPath, place: AnyPath) -> None:
    logger.warning("Moved the damaged '%s' into '%s'.", path, place)


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, itertools.islice(names, 3))) + more
