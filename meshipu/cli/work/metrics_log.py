"""metrics.jsonl: one JSON object for each logged step, in order, however often a run resumes."""

import contextlib
import itertools
import json
import math
import time
from collections.abc import Iterator, Mapping

from meshipu import durable
from meshipu.cli.console import log
from meshipu.errors import UserError
from meshipu.paths import AnyPath, Url

FILE_NAME = "metrics.jsonl"

_ROW_START = b'{"step": '


class MetricsLog:
    """Appends rows. A step's row is written before its checkpoint, so a kill leaves no gap.

    A local file gets each row at once. For any other they wait some seconds, or for `flush`.
    """

    def __init__(self, model_dir: AnyPath) -> None:
        self._path = model_dir / FILE_NAME
        self._waiting, self._due = bytearray(), 0.0

    def make_way(self) -> None:
        """For a new run: renames the file that something else has left here, if there is one."""
        with self._writing():
            if self._path.is_file() and self._path.stat().st_size:
                names = (self._path.with_name(f"metrics.{n}.jsonl") for n in itertools.count(1))
                kept = next(name for name in names if not name.exists())
                self._path.replace(str(kept))
                log.warning("This run did not write %s, which is now %s.", self._path, kept.name)

    def rewind(self, step: int) -> None:
        """Drops the rows after `step`, which are about to be redone, and a half-written row."""
        with self._writing():
            self._path.touch()
            lines = self._path.read_bytes().splitlines(keepends=True)
            kept = [line.rstrip(b"\n") + b"\n" for line in lines if not _is_undone(line, step)]
            if kept != lines:
                durable.replace(self._path, b"".join(kept))

    def append(self, step: int, loss: float, metrics: Mapping[str, float] | None = None) -> None:
        """A metric that is not finite is null, such as the norm of gradients that overflowed."""
        finite = {name: x if math.isfinite(x) else None for name, x in (metrics or {}).items()}
        self._waiting += json.dumps({"step": step, "loss": loss, **finite}).encode() + b"\n"
        if time.monotonic() >= self._due:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            with self._writing():
                durable.append(self._path, bytes(self._waiting))
            self._waiting.clear()
        if isinstance(self._path, Url):
            self._due = time.monotonic() + durable.UPLOAD_SECONDS

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write {self._path}: {error.strerror}.") from error


def _is_metric(key: str) -> bool:
    return key == "gradient_norm" or key.startswith("eval_")


def _is_undone(line: bytes, step: int) -> bool:
    """A line that is not one of our rows stays, whatever step it names."""
    try:
        row = json.loads(line)
    except ValueError:
        is_like_a_row = line[: len(_ROW_START)] == _ROW_START[: len(line)]
        return is_like_a_row and not line.endswith(b"\n")
    is_ours = isinstance(row, dict) and [x for x in row if not _is_metric(x)] == ["step", "loss"]
    return is_ours and isinstance(row["step"], int) and row["step"] > step
