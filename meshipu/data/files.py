"""Reads whole files as bytes or as text. Every failure names the file."""

import gzip
import os
import re
import zlib

from meshipu.errors import UserError, suggest
from meshipu.paths import AnyPath, as_path

PathLike = str | os.PathLike[str]

_GZIP_MAGIC = b"\x1f\x8b"
_SAVE = 'If it is text, save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'


def read_bytes(path: PathLike, unpack: bool = True) -> bytes:
    """Returns a file's contents, unpacked if they are gzipped, whatever the file is called."""
    file = as_path(path)
    try:
        contents = file.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{file} does not exist.{_nearest_file(file)}") from None
    except IsADirectoryError:
        raise UserError(f"{file} is a folder. Name a file.") from None
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    if unpack and contents.startswith(_GZIP_MAGIC):
        try:
            contents = gzip.decompress(contents)
        except (EOFError, OSError, zlib.error) as error:
            raise UserError(f"{file} is a truncated or damaged gzip file: {error}.") from None
    if not contents:
        raise UserError(f"{file} is empty.")
    return contents


def read_text(path: PathLike) -> str:
    """Reads UTF-8, with or without a byte-order mark. Every line end becomes "\\n"."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        read = error.object[: error.start + 1]
        raise UserError(
            f"{path} is not UTF-8: line {len(read.splitlines())} has the byte 0x{read[-1]:02x}. It "
            f"is in another encoding, such as UTF-16 or Windows-1252, or is truncated. {_SAVE}"
        ) from None
    # Converting a file to CRLF twice leaves two carriage returns before each line feed, and
    # joining files leaves marks at the starts of lines.
    text = re.sub("(?m)^\ufeff+", "", re.sub("\r\r?\n|\r", "\n", text))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{path} has a NUL character on line {line}, as UTF-16 and binary files do. {_SAVE}"
        )
    if not text.strip():
        raise UserError(f"{path} is empty, but for white space.")
    return text


def _nearest_file(path: AnyPath) -> str:
    try:
        return suggest(path.name, [each.name for each in path.parent.iterdir()])
    except OSError:
        return ""
