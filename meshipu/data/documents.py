"""Documents in files of any size, as shuffled and packed rows of tokens.

Each pass shuffles the files' blocks, and takes them a *window* at a time. A window's records are
shuffled, and become tokens a *bundle* at a time. A bundle's rows are shuffled once more. So a place
in training is three numbers, and going there takes one window's reading and one bundle's tokens.
"""

import copy
import functools
import hashlib
import itertools
import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from meshipu.data import corpus, packing
from meshipu.data.corpus import Corpus
from meshipu.data.examples import HELD_OUT_SHARE, Batch, Examples, Text, load
from meshipu.data.files import PathLike, read_text
from meshipu.data.formats import File, PlainText, Record, size_of
from meshipu.data.order import shuffled
from meshipu.data.records import documents_of, fields_of
from meshipu.data.tokenizer import Tokenizer
from meshipu.errors import UserError, check_count

if TYPE_CHECKING:
    import tensorflow as tf

logger = logging.getLogger("meshipu")

# The order of a run's data depends on these sizes, in bytes.
_WINDOW, _LEAST_BLOCKS = 2**24, 32
_BUNDLE, _BUNDLE_PER_TOKEN = 2**19, 256
_MOST_HELD_OUT = 2**18

_FIRST_CHECKED = 2**18
_AHEAD, _REMEMBERED = 32, 4096  # In batches.


class _Place(NamedTuple):
    window: int = 0  # It counts on through all passes.
    bundle: int = 0
    row: int = 0


def read_documents(path: PathLike, tokenizer: Tokenizer, length: int, vocab: int) -> "Documents":
    """Opens text, JSON lines, Parquet or TFRecord, and checks the first records and a sample.

    Args:
        path: A file, a folder or a glob.
        tokenizer: Makes the tokens. Chats need its template.
        length: The tokens in a row.
        vocab: The model's number of tokens.
    """
    check_count("length", length)
    check_count("vocab", vocab)
    return Documents(Path(path), tokenizer, length, vocab)


class Documents:
    """What `read_documents` returns. It has the methods of `Examples`, but no length.

    A batch has the features `tokens` and `positions`, which count from 0 in each document. Its
    labels are the next tokens, or -1 where there is no loss. All are `int32[batch, length]`.

    Attributes:
        source: What messages call this data.
        size: The bytes of its records.
        has_chats: Whether chats were among the records that were checked.
        text_file: Its file, if it is one file of plain text.
    """

    def __init__(self, path: Path, tokenizer: Tokenizer, length: int, vocab: int) -> None:
        self.source = str(path)
        self._tokenizer, self._length, self._vocab = tokenizer, length, vocab
        files, self._named = corpus.find(path, length)
        self._corpus = Corpus(files)
        self.size = self._corpus.size
        if not self.size:
            raise UserError(f"There are no records in {path}.")
        is_text = files[0].path == path and isinstance(files[0], PlainText)
        self.text_file = path if is_text else None
        self._left_out: frozenset[bytes] = frozenset()
        self._warned: list[Record] = []
        self._recent: dict[str, tuple[Any, Any]] = {}
        self._lock = threading.RLock()
        # Errors are cheapest now, and the first is the most useful.
        first = next(_bundles(self._in_order(), _FIRST_CHECKED), [])
        self._rows(first)
        checked = itertools.chain(first, self._keeping("sample", self._sample))
        self.has_chats = sum("messages" in fields_of(record) for record in checked) > 0

    def __str__(self) -> str:
        return f"{self.size:,} bytes of {self.source}"

    @functools.cached_property
    def fingerprint(self) -> str:
        return self._corpus.fingerprint()

    def split(self) -> tuple["Documents", Examples]:
        """Sets a held-out part aside, in memory. Training passes over any copy of its records.

        It comes from the files that are named for it, if there are any. The choice goes by the
        records' contents, so it is the same under every seed.
        """
        sample = self._sample(self._named) if self._named else self._keeping("sample", self._sample)
        self._recent.pop("sample", None)
        parsed = ((record, fields_of(record)) for record in sample)
        records = {_digest(x): (record, size_of(x)) for record, x in parsed if size_of(x)}
        if len(records) < (1 if self._named else 2):
            raise UserError(
                f"There is too little in {self.source} to train on some and hold some out. Give "
                "more records, or more text."
            )
        count = len(records) if self._named else max(len(records) // HELD_OUT_SHARE, 1)
        chosen: list[bytes] = []
        room = _MOST_HELD_OUT
        for digest, (_, size) in sorted(records.items()):
            if len(chosen) < count and size <= room:
                chosen.append(digest)
                room -= size
        chosen = chosen or [min(records, key=lambda digest: records[digest][1])]
        source = corpus.listed([file.path for file in self._named]) if self._named else self.source
        if self._named:
            logger.info("Holding out, by name, %s.", source)
        rows = self._rows(records[digest][0] for digest in chosen)
        train, named = copy.copy(self), set(self._named)
        train._corpus = Corpus([x for x in self._corpus.files if x not in named])
        train.size, train._left_out = train._corpus.size, self._left_out.union(chosen)
        train._named, train._recent = [], {}
        return train, Examples(*packing.as_batch(rows), source)

    def batch(self, seed: int, step: int, batch_size: int) -> Batch:
        """The features and labels of `step`. To find them it reads all earlier batches."""
        return _Reader(self, seed, batch_size, step).batch(step)

    def training_dataset(self, seed: int, batch_size: int, step: int = 0) -> "tf.data.Dataset":
        """The endless series of `batch` results, starting at `step`.

        An Estimator's checkpoints keep its place, so a resumed run reads no earlier batch.
        """
        import tensorflow as tf

        from meshipu.estimator.loop.position import keep_place

        reader = _Reader(self, seed, batch_size, step)
        keep_place(reader)
        steps = tf.data.Dataset.counter(step)
        return load(steps, reader.batch, self.no_rows, batch_size, in_turn=True).prefetch(_AHEAD)

    def ordered_dataset(self, batch_size: int) -> "tf.data.Dataset":
        """Every record once, bundle after bundle. The last batch may be short."""
        import tensorflow as tf

        check_count("batch_size", batch_size)
        starts = tf.data.Dataset.range(0, self._corpus.blocks, self._blocks_in_bundle)
        bundles = load(starts, lambda at: packing.as_batch(self._rows_from(at)), self.no_rows)
        return bundles.unbatch().batch(batch_size)

    def in_memory(self) -> Examples:
        """The rows of `ordered_dataset`."""
        starts = range(0, self._corpus.blocks, self._blocks_in_bundle)
        rows = np.concatenate([self._rows_from(block) for block in starts])
        return Examples(*packing.as_batch(rows), self.source)

    def windows(self) -> Text:
        """All of `text_file` in memory, as windows that start at any token."""
        assert self.text_file, "Only one file of plain text is one series of tokens."
        tokens = self._tokenizer.encode(read_text(self.text_file))
        self._tokenizer.check(tokens, self._vocab, self.source)
        return Text(tokens, self._length, self.source)

    @property
    def no_rows(self) -> Batch:
        """An empty batch, which has the types and shapes of any."""
        return packing.as_batch(self._rows([]))

    def _in_order(self) -> Iterator[Record]:
        for file in self._corpus.files:
            yield from file.read(range(file.blocks))

    def _rows_from(self, block: int) -> np.ndarray:
        stop = min(block + self._blocks_in_bundle, self._corpus.blocks)
        return self._rows(self._corpus.read(range(block, stop)))

    @property
    def _blocks_in_bundle(self) -> int:
        return max(self._corpus.blocks * self._bundle_size // self.size, 1)

    def _sample(self, files: Sequence[File] = ()) -> list[Record]:
        """A window's worth of records from all over `files`, or else over all."""
        part = Corpus(files) if files else self._corpus
        return list(part.read(range(0, part.blocks, _windows(part))))

    @property
    def _bundle_size(self) -> int:
        return max(_BUNDLE, _BUNDLE_PER_TOKEN * self._length)

    def _take(self, seed: int, place: _Place, count: int) -> tuple[np.ndarray, _Place]:
        """Returns `count` rows from `place` on, and the place after them."""
        taken, (window, bundle, row), last_fruitful = [], place, place.window
        while count:
            bundles = self._keeping("window", self._window, seed, window)
            if bundle >= len(bundles):
                window, bundle, row = window + 1, 0, 0
                if window > last_fruitful + 2 * _windows(self._corpus):
                    raise UserError(f"There is nothing to learn in {self.source}.")
                continue
            rows = self._keeping("bundle", self._bundle, seed, window, bundle)[row : row + count]
            if len(rows):
                taken.append(rows)
                row, count, last_fruitful = row + len(rows), count - len(rows), window
            else:
                bundle, row = bundle + 1, 0
        return np.concatenate(taken), _Place(window, bundle, row)

    def _window(self, seed: int, window: int) -> list[list[Record]]:
        blocks, windows = self._corpus.blocks, _windows(self._corpus)
        start, stop = (blocks * x // windows for x in (window, window + 1))
        records = list(self._corpus.read(shuffled(blocks, seed, start, stop - start)))
        order = _order(len(records), seed, window)
        return list(_bundles((records[x] for x in order), self._bundle_size))

    def _bundle(self, seed: int, window: int, bundle: int) -> np.ndarray:
        rows = self._rows(self._keeping("window", self._window, seed, window)[bundle])
        return rows[_order(len(rows), seed, window, bundle)]

    def _keeping(self, name: str, function: Any, *arguments: int) -> Any:
        """Calls `function`, unless the last call under this name was the same."""
        with self._lock:
            if self._recent.get(name, [None])[0] != arguments:
                self._recent.pop(name, None)  # Two windows would take twice the memory.
                self._recent[name] = arguments, function(*arguments)
            return self._recent[name][1]

    def _rows(self, records: Iterable[Record]) -> np.ndarray:
        pieces: list[np.ndarray] = []
        for record in records:
            fields = fields_of(record)
            if self._left_out and _digest(fields) in self._left_out:
                continue
            for document in documents_of(record, fields, self._tokenizer):
                self._check(record, document.tokens, is_plain="text" in fields)
                pieces += packing.cut(document, self._length)
        return packing.pack(pieces, self._length)

    def _check(self, record: Record, tokens: np.ndarray, is_plain: bool) -> None:
        if tokens.max(initial=0) >= self._vocab:
            self._tokenizer.check(tokens, self._vocab, record.where())
        if len(tokens) > self._length + 1 and not (is_plain or self._warned):
            self._warned.append(record)
            logger.warning(
                "%s has %d %ss, and length is %d. The answers of such records are learned whole, "
                "but from only the last part of what precedes them. To avoid that, raise length.",
                *(record.where(), len(tokens), self._tokenizer.unit, self._length),
            )


class _Reader:
    """One run's way through the documents. It knows where its recent batches start."""

    def __init__(self, documents: Documents, seed: int, batch_size: int, step: int) -> None:
        check_count("step", step, least=0)
        check_count("batch_size", batch_size)
        self._documents, self._seed, self._batch_size = documents, seed, batch_size
        self._first_step, self._origin, self._places = step, 0, {0: _Place()}

    def batch(self, step: int) -> Batch:
        return packing.as_batch(self._read(step, self._find(step)))

    def place(self, step: int) -> list[int]:
        return [step, *self._find(step)]

    def go_to(self, place: list[int] | None) -> None:
        """Without a place, the run has been reading other data, and this starts at its start."""
        self._origin, *rest = (
            place if place and place[0] <= self._first_step else [self._first_step]
        )
        self._places = {self._origin: _Place(*rest)}

    def _find(self, step: int) -> _Place:
        if step not in self._places:
            for earlier in range(max(x for x in list(self._places) if x < step), step):
                self._read(earlier, self._places[earlier])
        return self._places[step]

    def _read(self, step: int, place: _Place) -> np.ndarray:
        rows, self._places[step + 1] = self._documents._take(self._seed, place, self._batch_size)
        if step - _REMEMBERED > self._origin:
            self._places.pop(step - _REMEMBERED, None)
        return rows


def _windows(files: Corpus) -> int:
    """How many a pass has."""
    return max(min(-(-files.size // _WINDOW), files.blocks // _LEAST_BLOCKS), 1)


def _bundles(records: Iterable[Record], size: int) -> Iterator[list[Record]]:
    bundle, total = [], 0
    for record in records:
        bundle.append(record)
        if (total := total + record.size) >= size:
            yield bundle
            bundle, total = [], 0
    if bundle:
        yield bundle


def _order(count: int, *keys: int) -> np.ndarray:
    digest = hashlib.sha256(" ".join(map(str, keys)).encode()).digest()
    return shuffled(count, int.from_bytes(digest[:8]), 0, count) if count else np.arange(0)


def _digest(fields: dict[str, Any]) -> bytes:
    """The same for a record in any format, whatever else it carries."""
    turns = [x[key] for x in fields.get("messages", ()) for key in ("role", "content")]
    return hashlib.sha256("\0".join(turns or fields.values()).encode(errors="replace")).digest()
