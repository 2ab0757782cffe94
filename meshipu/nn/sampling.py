"""The host's half of generation. `tokens.Chunk` is the other, inside the model."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

# Tokens in one call. Reading the weights is most of a call's cost, so a few cost little more than
# one, and a prompt needs no second copy of the model.
CHUNK = 8

Predict = Callable[[Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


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
    seen, cached = list(prompt[-context:]), 0
    text = np.zeros((1, min(context, len(seen) + count)), np.int32)
    for _ in range(count):
        if len(seen) > context:
            seen, cached = seen[-((context + 1) // 2) :], 0
        text[0, : len(seen)] = seen
        for start in range(cached, len(seen), CHUNK):
            cached = min(start + CHUNK, len(seen))
            span = {"start": np.array([start], np.int32), "stop": np.array([cached], np.int32)}
            logits = predict({"text": text, **span})["logits"][0]
        seen.append(choose(logits, seen))
        yield seen[-1]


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
