"""From a record to tokens: plain text, a prompt with its completion, or a chat."""

import contextlib
import datetime
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from meshipu.data.formats import Record, lacking
from meshipu.data.template import Messages
from meshipu.data.tokenizer import Tokenizer
from meshipu.errors import UserError

# Some templates print the date, and a run that resumes tomorrow must read what it would today.
_TODAY = datetime.datetime(2025, 1, 1)
_OTHER_ANSWER = "\N{REPLACEMENT CHARACTER}"
_FORM = 'Each message needs a "role", such as "user" or "assistant", and a "content" of text.'


class Document(NamedTuple):
    """Tokens, and for each whether the model is to learn to predict it."""

    tokens: np.ndarray
    learned: np.ndarray


def fields_of(record: Record) -> dict[str, Any]:
    """Returns `text`, or `prompt` and `completion`, or `messages`, `context` and `tools`.

    `context` counts the first messages, from which nothing is learned.
    """
    parsed = record.file.parse(record)
    try:
        if not isinstance(parsed, dict):
            raise UserError('This is not an object, such as {"text": "..."}.')
        return _checked({name: x for name, x in parsed.items() if x is not None})
    except UserError as error:
        raise record.error(str(error)) from None
    except UnicodeError as error:
        raise record.error(f"Its text is not valid Unicode: {error}.") from None


def documents_of(record: Record, fields: dict[str, Any], tokenizer: Tokenizer) -> list[Document]:
    end = [] if tokenizer.end is None else [tokenizer.end]
    try:
        if "messages" in fields:
            return list(_chat(tokenizer, end, **fields))
        if "prompt" in fields:
            return [_answered(tokenizer, fields["prompt"], fields["completion"], end, is_raw=True)]
    except UserError as error:
        raise record.error(str(error)) from None
    if not fields["text"]:
        return []
    tokens = (tokenizer.begin if record.begins else tokenizer.following)(fields["text"])
    tokens = _ended(tokens, end) if record.ends else tokens
    return [Document(tokens, np.ones(len(tokens), bool))]


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    is_pair = "prompt" in fields and "completion" in fields
    if "messages" in fields:
        prompt, rest = [], _list("messages", fields)
    elif is_pair and isinstance(fields["prompt"], list):
        prompt, rest = _list("prompt", fields), _list("completion", fields)
    elif is_pair:
        return {name: _text(name, fields[name]) for name in ("prompt", "completion")}
    elif "text" in fields:
        return {"text": _text("text", fields["text"])}
    else:
        raise UserError(lacking(list(fields)))
    messages = [_message(number, x) for number, x in enumerate([*prompt, *rest], 1)]
    context = max(len(prompt), 1)  # A greeting that opens a chat answers nothing.
    if not any(map(_is_answer, messages[context:])):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages)) or "none"
        raise UserError(f"No message is an answer of the assistant. The roles are: {roles}.")
    tools = _list("tools", fields) if fields.get("tools") else None
    return {"messages": messages, "context": context, "tools": tools}


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise UserError(f"Its {name} is {value!r:.40}, which is not text.")
    return (value.encode() if isinstance(value, str) else value).decode()


def _list(name: str, fields: dict[str, Any]) -> list[Any]:
    """A format without nested values keeps a list as JSON."""
    value = fields[name]
    with contextlib.suppress(TypeError, ValueError):
        value = json.loads(value)
    if not isinstance(value, list):
        raise UserError(f"Its {name} is {value!r:.40}, which is not a list.")
    return value


def _message(number: int, message: Any) -> dict[str, Any]:
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise UserError(f"Message {number} has no role. {_FORM}")
    # Parquet gives each message the keys of all others.
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "" if "tool_calls" in message else None)
    return message | {"content": _text(f"content in message {number}", content)}


def _is_answer(message: Any) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _chat(
    tokenizer: Tokenizer, end: list[int], messages: Messages, context: int, tools: Any
) -> Iterator[Document]:
    """Each answer follows the very tokens that would prompt it in generation.

    That makes one document, unless the template writes a turn differently once others follow.
    """

    def render(some: Messages, prompting: bool = False) -> str:
        return tokenizer.template.render(some, prompting, tools, _TODAY)

    last = None
    for at, message in enumerate(messages):
        if at < context or not _is_answer(message):
            continue
        prompt, whole = render(messages[:at], prompting=True), render(messages[: at + 1])
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        else:  # The answer starts where another one would make a difference.
            other = render([*messages[:at], {"role": "assistant", "content": _OTHER_ANSWER}])
            before = whole[: next((n for n, x in enumerate(whole) if x != other[n : n + 1]), 0)]
            answer = whole[len(before if prompt[-1:].isspace() else before.rstrip(" ")) :]
        # White space after the token that ends a turn is never generated.
        if tokenizer.closing(answer) is not None:
            document = _answered(tokenizer, prompt, answer.rstrip(), [])
        else:
            document = _answered(tokenizer, prompt, answer, end)
        if last and np.array_equal(document.tokens[: len(last.tokens)], last.tokens):
            document.learned[: len(last.tokens)] |= last.learned
        elif last:
            yield last
        last = document
    if last:
        yield last


def _answered(
    tokenizer: Tokenizer, prompt: str, answer: str, end: list[int], is_raw: bool = False
) -> Document:
    """A prompt that `is_raw` has been through no template, which would have added BOS."""
    encode = tokenizer.begin if is_raw else tokenizer.encode
    asked, tokens = encode(prompt), encode(prompt + answer)
    if not np.array_equal(tokens[: len(asked)], asked):  # A token would have a part of both.
        tokens = np.concatenate([asked, tokenizer.following(answer)])
    tokens = _ended(tokens, end)
    return Document(tokens, np.arange(len(tokens)) >= len(asked))


def _ended(tokens: np.ndarray, end: list[int]) -> np.ndarray:
    return tokens if not end or tokens[-1:].tolist() == end else np.append(tokens, end)
