"""The files that a path stands for, as one numbered series of blocks."""

import glob
import hashlib
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from meshipu.data.contents import Contents
from meshipu.data.files import HELD_OUT, reading, words_in
from meshipu.data.formats import BLOCK, File, Record, open_file
from meshipu.errors import UserError

logger = logging.getLogger("meshipu")

_NOT_DATA = re.compile(
    r"(README|LICEN[CS]E)(\.\w+)?|_SUCCESS|_(common_)?metadata|dataset_infos?\.json", re.IGNORECASE
)
_ENTRIES, _LEAST_SPACING = 1024, 2**17  # The places at which gzipped files can be entered.
_SAMPLES, _SAMPLE = 4096, 2**14  # What a fingerprint reads.


class Corpus:
    """Files, with their blocks numbered in order.

    Attributes:
        size: The bytes of their records.
        blocks: How many there are.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self._first = np.cumsum([0, *(file.blocks for file in files)])
        self.size, self.blocks = sum(file.size for file in files), int(self._first[-1])

    def read(self, blocks: Iterable[int]) -> Iterator[Record]:
        """The records of `blocks`, in the order of the files."""
        for index, own in itertools.groupby(sorted(blocks), self._file_of):
            yield from self.files[index].read([int(x - self._first[index]) for x in own])

    def fingerprint(self) -> str:
        """A digest of the files' sizes and of 64 MB from all over them, but not of their names."""
        sizes = [_size(file.path) for file in self.files]
        stride = max(_SAMPLE, -(-sum(sizes) // _SAMPLES))
        digest = hashlib.sha256(str(sizes).encode())
        for file, size in zip(self.files, sizes):
            with reading(file.path), open(file.path, "rb") as opened:
                for start in (*range(0, size - _SAMPLE, stride), max(size - _SAMPLE, 0)):
                    opened.seek(start)
                    digest.update(opened.read(_SAMPLE))
        return digest.hexdigest()[:16]

    def _file_of(self, block: int) -> int:
        return int(np.searchsorted(self._first[1:], block, side="right"))


def find(path: Path, length: int) -> tuple[list[File], list[File]]:
    """Opens a file, a folder or a glob. Returns all files, and any that are named as held out.

    Args:
        path: The file, folder or glob.
        length: The tokens in a row. A passage of plain text fills several.
    """
    root, paths = _paths(path)
    spacing = max(sum(map(_size, paths)) // _ENTRIES, _LEAST_SPACING)
    contents = [Contents(each, spacing) for each in paths]
    empty = [each.path for each in contents if not each.size]
    if len(empty) == len(paths):
        raise UserError(f"{empty[0]} is empty.")
    if empty:
        logger.warning("Leaving out what is empty: %s.", listed(empty))
    total = sum(each.size for each in contents)
    passage = max(min(max(BLOCK, 16 * length), total // 64), 4 * length, 64)
    files = [open_file(each, passage) for each in contents if each.size]
    named = [x for x in files if words_in(str(x.path.relative_to(root))) & HELD_OUT]
    return files, named if len(named) < len(files) else []


def listed(paths: Sequence[Path]) -> str:
    return str(paths[0]) + (f" and {len(paths) - 1:,} more" if paths[1:] else "")


def _paths(path: Path) -> tuple[Path, list[Path]]:
    """Returns the files in order, and the folder that their names start from."""
    with reading(path):
        if path.is_file():
            return path.parent, [path]
        # The folders that exist are no part of a pattern, whatever is in their names.
        root = next(each for each in (path, *path.parents) if each.exists())
        pattern = str(path.relative_to(root))
        if root != path and not re.search(r"[*?[]", pattern):
            raise FileNotFoundError
        if not root.is_dir():
            raise UserError(f"{root} is neither a folder nor a file that can be read twice.")
        matches = [root / x for x in glob.glob(pattern, root_dir=root, recursive=True)]
        found = {each for each in matches if not each.is_dir()}
        for folder in set(matches) - found:
            inside = (folder / name for name in glob.glob("**", root_dir=folder, recursive=True))
            found |= {each for each in inside if not each.is_dir()}
    paths = sorted(each for each in found if not _NOT_DATA.fullmatch(each.name))
    if not paths:
        raise UserError(f"There is no data file {'in' if root == path else 'like'} {path}.")
    return root, paths


def _size(path: Path) -> int:
    with reading(path):
        return path.stat().st_size
