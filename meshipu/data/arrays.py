"""Reads examples from NumPy archives and from IDX files, the format of MNIST."""

import io
import math
import os
import re
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np

from meshipu.data.examples import Data, Examples
from meshipu.data.files import HELD_OUT, PathLike, read_bytes, words_in
from meshipu.errors import UserError

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_ZIP_MAGIC = b"PK"

_FEATURES = {"x", "features", "images", "inputs"}
_LABELS = {"y", "labels", "targets"}
_NPZ_FORM = (
    "Name the arrays x and y, or x_train, y_train, x_test and y_test. The labels, y, are optional."
)


def read_arrays(path: PathLike) -> Data:
    """Reads an .npz file, an IDX file of images, or a folder of IDX files.

    An IDX file's labels are in the file beside it that has "labels" for "images" in its name.

    Returns:
        The training and held-out examples if the data has both, and otherwise its one part.
    """
    path = Path(path)
    if path.is_dir():
        return _read_idx_folder(path)
    contents = read_bytes(path)
    if contents.startswith(_ZIP_MAGIC):
        return _read_npz(path, contents)
    return _with_idx_labels(path, _parse_idx(path, contents))


def _read_npz(path: Path, contents: bytes) -> Data:
    try:
        with np.load(io.BytesIO(contents), allow_pickle=False) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError) as error:
        if "Object arrays" in str(error):
            raise UserError(f"{path} holds Python objects. Save arrays of numbers.") from None
        raise UserError(f"{path} is a truncated or damaged .npz file: {error}.") from None

    def find(kinds: set[str], held_out: bool) -> np.ndarray | None:
        names = [
            name
            for name in arrays
            if words_in(name) & kinds and bool(words_in(name) & HELD_OUT) == held_out
        ]
        if len(names) > 1:
            raise UserError(f"{path} has both {names[0]!r} and {names[1]!r}. {_NPZ_FORM}")
        return _checked(arrays[names[0]], f"Array {names[0]!r} of {path}") if names else None

    parts = []
    for held_out in (False, True):
        features, labels = find(_FEATURES, held_out), find(_LABELS, held_out)
        if features is not None:
            parts.append(Examples(features, labels, str(path)))
        elif labels is not None:
            parts.clear()
            break
    if not parts:
        raise UserError(f"{path} has the arrays [{', '.join(arrays)}]. {_NPZ_FORM}")
    return parts[0] if len(parts) == 1 else _matched(*parts)


def _read_idx_folder(folder: Path) -> Data:
    images = [name for name in _idx_names(folder) if "images" in name.lower()]
    held_out = [name for name in images if words_in(name) & HELD_OUT]
    train = [name for name in images if name not in held_out]
    if not images:
        raise UserError(
            f"The folder {folder} has no IDX file of images, such as train-images-idx3-ubyte.gz. "
            "For an .npz file, name the file itself."
        )
    if len(train) > 1 or len(held_out) > 1:
        raise UserError(
            f"The folder {folder} has several data sets: {', '.join(images)}. "
            "Name one file, or give each set a folder."
        )
    paths = [folder / name for name in train + held_out]
    parts = [_with_idx_labels(path, _parse_idx(path, read_bytes(path))) for path in paths]
    return parts[0] if len(parts) == 1 else _matched(*parts)


def _idx_names(folder: Path) -> list[str]:
    """The folder's IDX files, without gzipped twins and hidden files."""
    try:
        names = {name for name in os.listdir(folder) if (folder / name).is_file()}
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None
    return sorted(
        name
        for name in names
        if re.fullmatch(r"[^.].*(idx\d?|ubyte)(\.gz)?", name, re.IGNORECASE)
        and not (name.endswith(".gz") and name.removesuffix(".gz") in names)
    )


def _with_idx_labels(path: Path, images: np.ndarray) -> Examples:
    if images.ndim == 1:
        raise UserError(f"{path} holds labels. Name the file of images, or the folder.")
    start, found, _ = path.name.lower().partition("images")
    names = [name for name in _idx_names(path.parent) if name.lower().startswith(f"{start}labels")]
    if not (found and names):
        return Examples(images, None, str(path))
    labels_path = path.with_name(names[0])
    labels = _parse_idx(labels_path, read_bytes(labels_path))
    if len(labels) != len(images):
        raise UserError(
            f"{path} has {len(images):,} images, but {labels_path} has {len(labels):,} labels."
        )
    return Examples(images, labels, str(path))


def _parse_idx(path: Path, contents: bytes) -> np.ndarray:
    if len(contents) < 4 or contents[:2] != b"\0\0" or contents[2] not in _IDX_TYPES:
        raise UserError(f"{path} is neither an IDX file nor an .npz file.")
    dtype, rank = np.dtype(_IDX_TYPES[contents[2]]), contents[3]
    header = 4 + 4 * rank
    if len(contents) < header or not rank:
        raise UserError(f"{path} is truncated or damaged: its IDX header is incomplete.")
    shape = struct.unpack(f">{rank}I", contents[4:header])
    expected = header + math.prod(shape) * dtype.itemsize
    if len(contents) != expected:
        raise UserError(
            f"{path} is {'truncated' if len(contents) < expected else 'too long'}: an array of "
            f"shape {list(shape)} takes {expected:,} bytes, and the file has {len(contents):,}."
        )
    return _checked(np.frombuffer(contents, dtype, offset=header).reshape(shape), str(path))


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    """Returns finite numbers in the machine's byte order."""
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "buif":
        raise UserError(f"{name} does not hold numbers.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0][0]
        raise UserError(f"{name} has a NaN or an infinity in row {row}.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _matched(train: Examples, held_out: Examples) -> Data:
    for kind in ("features", "labels"):
        first, second = (_describe(getattr(part, kind)) for part in (train, held_out))
        if first != second:
            raise UserError(
                f"The training {kind} of {train.source} are {first}, but the held-out {kind} of "
                f"{held_out.source} are {second}."
            )
    return train, held_out


def _describe(array: np.ndarray | None) -> str:
    return "missing" if array is None else f"{array.dtype}{list(array.shape[1:])}"
