"""Turns text into tokens and back: as UTF-8 bytes, or by a Hugging Face `tokenizer.json`."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from meshipu.data.files import PathLike, read_bytes
from meshipu.errors import UserError, import_extra

_BYTES = 256
END_OF_TEXT = "<|endoftext|>"
# The library keeps much more than the token for each one, so a long text goes through in parts.
# They end with a line's last word, which no token of GPT-2's reaches beyond.
_PART = re.compile(r".{1,250000}+.*?(?:(?<=\S)(?=\n)|\Z)", re.DOTALL)


class Tokenizer:
    """A vocabulary.

    Args:
        path: A `tokenizer.json` file. Without one, each byte is a token.

    Attributes:
        size: One more than the largest token.
        unit: What to call a token: "byte" or "token".
        end: The token `<|endoftext|>`, or None if there is none.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.size, self.unit, self.end, self._model = _BYTES, "byte", None, None
        if not path:
            return
        self._library = import_extra("tokenizers", "huggingface", f"The tokenizer {path}")
        contents = read_bytes(path)
        try:
            self._model = self._library.Tokenizer.from_buffer(contents)
        except ValueError as error:
            raise UserError(f"{path} is not a Hugging Face tokenizer.json: {error}.") from None
        self._model.no_truncation()
        self._model.no_padding()
        self.size, self.unit = max(self._model.get_vocab().values(), default=-1) + 1, "token"
        self.end = self._model.token_to_id(END_OF_TEXT)

    def encode(self, text: str) -> np.ndarray:
        """Returns a vector of tokens, and adds none of its own."""
        # Python keeps the bytes of a command line that are not UTF-8 as surrogates.
        raw = text.encode(errors="surrogateescape")
        if self._model is None:
            return np.frombuffer(raw, np.uint8)
        text = raw.decode(errors="replace")
        # One that marks the start of a text, as with a space, would mark that of each part.
        is_seamless = self._ids("a") + self._ids("\nb") == self._ids("a\nb")
        parts = (match[0] for match in _PART.finditer(text)) if is_seamless else [text]
        return np.fromiter((token for part in parts for token in self._ids(part)), np.int32)

    def _ids(self, text: str) -> list[int]:
        assert self._model is not None, "Bytes need no library."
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
            if (text := decoder.step(self._model, token)) is not None:
                waiting.clear()
                yield text
        if waiting:
            yield self._model.decode(waiting, skip_special_tokens=False)
