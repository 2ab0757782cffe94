"""The host's half of generation. `tokens.Chunk` is the other, inside the model."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

# A prompt is read so many tokens at a time, by a second copy of the model. A short one does not
# repay building that, and is read as a sample is: one token at a time.
_CHUNK, _SHORT = 32, 16

Predict = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


class _Text(list[int]):
    """The tokens that a sample has seen. Unlike a list, it can be referred to weakly."""


# Samples that are drawn side by side take turns. This says whose text each model has cached.
_cached = weakref.WeakValueDictionary[tuple[int, int], _Text]()
_turn = threading.Lock()


def sample(
    predict: Predict,
    prompt: Sequence[int],
    count: int,
    context: int,
    choose: Callable[[np.ndarray, Sequence[int]], int],
) -> Iterator[int]:
    """Yields `count` tokens after `prompt`. `choose` picks each, from its logits and the text.

    The model sees at most `context` tokens. A key depends on its token's position, so the window
    cannot slide: when it is full, its newer half is read again from position 0.
    """
    seen = _Text(prompt[-context:])
    room = min(context, _rounded(len(seen) + count))
    cache = id(predict), room
    for _ in range(count):
        if len(seen) > context:
            seen = _Text(seen[-((context + 1) // 2) :])
        with _turn:
            known = len(seen) - 1 if _cached.pop(cache, None) is seen else 0
            size = 1 if len(seen) - known < _SHORT else _CHUNK
            for start in range(known, len(seen), size):
                logits = predict(chunk(seen[: start + size], start, size, room))["logits"][0]
            _cached[cache] = seen
        seen.append(choose(logits, seen))
        yield seen[-1]


def _rounded(room: int) -> int:
    """Each size of cache takes copies of the model, so there are at most four to a doubling."""
    step = max(64, 2 ** room.bit_length() // 8)
    return room + -room % step


def chunk(text: Sequence[int], start: int, size: int, room: int) -> dict[str, np.ndarray]:
    """The features of a `Chunk` that holds `text` from `start` on, for a cache of `room` tokens."""
    positions = np.minimum(np.arange(start, start + size), len(text) - 1)
    slots = np.full(room, -1)
    slots[start : len(text)] = range(len(text) - start)
    features = {"tokens": np.take(text, positions), "positions": positions, "slots": slots}
    return {name: x.astype(np.int32)[None] for name, x in features.items()}


def penalize(logits: np.ndarray, seen: Sequence[int], penalty: float) -> np.ndarray:
    """Lowers the logits of the tokens in `seen`: divides those above 0, multiplies the others."""
    logits, tokens = logits.copy(), np.unique(seen)
    logits[tokens] *= np.where(logits[tokens] > 0, 1 / penalty, penalty)
    return logits


def draw(
    logits: np.ndarray, temperature: float, top_k: int | None, rng: np.random.Generator
) -> int:
    """Samples from the softmax of `logits / temperature`, among the `top_k` likeliest tokens."""
    if not temperature:
        return int(np.argmax(logits))
    if top_k and top_k < len(logits):
        logits = np.where(logits >= np.partition(logits, -top_k)[-top_k], logits, -np.inf)
    # The largest logit under Gumbel noise is such a sample. Each token has noise of its own, so
    # rounding in the logits, which differs between layouts, can only decide a near tie.
    return int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape)))
