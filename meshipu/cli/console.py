"""What the user sees: results on stdout; messages and progress on stderr."""

import contextlib
import json
import logging
import math
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from tqdm import tqdm

log = logging.getLogger("meshipu")

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_TICKS = 1
# In a log file, a stage that is over sooner than this gets no line.
_SECONDS_BETWEEN_STAGES = 3
_BAR = "step {n}/{total} |{bar}| {desc}"


class _Handler(logging.Handler):
    """Writes each message once, above the progress bar. Training and evaluation repeat some."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "meshipu: warning: " if record.levelno >= logging.WARNING else ""
        message = prefix + record.getMessage()
        if message not in self._said:
            self._said.add(message)
            tqdm.write(message, file=sys.stderr)


@contextlib.contextmanager
def messages(verbose: bool) -> Iterator[None]:
    """Shows meshipu's log and Python's warnings as plain lines, and hides TensorFlow's chatter."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return verbose or record.levelno >= logging.WARNING

    handler, level, propagate = _Handler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # A filter, because Estimator sets this logger's level when it loads.
    logging.getLogger("tensorflow").addFilter(is_wanted)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        logging.getLogger("tensorflow").removeFilter(is_wanted)
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def print_json(value: Any) -> None:
    """Prints one line of strict JSON, in which a number that is not finite is null."""
    print(json.dumps(_plain(value), allow_nan=False))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        # By way of its shortest digits, a float32 prints as 0.978 and not as 0.9779999852180481.
        value = (value.astype(str).astype(float) if value.dtype == np.float32 else value).tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Status(contextlib.AbstractContextManager["Status"]):
    """Says what long work is at, and for how long it has gone on.

    On a terminal it is one line, which vanishes at the end. In a log file it is a line now and
    then. A thread writes it, since the work may spend a long time in one call.

    Attributes:
        stage: What is being done now.
    """

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        self._started = self._said_at = time.monotonic()
        self._said: str | None = None
        self._line: tqdm | None = None
        if sys.stderr.isatty():
            self._line = tqdm(desc=self.stage, bar_format="{desc}", dynamic_ncols=True, leave=False)
        self._thread.start()
        return self

    def _tick(self) -> None:
        while not self._is_over.wait(_SECONDS_BETWEEN_TICKS):
            now, stage = time.monotonic(), self.stage
            text = f"{stage}, {tqdm.format_interval(now - self._started)} so far"
            pause = _SECONDS_BETWEEN_LINES if stage == self._said else _SECONDS_BETWEEN_STAGES
            if self._line is not None:
                self._line.set_description_str(text)
            elif now - self._said_at >= pause:
                self._said, self._said_at = stage, now
                tqdm.write(text, file=sys.stderr)

    def __exit__(self, *exception: object) -> None:
        self._is_over.set()
        self._thread.join()
        if self._line is not None:
            self._line.close()


class ProgressBar(contextlib.AbstractContextManager["ProgressBar"]):
    """A bar on a terminal. In a log file it is a line now and then."""

    def __init__(self, last_step: int, batch_size: int) -> None:
        self._last_step = last_step
        self._batch_size = batch_size
        self._bar: tqdm | None = None
        self._next_line = {False: -math.inf, True: -math.inf}  # By whether it has a norm.
        self._calls = 0
        self._steps = self._seconds = 0.0
        self._norm = ""

    def update(
        self,
        step: int,
        loss: float,
        steps: int,
        seconds: float,
        norm: float | None = None,
        tokens: int | None = None,
    ) -> None:
        """Reports that a call of `steps` steps took `seconds` and `tokens`, and reached `step`.

        A bar shows the latest gradient `norm`, and a line only that of its own step.
        """
        # A moving average that forgets the first call, which includes compilation.
        memory = 0.9 if self._calls > 1 else 0.0
        self._steps = memory * self._steps + steps
        self._seconds = memory * self._seconds + seconds
        self._calls += 1
        if norm is not None:
            self._norm = f", gradient norm {norm:.3g}"
        text = f"loss {loss:.4g}" + (self._norm if norm is not None or sys.stderr.isatty() else "")
        if self._calls > 1 or step == self._last_step:
            rate = self._steps / max(self._seconds, 1e-9)
            left = tqdm.format_interval((self._last_step - step) / rate)
            size, unit = (tokens / steps, "tokens") if tokens else (self._batch_size, "examples")
            text += f", {rate * size:,.0f} {unit}/s, {left} left"
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(total=self._last_step, bar_format=_BAR, dynamic_ncols=True)
            self._bar.n = step
            self._bar.set_description_str(text)
            return
        # Lines without a norm do not put off the next that has one.
        now, kinds = time.monotonic(), {False, norm is not None}
        if now >= self._next_line[norm is not None] or step == self._last_step:
            self._next_line |= dict.fromkeys(kinds, now + _SECONDS_BETWEEN_LINES)
            print(f"step {step}/{self._last_step}: {text}", file=sys.stderr)

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
