"""A language model's text: the data that it trains on, and the samples that it writes."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from meshipu import UserError
from meshipu.data import Data, Text, Tokenizer, read_text
from meshipu.nn.sampling import Predict, draw, penalize, sample

logger = logging.getLogger("meshipu")


def load(path: Path | None, params: Mapping[str, Any]) -> Data:
    """A text file, or else the language reference that ships with Python."""
    if path is None:
        # The topics quote one another, which would put held-out text into training.
        paragraphs = "\n".join(topics[name] for name in sorted(topics)).split("\n\n")
        text, source = "\n\n".join(dict.fromkeys(paragraphs)), "Python's language reference"
    else:
        text, source = read_text(path), str(path)
    tokens = _encode(text, source, Tokenizer(params["tokenizer"]), params)
    return Text(tokens, params["length"], source)


def generate(
    predict: Predict,
    params: Mapping[str, Any],
    *,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int | None,
    seed: int,
) -> Iterator[str]:
    """Continues `prompt`, or starts a text, for `tokens` tokens or until the model ends it."""
    tokenizer, context = Tokenizer(params["tokenizer"]), params["context"] or params["length"]
    start = _encode(prompt, "the prompt", tokenizer, params).tolist()
    ends = [int(x) if x else tokenizer.end for x in params["end_tokens"].split("+")]
    if not start and params["start_token"] >= 0:
        start = [params["start_token"]]
    elif not start:
        start = tokenizer.encode("\n").tolist() if tokenizer.end is None else [tokenizer.end]
    if len(start) > context:
        logger.warning("The model reads only the prompt's last %d %ss.", context, tokenizer.unit)
    rng = np.random.default_rng(seed)

    def choose(logits: np.ndarray, seen: Sequence[int]) -> int:
        logits = penalize(logits, seen, params["repetition_penalty"])
        return draw(logits[: tokenizer.size], temperature, top_k, rng)

    sampled = sample(predict, start, tokens, context, choose)
    return tokenizer.stream(itertools.takewhile(lambda x: x not in ends, sampled), start)


def _encode(text: str, source: str, tokenizer: Tokenizer, params: Mapping[str, Any]) -> np.ndarray:
    tokens = tokenizer.encode(text)
    if tokens.max(initial=0) >= params["vocab"]:
        raise UserError(
            f"There is a {tokenizer.unit} {tokens.max()} in {source}, but parameter vocab is "
            f"{params['vocab']}. A vocab of {tokenizer.size} holds any text."
        )
    return tokens
