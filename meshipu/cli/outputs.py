"""Writes the file that `--output` or `--html` names, and never over a user's own work.

Its last line is a comment with a digest of the rest, so a later run can tell if it was edited.
"""

import hashlib
import os
from pathlib import Path

from meshipu.cli.console import log
from meshipu.errors import UserError

HASH_COMMENT, HTML_COMMENT = "# {}\n", "<!-- {} -->\n"


def check_output(path: Path | None) -> Path | None:
    """Refuses, before any work is done, a file that could not or must not be written."""
    if path and path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    if path and not os.path.isdir(path.parent):
        raise UserError(f"Cannot write {path}: there is no folder {path.parent}.")
    if path and path.is_file() and not _is_replaceable(path):
        raise UserError(
            f"{path} exists, and is not as meshipu wrote it. Give another name, or delete it."
        )
    return path


def write_output(path: Path | None, contents: str, comment: str = HASH_COMMENT) -> None:
    if path is None:
        return
    check_output(path)
    body = contents.encode()
    try:
        path.write_bytes(body + comment.format(_stamp(body)).encode())
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    log.info("Wrote %s.", path)


def _is_replaceable(path: Path) -> bool:
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return not lines or _stamp(b"".join(lines[:-1])).encode() in lines[-1]


def _stamp(body: bytes) -> str:
    return f"Written by meshipu, with the digest {hashlib.sha256(body).hexdigest()[:16]}."
