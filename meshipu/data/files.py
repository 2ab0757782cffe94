"""Reads whole files as bytes or as text. Every failure names the file."""

import contextlib
import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterator

from meshipu.errors import UserError, suggest
from meshipu.paths import AnyPath, as_path

PathLike = str | os.PathLike[str]

GZIP_MAGIC = b"\x1f\x8b"
# Words in the name of a file or an array that is not for training.
HELD_OUT = {"test", "t10k", "val", "valid", "validation", "eval"}
_SAVE = 'If it is text, save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'


@contextlib.contextmanager
def reading(file: AnyPath) -> Iterator[None]:
    """Turns a failure to read or unpack `file` into a UserError."""
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{file} does not exist.{_nearest_file(file)}") from None
    except IsADirectoryError:
        raise UserError(f"{file} is a folder. Name a file.") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{file} is a truncated or damaged gzip file: {error}.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}.") from None


def read_bytes(path: PathLike, unpack: bool = True) -> bytes:
    """Returns a file's contents, unpacked if they are gzipped, whatever the file is called."""
    file = as_path(path)
    with reading(file):
        contents = file.read_bytes()
        if unpack and contents.startswith(GZIP_MAGIC):
            contents = gzip.decompress(contents)
    if not contents:
        raise UserError(f"{file} is empty.")
    return contents


def read_text(path: PathLike) -> str:
    """Reads UTF-8, with or without a byte-order mark. Every line end becomes "\\n"."""
    text = decode(read_bytes(path), path)
    if not text.strip():
        raise UserError(f"{path} is empty, but for white space.")
    return text


def decode(contents: bytes, path: PathLike, lines_before: Callable[[], int] = int) -> str:
    """The text of a file, or of a part of it. Only an error counts the lines before that part."""
    try:
        text = contents.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        read = error.object[: error.start + 1]
        line = lines_before() + len(read.splitlines())
        raise UserError(
            f"{path} is not UTF-8: line {line} has the byte 0x{read[-1]:02x}. It "
            f"is in another encoding, such as UTF-16 or Windows-1252, or is truncated. {_SAVE}"
        ) from None
    # Converting a file to CRLF twice leaves two carriage returns before each line feed, and
    # joining files leaves marks at the starts of lines.
    if "\r" in text or "\ufeff" in text:
        text = re.sub("(?m)^\ufeff+", "", re.sub("\r\r?\n|\r", "\n", text))
    if "\0" in text:
        line = lines_before() + text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{path} has a NUL character on line {line}, as UTF-16 and binary files do. {_SAVE}"
        )
    return text


def words_in(name: str) -> set[str]:
    return set(re.findall("[a-z0-9]+", name.lower()))


def _nearest_file(path: AnyPath) -> str:
    try:
        return suggest(path.name, [each.name for each in path.parent.iterdir()])
    except OSError:
        return ""
