"""Files of text, JSON lines, Parquet and TFRecord, each cut into blocks that are read alone."""

import array
import codecs
import contextlib
import csv
import functools
import itertools
import json
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from meshipu.data.contents import Contents
from meshipu.data.files import decode
from meshipu.errors import UserError, import_extra

FIELDS = ("text", "prompt", "completion", "messages", "tools")
# The order of a run's data depends on these sizes.
BLOCK = 2**15
_BLOCKS_IN_GROUP = 512  # Reading a block of Parquet means unpacking its row group up to there.
_ROWS = 1024

_HEAD = 2**16
_OBJECT = re.compile(r"""\s*\{\s*(["']|$)""")
_ARRAY = re.compile(r'\s*\[\s*(\[\s*)?[{"]')
_HEADING = re.compile(r"([\w.-]+( [\w.-]+)?)?")
_ELSE = {".arrow", ".bz2", ".lz4", ".npy", ".npz", ".tar", ".tgz", ".xlsx", ".xz", ".zip", ".zst"}


class Record(NamedTuple):
    """A record as its file has it.

    Attributes:
        at: Its offset in the file, or else its number.
        size: About how many bytes it has.
        begins: False for a passage of text that goes on from another, and likewise `ends`.
    """

    file: "File"
    at: int
    raw: Any
    size: int
    begins: bool = True
    ends: bool = True

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where()}: {problem}")

    def where(self) -> str:
        return f"{self.file.path}, {self.file.locate(self.at)}"


class File:
    """A file of records.

    Attributes:
        size: The bytes of its records.
        blocks: How many blocks it has. Each record is in one, and a block may be empty.
    """

    blocks: int

    def __init__(self, contents: Contents) -> None:
        self._contents, self.path, self.size = contents, contents.path, contents.size

    def read(self, blocks: Sequence[int]) -> Iterator[Record]:
        """The records of `blocks`, which are in order."""
        raise NotImplementedError

    def parse(self, record: Record) -> Any:
        """The record's fields by name."""
        raise NotImplementedError

    def locate(self, at: int) -> str:
        return f"line {self._lines_before(at) + 1}"

    def _lines_before(self, offset: int) -> int:
        with self._contents.open() as file:
            sizes = (min(2**20, offset - start) for start in range(0, offset, 2**20))
            return sum(file.read(size).count(b"\n") for size in sizes)

    def _exactly(self, file: Any, start: int, stop: int) -> bytes:
        file.seek(start)
        if len(contents := file.read(stop - start)) < stop - start:
            raise UserError(f"{self.path} has shrunk while it was being read.")
        return contents


class PlainText(File):
    """One document. Each block is a passage of about `passage` bytes."""

    def __init__(self, contents: Contents, passage: int) -> None:
        super().__init__(contents)
        self.blocks = max(1, self.size // passage)
        self._reach = passage // 2

    def read(self, blocks: Sequence[int]) -> Iterator[Record]:
        with self._contents.open() as file:
            for block in blocks:
                start, stop = (self.size * x // self.blocks for x in (block, block + 1))
                text = self._exactly(file, start, min(stop + self._reach, self.size))
                first = self._edge(text, 0) if start else 0
                text = text[first : self._edge(text, stop - start)]
                yield Record(self, start + first, text, len(text), not start, stop == self.size)

    def parse(self, record: Record) -> Any:
        return {"text": decode(record.raw, self.path, lambda: self._lines_before(record.at))}

    def _edge(self, text: bytes, start: int) -> int:
        """The next start of a line, or else of a word, or else of a character."""
        for edge in (rb"\n", rb"(?= )", rb"(?![\x80-\xbf])"):
            if found := re.compile(edge).search(text, start, start + self._reach):
                return found.end()
        return start


class JsonLines(File):
    """A block has the lines that start in it."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self.blocks = -(-self.size // BLOCK)

    def read(self, blocks: Sequence[int]) -> Iterator[Record]:
        with self._contents.open() as file:
            for block in blocks:
                at, stop = max(block * BLOCK - 1, 0), min((block + 1) * BLOCK, self.size)
                lines = self._exactly(file, at, stop).split(b"\n")
                if block:
                    at += len(lines.pop(0)) + 1
                if lines and lines[-1]:
                    lines[-1] += file.readline(self.size - stop)
                for line in lines:
                    if raw := line.removeprefix(codecs.BOM_UTF8).strip():
                        yield Record(self, at, raw, len(raw))
                    at += len(line) + 1

    def parse(self, record: Record) -> Any:
        text = decode(record.raw, self.path, lambda: self._lines_before(record.at))
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = str(error).replace("line 1 ", "").partition(" (char")[0]
            raise record.error(
                f"This is not JSON ({reason}). Each line must be one whole object."
            ) from None


class Parquet(File):
    """A block is a run of rows within a row group."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        with self._open() as table:
            names, details = table.schema_arrow.names, table.metadata
            groups = [details.row_group(x) for x in range(details.num_row_groups)]
        self._columns = [name for name in names if name in FIELDS]
        if not self._columns:
            raise UserError(f"{self.path}: {lacking(names)}")
        self._rows = np.array([group.num_rows for group in groups], np.int64)
        sizes = np.array([self._bytes_of(group) for group in groups], np.int64)
        # Values that repeat take few bytes in the file.
        wanted = np.maximum(np.minimum(sizes // BLOCK, _BLOCKS_IN_GROUP), self._rows // _ROWS)
        self._step = np.maximum(self._rows // np.maximum(wanted, 1), 1)
        self._first = np.cumsum([0, *-(-self._rows // self._step)])
        self.size, self.blocks = int(sizes.sum()), int(self._first[-1])

    def read(self, blocks: Sequence[int]) -> Iterator[Record]:
        group_of = functools.partial(np.searchsorted, self._first[1:], side="right")
        with self._open() as table:
            for group, own in itertools.groupby(blocks, group_of):
                wanted = {int(block - self._first[group]) for block in own}
                step, before = int(self._step[group]), int(self._rows[:group].sum())
                batches = table.iter_batches(step, [int(group)], self._columns, use_threads=False)
                at = 0
                for batch in batches:
                    # A batch is shorter than a block only at the end, or if its text is huge.
                    if at // step in wanted or (at + len(batch) - 1) // step in wanted:
                        for number, row in enumerate(batch.to_pylist(), at):
                            if number // step in wanted:
                                yield Record(self, before + number, row, size_of(row))
                    if (at := at + len(batch)) // step > max(wanted):
                        break

    def parse(self, record: Record) -> Any:
        return record.raw

    def locate(self, at: int) -> str:
        return f"row {at + 1}"

    def _bytes_of(self, group: Any) -> int:
        columns = map(group.column, range(group.num_columns))
        used = (x for x in columns if x.path_in_schema.partition(".")[0] in self._columns)
        return sum(column.total_uncompressed_size for column in used)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        arrow = import_extra("pyarrow", "parquet", f"Reading {self.path}")
        from pyarrow import parquet

        with self._contents.open() as file:
            try:
                yield parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
                reason = " ".join(str(error).split()).rstrip(".")
                raise UserError(
                    f"{self.path} is a truncated or damaged Parquet file: {reason}."
                ) from None


class TfRecord(File):
    """Of `tf.train.Example`s. Only a walk from the start finds where its records begin."""

    _HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._starts, self._numbers = array.array("q"), array.array("q")
        at = number = 0
        with contents.open() as file:
            while at < self.size:
                if not self._starts or at >= self._starts[-1] + BLOCK:
                    self._starts.append(at)
                    self._numbers.append(number)
                file.seek(at)
                at += int.from_bytes(file.read(8), "little") + 16
                number += 1
        if at > self.size:
            raise Record(self, number - 1, None, 0).error("The file is truncated or damaged.")
        self.blocks = len(self._starts)
        self._starts.append(at)

    @classmethod
    def starts(cls, head: bytes) -> bool:
        return len(head) >= 16 and cls._HEADER.unpack_from(head)[1] == _checksum(head[:8])

    def read(self, blocks: Sequence[int]) -> Iterator[Record]:
        with self._contents.open() as file:
            for block in blocks:
                contents = self._exactly(file, self._starts[block], self._starts[block + 1])
                at, number = 0, self._numbers[block]
                while at < len(contents):
                    size = self._HEADER.unpack_from(contents, at)[0]
                    yield Record(self, number, contents[at + 12 : at + size + 16], size)
                    at, number = at + size + 16, number + 1

    def parse(self, record: Record) -> Any:
        import tensorflow as tf
        from google.protobuf.message import DecodeError

        body, footer = record.raw[:-4], record.raw[-4:]
        if footer != self._FOOTER.pack(_checksum(body)):
            raise record.error("It is damaged: its checksum is wrong.")
        try:
            features = tf.train.Example.FromString(body).features.feature
        except DecodeError:
            raise record.error("It is not a tf.train.Example.") from None
        values = {name: features[name].bytes_list.value for name in features}
        return {name: x[0] if len(x) == 1 else list(x) for name, x in values.items()}

    def locate(self, at: int) -> str:
        return f"record {at + 1}"


def open_file(contents: Contents, passage: int) -> File:
    """Tells the format by the first bytes, since a name may be anything."""
    path = contents.path
    with contents.open() as file:
        head = file.read(_HEAD)
    suffix = "." + path.name.lower().removesuffix(".gz").rpartition(".")[2]
    if head.startswith(b"PAR1"):
        return Parquet(contents)
    if TfRecord.starts(head):
        return TfRecord(contents)
    if suffix in _ELSE:
        raise UserError(
            f"{path} is a {suffix} file. Give text, JSON lines, Parquet or TFRecord, plain or "
            "gzipped."
        )
    text = head.decode("utf-8-sig", "replace")
    if _ARRAY.match(text):
        raise UserError(
            f"{path} is one JSON array. Put each record on a line of its own, as this does: "
            f"jq -c '.[]' {path.name}"
        )
    lines = list(itertools.islice(filter(str.strip, re.split("[\r\n]+", text)), 20))
    objects = [bool(_OBJECT.match(line)) for line in lines]
    if (
        suffix in (".json", ".jsonl", ".ndjson")
        or any(objects[:1])
        or 2 * sum(objects) >= len(lines) > 0
    ):
        return JsonLines(contents)
    if suffix in (".csv", ".tsv") or _is_table(lines):
        raise UserError(
            f"{path} is a table of separated values. Save it as JSON lines or Parquet, with the "
            "field text, or prompt and completion."
        )
    return PlainText(contents, passage)


def lacking(names: Sequence[str]) -> str:
    return (
        "A record needs the field text, or prompt and completion, or messages. This has "
        f"{', '.join(map(repr, names)) or 'none'}."
    )


def size_of(value: Any) -> int:
    """The characters in a record's fields."""
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1


def _is_table(lines: Sequence[str]) -> bool:
    """Whether short headings stand over rows of as many values. The last row may be cut short."""
    for delimiter in ",;\t":
        with contextlib.suppress(csv.Error, ValueError):
            headings, *rows = csv.reader(lines, delimiter=delimiter)
            widths = {len(row) for row in rows[:-1] or rows}
            are_names = all(map(_HEADING.fullmatch, headings)) and any(headings[1:])
            if are_names and (widths == {len(headings)} or {*headings} & {*FIELDS}):
                return True
    return False


def _checksum(contents: bytes) -> int:
    value = google_crc32c.value(contents)
    return ((value >> 15 | value << 17) + 0xA282EAD8) % 2**32
