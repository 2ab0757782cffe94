"""A language model's text: the data that it trains on, and the samples that it writes."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from meshipu.data import Data, Documents, Text, Tokenizer, read_documents
from meshipu.nn.sampling import Predict, draw, penalize, sample

logger = logging.getLogger("meshipu")

# Windows that start at any token make more of a small text than rows that are cut once.
_SMALL_TEXT = 2**24


def load(path: Path | None, params: Mapping[str, Any]) -> Data | Documents:
    """Files of documents, or else the language reference that ships with Python."""
    tokenizer, length, vocab = _tokenizer(params), params["length"], params["vocab"]
    if path:
        documents = read_documents(path, tokenizer, length, vocab)
        is_small = documents.text_file and documents.size <= _SMALL_TEXT
        return documents.windows() if is_small and not tokenizer.begin("").size else documents
    # The topics quote one another, which would put held-out text into training.
    paragraphs = "\n".join(topics[name] for name in sorted(topics)).split("\n\n")
    text, source = "\n\n".join(dict.fromkeys(paragraphs)), "Python's language reference"
    tokens = tokenizer.begin(text)
    tokenizer.check(tokens, vocab, source)
    return Text(tokens, length, source)


def generate(
    predict: Predict,
    params: Mapping[str, Any],
    *,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int | None,
    seed: int,
    chat: bool | None = None,
) -> Iterator[str]:
    """Continues `prompt`, or starts a text, for `tokens` tokens or until the model ends it.

    In a `chat` it answers `prompt` instead. None chats if there are a template and a prompt.
    """
    tokenizer, context = _tokenizer(params), params["context"] or params["length"]
    chat = bool(tokenizer.has_template and prompt) if chat is None else chat
    if chat:
        opening = tokenizer.chat([{"role": "user", "content": prompt}])
    else:
        opening = tokenizer.begin(prompt)
    ends = tokenizer.ends(params["end_tokens"], chat)
    tokenizer.check(opening, params["vocab"], "the prompt")
    start = opening.tolist()
    if not (prompt or chat) and params["start_token"] >= 0:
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
    return tokenizer.stream(
        itertools.takewhile(lambda x: x not in ends, sampled), () if chat else start
    )


def _tokenizer(params: Mapping[str, Any]) -> Tokenizer:
    return Tokenizer(params["tokenizer"], params["tokenizer_config"])
