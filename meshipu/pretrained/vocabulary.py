"""Joins the files over which Hugging Face spreads a tokenizer into one `tokenizer.json`."""

from collections.abc import Iterator, Mapping
from typing import Any

from meshipu.data.files import read_bytes
from meshipu.data.tokenizer import END_OF_TEXT
from meshipu.errors import UserError
from meshipu.pretrained.hub import Repository, library, refuse

_WHOLE, _PAIR = "tokenizer.json", ("vocab.json", "merges.txt")
_OPTIONS, _ADDED, _SPECIAL = "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"
_TRAITS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# New special tokens are numbered in this order.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_UNSUPPORTED = {
    "add_bos_token": "Turn it off, and write the token at the start of each prompt and document.",
    "add_eos_token": "Turn it off, and write the token at the end of each document.",
    "split_special_tokens": "Turn it off, to read each special token as one.",
    "auto_map": "It names code to run, and an import runs none.",
}


def read(repository: Repository) -> tuple[Any, dict[str, int]]:
    """Returns a `tokenizers.Tokenizer`, and the ids of its "bos_token" and "eos_token", if any."""
    options = repository.optional(_OPTIONS)
    problems = [
        f"{key} is {options[key]!r} in {_OPTIONS}. {advice}"
        for key, advice in _UNSUPPORTED.items()
        if options.get(key)
    ]
    tokenizer = _base(repository, options)
    if "added_tokens_decoder" not in options:  # It supersedes the two older files.
        options |= repository.optional(_SPECIAL)
    for role in _ROLES[:3]:
        if tokenizer.token_to_id(END_OF_TEXT) is not None:
            options.setdefault(role, END_OF_TEXT)
    try:
        problems += _add_tokens(tokenizer, repository, options)
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read the tokens in the {_OPTIONS}, {_ADDED} or {_SPECIAL} of "
            f"{repository.name}: {error!r}. Save the tokenizer again with transformers."
        ) from None
    if "add_prefix_space" in options and hasattr(tokenizer.pre_tokenizer, "add_prefix_space"):
        tokenizer.pre_tokenizer.add_prefix_space = bool(options["add_prefix_space"])
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None  # It would cut one text differently each time.
    if tokenizer.num_special_tokens_to_add(False):
        problems.append(
            f"The post_processor in {_WHOLE} puts tokens around each text. Set it to null, and "
            "write those tokens in your prompts and documents."
        )
    refuse(f"The tokenizer of {repository.name} does not fit `gpt`", problems)
    named = {role: _token(options[role]).content for role in _ROLES[:2] if options.get(role)}
    return tokenizer, {role: tokenizer.token_to_id(text) for role, text in named.items()}


def _base(repository: Repository, options: Mapping[str, Any]) -> Any:
    tokenizers, name = library("tokenizers"), repository.name
    if whole := repository.files(_WHOLE):
        contents = read_bytes(whole[0])
        try:
            return tokenizers.Tokenizer.from_buffer(contents)
        except ValueError as error:
            raise UserError(f"{whole[0]} is not a Hugging Face {_WHOLE}: {error}.") from None
    if not (pair := repository.files(*_PAIR)):
        raise UserError(
            f"{name} has neither {_WHOLE} nor {' and '.join(_PAIR)}. Import a folder that has the "
            "model together with the tokenizer that it was trained with."
        )
    kind = options.get("tokenizer_class") or repository.config().get("tokenizer_class")
    if kind not in (None, "GPT2Tokenizer", "GPT2TokenizerFast"):
        raise UserError(
            f"The tokenizer_class of {name} is {kind!r}, which reads {_PAIR[0]} otherwise than "
            f"GPT-2's. Save it with transformers, to get a {_WHOLE}."
        )
    try:
        built = tokenizers.ByteLevelBPETokenizer(*map(str, pair))
    except Exception as error:  # The library raises no narrower type.
        raise UserError(f"Cannot read the tokenizer of {name}: {error}.") from None
    return tokenizers.Tokenizer.from_str(built.to_str())


def _add_tokens(tokenizer: Any, repository: Repository, options: Mapping[str, Any]) -> list[str]:
    """Adds the tokens that have ids, then the special ones. Lists those that got another id."""
    special = {token.content: token for token in _special_tokens(options)}
    if "added_tokens_decoder" in options:
        numbered = [(int(id_), _token(x)) for id_, x in options["added_tokens_decoder"].items()]
    else:
        present = _added(tokenizer)
        numbered = [
            (int(id_), present.get(text) or _token(text, special=text in special))
            for text, id_ in repository.optional(_ADDED).items()
        ]
    problems = []
    for id_, token in sorted(numbered, key=lambda pair: pair[0]):
        tokenizer.add_tokens([token])
        if (given := tokenizer.token_to_id(token.content)) != id_:
            problems.append(
                f"The added token {token.content!r} is listed as {id_}, but after the vocabulary "
                f"it is {given}. Use the files of one tokenizer."
            )
    present = _added(tokenizer)
    tokenizer.add_tokens([token for text, token in special.items() if text not in present])
    return problems


def _added(tokenizer: Any) -> dict[str, Any]:
    return {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}


def _special_tokens(options: Mapping[str, Any]) -> Iterator[Any]:
    others = [key for key in options if key.endswith("_token") and key not in _ROLES]
    entries = [options.get(key) for key in (*_ROLES, *others)]
    for listed in (options.get(key) or [] for key in _LISTS):
        entries += listed.values() if isinstance(listed, dict) else listed
    return (_token(x, special=True) for x in entries if x and not isinstance(x, bool))


def _token(entry: str | Mapping[str, Any], special: bool = False) -> Any:
    fields: Mapping[str, Any] = {"content": entry} if isinstance(entry, str) else entry
    traits = {"special": special} | {key: fields[key] for key in _TRAITS if key in fields}
    return library("tokenizers").AddedToken(fields["content"], **traits)
