"""Paths on any file system of `tf.io.gfile`. Only touching a URL's files loads TensorFlow."""

import contextlib
import errno
import fnmatch
import itertools
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from meshipu import durable

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w.]*)://(?P<host>[^/]*)(?P<rest>.*)", re.S)
_BLOCK_BYTES = 2**26

# TensorFlow's own file system, in the memory of one process. It matches names by their start, so
# `run` is a folder once `run.txt` exists, and it lists `.txt` there.
MEMORY = "ram://"


class Stat(NamedTuple):
    st_size: int
    st_mtime: float  # 0 if the file system keeps no times.


@dataclass(frozen=True, order=True)
class Url:
    """The part of `pathlib.Path` that a model folder needs. Every failure is an OSError.

    A bucket has no real folders, so here a folder exists only while something is in it. This is
    no `os.PathLike`, or `Path` and `open` would take it for a local name without a word.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")

    @property
    def scheme(self) -> str:
        return self.text.partition("://")[0]

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        """That of a bucket is the bucket."""
        above = self.text.rpartition("/")[0].rstrip("/")
        return Url(above) if "://" in above else self

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        with contextlib.suppress(FileNotFoundError), self._gfile() as gfile:
            return not gfile.stat(self.text).is_directory
        return False

    def is_dir(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return any(self.iterdir())
        return False

    def iterdir(self) -> Iterator["Url"]:
        import tensorflow as tf

        with self._gfile() as gfile:
            try:
                found = [self / name.rstrip("/") for name in gfile.listdir(self.text)]
            except tf.errors.NotFoundError:
                # That is also what it makes of a failed request. `stat` raises the true reason.
                if gfile.stat(self.text).is_directory:
                    raise OSError(errno.EIO, "A request failed", self.text) from None
                raise
            if self.text.startswith(MEMORY):
                found = [path for path in found if gfile.exists(path.text)]
        return iter(found)

    def glob(self, pattern: str) -> Iterator["Url"]:
        """Lists only the folders that match. TensorFlow's lists all that is below this one."""
        first, _, rest = pattern.partition("/")
        with contextlib.suppress(FileNotFoundError):
            for path in self.iterdir():
                if fnmatch.fnmatchcase(path.name, first):
                    yield from path.glob(rest) if rest else [path]

    def stat(self) -> Stat:
        with self._gfile() as gfile:
            found = gfile.stat(self.text)
        return Stat(found.length, found.mtime_nsec / 1e9)

    def blocks(self) -> Iterator[bytes]:
        """Reads a file that may not fit in memory."""
        size = min(self.stat().st_size + 1, _BLOCK_BYTES)
        with self._gfile() as gfile, gfile.GFile(self.text, "rb") as file:
            while block := file.read(size):
                yield block

    def read_bytes(self) -> bytes:
        return b"".join(self.blocks())

    def write_bytes(self, contents: bytes) -> None:
        with self._gfile() as gfile, gfile.GFile(self.text, "wb") as file:
            file.write(contents)

    def write_text(self, text: str, encoding: str) -> None:
        self.write_bytes(text.encode(encoding))

    def touch(self, mode: int = 0) -> None:
        if not self.is_file():
            self.write_bytes(b"")

    def replace(self, target: str) -> None:
        """Moves a file. A bucket copies it whole, and then deletes it."""
        with self._gfile() as gfile:
            gfile.rename(self.text, target, overwrite=True)

    def unlink(self, missing_ok: bool = False) -> None:
        allowed = [FileNotFoundError] if missing_ok else []
        with contextlib.suppress(*allowed), self._gfile() as gfile:
            gfile.remove(self.text)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        with self._gfile() as gfile:
            gfile.makedirs(self.text)

    def rmdir(self) -> None:
        if self.is_dir():
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), self.text)
        with contextlib.suppress(FileNotFoundError), self._gfile() as gfile:
            gfile.rmtree(self.text)

    @contextlib.contextmanager
    def _gfile(self) -> Iterator[Any]:
        import tensorflow as tf

        try:
            yield tf.io.gfile
        except tf.errors.NotFoundError as error:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), self.text) from error
        except tf.errors.OpError as error:
            raise OSError(errno.EIO, error.message.strip().rstrip("."), self.text) from error


AnyPath = Path | Url
PathLike = str | bytes | os.PathLike[str]


def as_path(path: PathLike | Url) -> AnyPath:
    """A `file://` URL gives a local path, since a folder must have one lock under either name."""
    text = path.text if isinstance(path, Url) else os.fsdecode(path)
    if not (url := _URL.fullmatch(text)):
        return Path(text)
    if url["scheme"] == "file":
        return Path(url["rest"] or "/")
    return Url(f"{url['scheme']}://{url['host']}{url['rest'].rstrip('/')}")


def remove(path: AnyPath) -> None:
    """Deletes a file, or a folder with all that is in it."""
    if isinstance(path, Path):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    elif path.is_file():
        path.unlink()
    else:
        for inner in list(path.glob("*")):
            remove(inner)
        path.rmdir()


def publish(files: Iterable[tuple[str, bytes]], base: AnyPath) -> AnyPath:
    """Makes a new, numbered folder in `base`, which appears with all of the files or not at all.

    A bucket cannot rename a folder. There it is whole once it has the last of the files.
    """
    folder = base / f"temp-{uuid.uuid4().hex}" if isinstance(base, Path) else _numbered(base)
    folder.mkdir(parents=True)
    try:
        for name, contents in files:
            durable.replace(folder / name, contents)
            del contents  # The next file is made before the loop would let go of this one.
        if isinstance(folder, Path):
            folder = folder.rename(str(_numbered(base)))
            durable.sync(base)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(folder)
        raise
    return folder


def _numbered(base: AnyPath) -> AnyPath:
    folders = (base / str(number) for number in itertools.count(int(time.time())))
    return next(folder for folder in folders if not folder.exists())
