"""Cuts documents to the length of a row, and packs several into each."""

import bisect
from collections.abc import Iterator, Sequence

import numpy as np

from meshipu.data.examples import Batch
from meshipu.data.records import Document

# Rows are kept as one array, `[rows, 3, length]`, which has these along its second axis.
_TOKENS, _POSITIONS, _LABELS = range(3)


def cut(document: Document, length: int) -> Iterator[np.ndarray]:
    """Yields pieces, `[3, at most length]`. Each label is in one piece, and no piece has none.

    Where a piece takes up an answer, at least half a row of what came before goes with it.
    """
    tokens, learned = document
    todo = np.flatnonzero(learned[1:])
    is_plain = len(todo) == len(tokens) - 1 and learned[0]
    while len(todo):
        if is_plain:
            start = todo[0]
        else:
            start = 0 if todo[0] < length else min(todo[0] - length // 2, todo[-1] + 1 - length)
        own, todo = np.split(todo, [np.searchsorted(todo, start + length)])
        piece = np.full((3, own[-1] + 1 - start), -1, np.int32)
        piece[_TOKENS], piece[_POSITIONS] = tokens[start : own[-1] + 1], np.arange(piece.shape[1])
        piece[_LABELS, own - start] = tokens[own + 1]
        yield piece


def pack(pieces: Sequence[np.ndarray], length: int) -> np.ndarray:
    """Longest first, each piece goes to the row that it leaves with the least room."""
    rooms: list[tuple[int, int]] = []
    places, count = [], 0
    for piece in sorted(pieces, key=lambda piece: -piece.shape[1]):
        size = piece.shape[1]
        if (fitting := bisect.bisect(rooms, (size, -1))) < len(rooms):
            room, row = rooms.pop(fitting)
        else:
            room, row, count = length, count, count + 1
        places.append((row, length - room, piece))
        bisect.insort(rooms, (room - size, row))
    rows = np.zeros((count, 3, length), np.int32)
    rows[:, _LABELS] = -1
    for row, start, piece in places:
        rows[row, :, start : start + piece.shape[1]] = piece
    return rows


def as_batch(rows: np.ndarray) -> Batch:
    tokens, positions, labels = np.ascontiguousarray(rows.swapaxes(0, 1))
    return {"positions": positions, "tokens": tokens}, labels
