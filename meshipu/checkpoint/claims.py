"""What stands for a lock where there is none, as in a bucket.

A claim on NAME is a small file, `NAME.TOKEN`. Whoever wants to be alone makes a claim and then
lists the folder, so of two rivals at least one sees the other.

A killed process leaves its claim behind. On its own host that is known at once, since it has also
locked a local file of its token. For other hosts it keeps rewriting `NAME.TOKEN.pulse`, and a claim
whose pulse has stood still for a minute is deleted. No two clocks are compared. The claim itself is
never written again, so an owner that was only frozen finds out that it has lost it.
"""

import contextlib
import fcntl
import itertools
import os
import re
import socket
import tempfile
import threading
import time
import uuid
import weakref
from pathlib import Path
from typing import IO

from meshipu.paths import Url

PULSE_SECONDS = 10.0
LAPSE_SECONDS = 60.0


class Claim:
    """Lasts until it is closed or no longer referred to.

    Attributes:
        file: The claim's own file.
        lost: Set within a pulse of that file being deleted by somebody else.
    """

    def __init__(self, name: Url) -> None:
        self.file, self.lost = Url(f"{name}.{uuid.uuid4().hex}"), threading.Event()
        stop = threading.Event()
        beating = threading.Thread(target=_beat, args=(self.file, stop, self.lost), daemon=True)
        sign = _sign_of(self.file).open("xb")
        self.close = weakref.finalize(self, _release, self.file, sign, stop, os.getpid())
        try:
            fcntl.flock(sign, fcntl.LOCK_EX)
            self.file.write_bytes(f"{this_process()}\n".encode())
        except BaseException:
            self.close()
            raise
        beating.start()

    def stands(self) -> bool:
        """Asks by a listing, which TensorFlow does not answer from a cache."""
        return _is_listed(self.file)


class Watch:
    """Tells living claims from dead ones, by looking at them more than once."""

    def __init__(self) -> None:
        self._seen: dict[Url, tuple[bytes, float]] = {}
        self.known_alive: set[Url] = set()

    def standing(self, name: Url) -> list[Url]:
        """Deletes the claims on `name` whose owners are gone, and returns the others."""
        files = set(name.parent.glob(f"{name.name}.*"))
        shape = re.compile(rf"({re.escape(str(name))}\.[0-9a-f]{{32}})(\.pulse)?")
        claims = {Url(match[1]) for file in files if (match := shape.fullmatch(str(file)))}
        dead = {claim for claim in claims if claim not in files or self._is_dead(claim)}
        for claim in dead:
            _delete(claim)
        return sorted(claims - dead)

    def _is_dead(self, claim: Url) -> bool:
        try:
            with _sign_of(claim).open("rb") as sign:
                fcntl.flock(sign, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            self.known_alive.add(claim)
            return False
        except OSError:
            pass  # It is another host's, or another user's.
        try:
            pulse = _pulse_of(claim).read_bytes()
        except FileNotFoundError:
            pulse = b""
        last, since = self._seen.setdefault(claim, (pulse, time.monotonic()))
        if pulse == last:
            return time.monotonic() - since >= LAPSE_SECONDS
        self._seen[claim] = pulse, time.monotonic()
        self.known_alive.add(claim)
        return False


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _pulse_of(claim: Url) -> Url:
    return Url(f"{claim}.pulse")


def _sign_of(claim: Url) -> Path:
    return Path(tempfile.gettempdir(), f"meshipu-claim{claim.suffix}")


def _is_listed(claim: Url) -> bool:
    return claim in claim.parent.glob("*")


def _beat(claim: Url, stop: threading.Event, lost: threading.Event) -> None:
    for count in itertools.count():
        if stop.wait(PULSE_SECONDS):
            return
        with contextlib.suppress(OSError):  # The next beat may get through.
            if not _is_listed(claim):
                lost.set()
                return
            _pulse_of(claim).write_bytes(b"%020d\n" % count)


def _release(claim: Url, sign: IO[bytes], stop: threading.Event, owner: int) -> None:
    stop.set()
    with sign, contextlib.suppress(OSError):  # What is left behind lapses.
        if os.getpid() == owner:  # A forked child has a copy of the object.
            _delete(claim)


def _delete(claim: Url) -> None:
    claim.unlink(missing_ok=True)
    _pulse_of(claim).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        _sign_of(claim).unlink()
