"""The bytes of a file that may be gzipped and may not fit in memory, read from any place."""

import bisect
import contextlib
import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from meshipu.data.files import GZIP_MAGIC, reading

_CHUNK = 2**14
_WITH_HEADER = zlib.MAX_WBITS | 16


class _Entry(NamedTuple):
    """A place at which unpacking can go on. Its state takes 40 kB."""

    unpacked: int
    packed: int
    state: Any  # None between two members of the file.


class Contents:
    """A gzipped file is unpacked once here, which checks it and finds places to enter it.

    Args:
        path: The file.
        spacing: The packed bytes between two such places.

    Attributes:
        size: In bytes, unpacked.
    """

    def __init__(self, path: Path, spacing: int) -> None:
        self.path = path
        self._entries: list[_Entry] = []
        with reading(path), open(path, "rb") as file:
            if file.read(2) != GZIP_MAGIC:
                self.size = file.seek(0, io.SEEK_END)
                return
            self._entries.append(_Entry(0, 0, None))
            for _, after in _unpack(file, self._entries[0]):
                self.size = after.unpacked
                if after.packed >= self._entries[-1].packed + spacing:
                    self._entries.append(after._replace(state=after.state and after.state.copy()))

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Reading is cheapest from front to back."""
        with reading(self.path), open(self.path, "rb") as file:
            if self._entries:
                yield io.BufferedReader(_Unpacked(file, self._entries, self.size))
            else:
                yield file


class _Unpacked(io.RawIOBase):
    def __init__(self, file: BinaryIO, entries: list[_Entry], size: int) -> None:
        self._file, self._entries, self._size = file, entries, size
        self._pieces = _unpack(file, entries[0])
        self._piece, self._piece_end, self._place = b"", 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        if self._place >= self._size:
            return 0
        entry = self._entries[bisect.bisect(self._entries, self._place, key=lambda x: x[0]) - 1]
        if entry.unpacked > self._piece_end or self._place < self._piece_end - len(self._piece):
            self._pieces, self._piece_end = _unpack(self._file, entry), entry.unpacked
        while self._piece_end <= self._place:
            if not (found := next(self._pieces, None)):
                raise EOFError("it has shrunk")
            self._piece, self._piece_end = found[0], found[1].unpacked
        part = memoryview(self._piece)[self._place - self._piece_end :][: len(buffer)]
        buffer[: len(part)] = part
        self._place += len(part)
        return len(part)


def _unpack(file: BinaryIO, entry: _Entry) -> Iterator[tuple[bytes, _Entry]]:
    """Yields pieces from `entry` on, each with the place after it."""
    unpacked, state = entry.unpacked, entry.state and entry.state.copy()
    file.seek(entry.packed)
    while chunk := file.read(_CHUNK):
        pieces = []
        while chunk := chunk if state else chunk.lstrip(b"\0"):  # Zeros may follow a member.
            state = state or zlib.decompressobj(_WITH_HEADER)
            pieces.append(state.decompress(chunk))
            chunk, state = state.unused_data, None if state.eof else state
        unpacked += len(piece := b"".join(pieces))
        yield piece, _Entry(unpacked, file.tell(), state)
    if state:
        raise EOFError("it ends early")
