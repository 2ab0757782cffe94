"""Reads whole files as bytes or as text. Every failure names the file."""

import codecs
import gzip
import os
import re
import zlib
from pathlib import Path

from meshipu.errors import UserError, suggest

PathLike = str | os.PathLike[str]

_GZIP_MAGIC = b"\x1f\x8b"
_SAMPLE = 2**20  # Enough bytes to tell the encoding.
# The UTF-32 marks come first, because the little-endian one starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)
# Control characters that text does not use, and the stand-in for bytes that do not decode.
_NOT_TEXT = re.compile("[\x00-\x06\x0e-\x19\ufffd]")


def read_bytes(path: PathLike, unpack: bool = True) -> bytes:
    """Returns a file's contents, unpacked if they are gzipped, whatever the file is called."""
    path = Path(path)
    try:
        contents = path.read_bytes()
    except FileNotFoundError:
        raise UserError(f"{path} does not exist.{_nearest_file(path)}") from None
    except IsADirectoryError:
        raise UserError(f"{path} is a folder. Name a file.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if unpack and contents.startswith(_GZIP_MAGIC):
        try:
            contents = gzip.decompress(contents)
        except (EOFError, OSError, zlib.error) as error:
            raise UserError(f"{path} is a truncated or damaged gzip file: {error}.") from None
    if not contents:
        raise UserError(f"{path} is empty.")
    return contents


def read_text(path: PathLike) -> str:
    """Reads UTF-8 or UTF-16, with or without a byte-order mark. Every line end becomes "\\n"."""
    contents = read_bytes(path)
    encoding = _encoding(contents[:_SAMPLE])
    if not _is_mostly_text(contents[:_SAMPLE].decode(encoding, "replace")):
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. If it is text, save it as UTF-8.")
    try:
        text = contents.decode(encoding)
    except UnicodeDecodeError as error:
        if error.end == len(contents) and re.search("end of data|truncated", error.reason):
            raise UserError(
                f"{path} ends in the middle of a {encoding} character. It is truncated, or in "
                "another encoding."
            ) from None
        before = contents[: error.start].decode(encoding, "replace")
        line = _unify_line_ends(before).count("\n") + 1
        raise UserError(
            f"{path} is not UTF-8 or UTF-16 text: line {line} has the byte "
            f"0x{contents[error.start]:02x}. If it is text, save it as UTF-8."
        ) from None
    # Joining files leaves marks at the starts of lines.
    text = re.sub("(?m)^\ufeff+", "", _unify_line_ends(text))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{path} has a NUL character on line {line}. It is damaged, or not text.")
    if not text.strip():
        raise UserError(f"{path} is empty, but for white space.")
    return text


def _unify_line_ends(text: str) -> str:
    # Converting a file to CRLF twice leaves two carriage returns before each line feed.
    return re.sub("\r\r?\n|\r", "\n", text)


def _encoding(contents: bytes) -> str:
    for mark, encoding in _MARKS:
        if contents.startswith(mark):
            return encoding
    if b"\0" not in contents or _is_mostly_text(contents.decode("UTF-8", "replace")):
        return "UTF-8"
    # In UTF-16, each space and line end has a zero byte, always on the same side.
    little, big = (_count_blanks(contents, order) for order in ("UTF-16-LE", "UTF-16-BE"))
    if little == big:
        little, big = contents[1::2].count(0), contents[::2].count(0)
    if little == big:
        return "UTF-8"
    return "UTF-16-LE" if little > big else "UTF-16-BE"


def _is_mostly_text(text: str) -> bool:
    return len(_NOT_TEXT.findall(text)) <= len(text) / 10


def _count_blanks(contents: bytes, encoding: str) -> int:
    text = contents.decode(encoding, "ignore")
    return sum(text.count(blank) for blank in " \r\n")


def _nearest_file(path: Path) -> str:
    try:
        return suggest(path.name, os.listdir(path.parent))
    except OSError:
        return ""
