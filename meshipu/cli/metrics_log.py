"""metrics.jsonl: one JSON object for each logged step, in order, however often a run resumes."""

import json
from pathlib import Path

from meshipu.errors import UserError

FILE_NAME = "metrics.jsonl"


class MetricsLog:
    """Appends rows. A step's row is written before its checkpoint, so a kill leaves no gap."""

    def __init__(self, model_dir: Path) -> None:
        self._path = model_dir / FILE_NAME

    def rewind(self, step: int) -> None:
        """Drops the rows after `step`, which are about to be redone, and a half-written row."""
        try:
            with self._path.open("a+b") as file:
                file.seek(0)
                kept = 0
                for line in file:
                    if not line.endswith(b"\n") or _step_of(line) > step:
                        break
                    kept += len(line)
                file.truncate(kept)
        except OSError as error:
            raise self._unwritable(error) from error

    def append(self, step: int, loss: float) -> None:
        try:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "loss": loss}) + "\n")
        except OSError as error:
            raise self._unwritable(error) from error

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"Cannot write {self._path}: {error.strerror}.")


def _step_of(line: bytes) -> int:
    """A line that is not one of our rows counts as step 0, so that it stays."""
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0
