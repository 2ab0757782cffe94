"""Turns text into tokens and back: as UTF-8 bytes, or by a Hugging Face `tokenizer.json`."""

import codecs
import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from meshipu.data.files import PathLike, read_bytes, read_text
from meshipu.data.template import Messages, Template
from meshipu.errors import UserError, import_extra

_BYTES = 256
END_OF_TEXT = "<|endoftext|>"
# The library keeps much more than the token for each one, so a long text goes through in parts.
# They end at the edge of a word or a line, where the text nearby shows that no token changes.
_PART, _NEARBY, _TRIES = 250_000, 200, 20
_EDGE = re.compile(r"(?<=\S)(?=\s)|(?<=\n)(?=\S)")


class Tokenizer:
    """A vocabulary.

    Args:
        path: A `tokenizer.json` file. Without one, each byte is a token.
        config: A `tokenizer_config.json` file, for its special tokens and its chat template.

    Attributes:
        size: One more than the largest token.
        unit: What to call a token: "byte" or "token".
        end: The config's `eos_token`, or else `<|endoftext|>`, or None if there is neither.
        has_template: Whether the config has a chat template.
    """

    def __init__(self, path: PathLike | None = None, config: PathLike | None = None) -> None:
        self.size, self.unit = _BYTES, "byte"
        self.end: int | None = None
        self._model: Any = None
        self._opening: list[int] = []
        if path:
            self._load(path)
        self._config = config
        self._names, self._template = read_config(config) if config else ({}, None)
        self.has_template = bool(self._template)
        if name := self._names.get("eos_token"):
            if len(tokens := self.following(name)) != 1:
                raise UserError(
                    f"The eos_token of {config}, {name!r}, is not one token of "
                    f"{path or 'bytes'}. Give the tokenizer.json of the same model."
                )
            self.end = int(tokens[0])

    def _load(self, path: PathLike) -> None:
        self._library, self._model = _library(path), read_tokenizer(path)
        self.size, self.unit = max(self._model.get_vocab().values(), default=-1) + 1, "token"
        self.end = self._model.token_to_id(END_OF_TEXT)
        if self._model.num_special_tokens_to_add(False):
            marked = self._model.encode("a")
            self._opening = marked.ids[: [*marked.special_tokens_mask, 0].index(0)]

    def encode(self, text: str) -> np.ndarray:
        """Returns a vector of tokens, and adds none of its own."""
        # Python keeps the bytes of a command line that are not UTF-8 as surrogates.
        raw = text.encode(errors="surrogateescape")
        if self._model is None:
            return np.frombuffer(raw, np.uint8)
        parts = self._parts(raw.decode(errors="replace"))
        return np.fromiter(itertools.chain.from_iterable(map(self._ids, parts)), np.int32)

    def begin(self, text: str) -> np.ndarray:
        """The tokens of a text's start, after any that the model expects there, such as BOS."""
        tokens = self.encode(text)
        return np.insert(tokens, 0, self._opening) if self._opening else tokens

    def following(self, text: str) -> np.ndarray:
        """The tokens of a text that goes on from another, without the space that marks a start."""
        if self._model is None:
            return self.encode(text)
        line, both = self.encode("\n"), self.encode("\n" + text)
        return both[len(line) :] if np.array_equal(both[: len(line)], line) else self.encode(text)

    def chat(self, messages: Messages) -> np.ndarray:
        """The tokens of a conversation, up to where the assistant's next answer starts.

        Args:
            messages: Each has a "role", such as "user", and a "content".
        """
        return self.encode(self.template.render(messages, prompting=True))

    @functools.cached_property
    def template(self) -> Template:
        if not self._template:
            lack = f"{self._config} has none" if self._config else "there is no tokenizer_config"
            raise UserError(
                f"A chat needs the model's chat template, and {lack}. Use a model that was tuned "
                "for chat, or give a tokenizer_config.json with a chat_template."
            )
        return Template(self._template, self._names, str(self._config))

    @functools.cached_property
    def _special(self) -> frozenset[int]:
        """The tokens that were added to the vocabulary as marks, such as the end of a turn."""
        added = self._model.get_added_tokens_decoder() if self._model else {}
        marks = {token for token, details in added.items() if details.special}
        return frozenset(marks if self.end is None else marks | {self.end})

    def check(self, tokens: np.ndarray, vocab: int, source: str) -> None:
        """Refuses tokens that a model of `vocab` tokens does not have."""
        if tokens.max(initial=0) >= vocab:
            raise UserError(
                f"There is a {self.unit} {tokens.max()} in {source}, but parameter vocab is "
                f"{vocab}. A vocab of {self.size} holds any text."
            )

    def closing(self, text: str) -> int | None:
        """The special token with which `text` ends, but for white space, if there is one."""
        tokens = self.encode(text.rstrip()[-_NEARBY:]).tolist()
        return tokens[-1] if tokens and tokens[-1] in self._special else None

    def ends(self, given: str, chat: bool) -> list[int]:
        """The tokens that end a sample.

        Args:
            given: Such as "2+7". "" stands for `end`, and "-1" for none at all.
            chat: Adds those that training on chats puts after an answer. A base model's config
                does not list them.
        """
        ends = [int(x) if x else self.end for x in given.split("+")]
        if chat and ends != [-1]:
            turns = [{"role": role, "content": "."} for role in ("user", "assistant")]
            with contextlib.suppress(UserError):  # Some templates insist on a system message.
                closing = self.closing(self.template.render(turns, prompting=False))
                ends.append(self.end if closing is None else closing)
        return [x for x in dict.fromkeys(ends) if x is not None and x >= 0]

    def _parts(self, text: str) -> Iterator[str]:
        start = 0
        for wanted in range(_PART, len(text), _PART):
            for edge in itertools.islice(_EDGE.finditer(text, wanted, wanted + _PART // 2), _TRIES):
                cut = edge.start()
                before, after = text[cut - _NEARBY : cut], text[cut : cut + _NEARBY]
                if self._ids(before) + self._ids(after) == self._ids(before + after):
                    yield text[start:cut]
                    start = cut
                    break
        yield text[start:]

    def _ids(self, text: str) -> list[int]:
        return self._model.encode(text, add_special_tokens=False).ids

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text that each token completes, and then whatever is left unfinished.

        Args:
            tokens: Read one at a time. A character may take several.
            after: The tokens that come before, which may decide on a space.
        """
        if self._model is None:
            yield from codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", "replace")
            return
        decoder, waiting = self._library.decoders.DecodeStream(), []
        for token in after:
            decoder.step(self._model, token)
        for token in tokens:
            waiting.append(token)
            try:
                text = decoder.step(self._model, token)
            except Exception:  # The library's answer to a stray byte after good ones.
                text = self._model.decode(waiting, skip_special_tokens=False)
                decoder = self._library.decoders.DecodeStream()
                decoder.step(self._model, token)
            if text is not None:
                waiting.clear()
                yield text
        if waiting:
            yield self._model.decode(waiting, skip_special_tokens=False)


def _library(path: PathLike) -> Any:
    return import_extra("tokenizers", "huggingface", f"The tokenizer {path}")


def read_tokenizer(path: PathLike) -> Any:
    """Returns a `tokenizers.Tokenizer`. Like `AutoTokenizer`, it neither pads nor truncates."""
    kind, contents = _library(path).Tokenizer, read_bytes(path)
    try:
        tokenizer = kind.from_buffer(contents)
    except ValueError as error:
        raise UserError(f"{path} is not a Hugging Face tokenizer.json: {error}.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def read_config(path: PathLike) -> tuple[dict[str, str], str | None]:
    """Returns the special tokens by their roles, and the chat template."""
    try:
        config = json.loads(read_text(path))
        names = {
            role: token["content"] if isinstance(token, dict) else token
            for role, token in config.items()
            if role.endswith("_token") and isinstance(token, str | dict)
        }
        template = config.get("chat_template")
        if template and not isinstance(template, str):
            template = {each["name"]: each["template"] for each in template}["default"]
    except (json.JSONDecodeError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not a Hugging Face tokenizer_config.json: {error}.") from None
    return names, template
