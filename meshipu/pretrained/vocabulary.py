"""Joins the files over which Hugging Face spreads a tokenizer into two, with nothing implied."""

from collections.abc import Iterator, Mapping
from typing import Any

from meshipu.data.files import read_text
from meshipu.data.tokenizer import END_OF_TEXT, read_tokenizer
from meshipu.errors import UserError
from meshipu.pretrained import pipelines
from meshipu.pretrained.hub import Repository, library, refuse

WHOLE, OPTIONS = "tokenizer.json", "tokenizer_config.json"
_PAIR, _TEMPLATE = ("vocab.json", "merges.txt"), "chat_template.jinja"
_ADDED, _SPECIAL = "added_tokens.json", "special_tokens_map.json"
_TRAITS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# New special tokens are numbered in this order.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_KEPT = ("add_prefix_space", "clean_up_tokenization_spaces", "model_max_length", "padding_side")
_UNSUPPORTED = {
    "split_special_tokens": "Turn it off, to read each special token as one.",
    "auto_map": "It names code to run, and an import runs none.",
}


def read(repository: Repository, config: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns a `tokenizers.Tokenizer` that does all that `AutoTokenizer` would, and its config.

    That has each special token as a plain string, and any chat template as `chat_template`.
    """
    options = repository.optional(OPTIONS)
    problems = [
        f"{key} is {options[key]!r} in {OPTIONS}. {advice}"
        for key, advice in _UNSUPPORTED.items()
        if options.get(key)
    ]
    kind, whole = pipelines.class_of(config, options), repository.files(WHOLE)
    tokenizer = read_tokenizer(whole[0]) if whole else _from_pair(repository, kind)
    pipelines.impose(tokenizer, kind, options)
    if "added_tokens_decoder" not in options:  # It supersedes the two older files.
        options |= repository.optional(_SPECIAL)
    for role, text in pipelines.SPECIAL.get(kind, {}).items():
        if tokenizer.token_to_id(text) is not None:
            options.setdefault(role, text)
    try:
        problems += _add_tokens(tokenizer, repository, options)
        plain = _plain(options)
    except UserError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read the tokens in the {OPTIONS}, {_ADDED} or {_SPECIAL} of "
            f"{repository.name}: {error!r}. Save the tokenizer again with transformers."
        ) from None
    if not whole:  # Otherwise its own post-processor counts, whatever the options say.
        _wrap(tokenizer, *(options.get(f"add_{role}") and plain.get(role) for role in _ROLES[:2]))
    if template := _chat_template(repository, options, problems):
        plain["chat_template"] = template
    refuse(f"The tokenizer of {repository.name} cannot be imported", problems)
    return tokenizer, plain


def of_bytes() -> Any:
    """A tokenizer whose tokens are the bytes of a text in UTF-8."""
    tokenizers = library("tokenizers")
    splitter = tokenizers.pre_tokenizers.ByteLevel
    # A byte that prints is its own sign. The others take the later signs, in order.
    signs = sorted(splitter.alphabet())
    ids = {sign: ord(sign) for sign in signs if ord(sign) < len(signs)}
    ids |= zip(signs[len(ids) :], (n for n in range(len(signs)) if chr(n) not in signs))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer = splitter(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def portable(tokenizer: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """A config with which transformers 4 and 5 both take the tokenizer as it is."""
    config: dict[str, Any] = dict.fromkeys(pipelines.SPECIAL[pipelines.QWEN2])  # Or it adds those.
    if tokenizer.token_to_id(END_OF_TEXT) is not None:
        config["eos_token"] = END_OF_TEXT
    config |= _plain(options) | {key: options[key] for key in ["chat_template"] if key in options}
    if getattr(tokenizer.pre_tokenizer, "add_prefix_space", False):
        config["add_prefix_space"] = True
    inputs = ["input_ids", "attention_mask"]
    return config | {"tokenizer_class": pipelines.PLAIN, "model_input_names": inputs}


def special_ids(tokenizer: Any, options: Mapping[str, Any]) -> dict[str, int]:
    """The token of each role, such as "eos_token", that has one."""
    ids = {x: tokenizer.token_to_id(options[x]) for x in _ROLES if options.get(x)}
    return {role: id_ for role, id_ in ids.items() if id_ is not None}


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: options[key] for key in _KEPT if options.get(key) is not None}
    roles = {key: _token(entry).content for key, entry in _named(options).items()}
    others = dict.fromkeys(token.content for token in _special_tokens(options))
    return plain | roles | {_LISTS[0]: [text for text in others if text not in roles.values()]}


def _chat_template(repository: Repository, options: Mapping[str, Any], problems: list[str]) -> Any:
    if files := repository.files(_TEMPLATE):
        return read_text(files[0])
    given = options.get("chat_template")
    if isinstance(given, list):
        given = {x.get("name"): x.get("template") for x in given if isinstance(x, dict)}
    template = given.get("default") if isinstance(given, dict) else given
    if given and not isinstance(template, str):
        problems.append(f"chat_template in {OPTIONS} is no text, and has none named 'default'.")
    return template


def _wrap(tokenizer: Any, first: str | None, last: str | None) -> None:
    """Has the tokenizer put these tokens around each text."""
    if tokens := [(text, tokenizer.token_to_id(text)) for text in (first, last) if text]:
        tokenizer.post_processor = library("tokenizers").processors.TemplateProcessing(
            [piece for piece in (first, "$A", last) if piece], special_tokens=tokens
        )


def _from_pair(repository: Repository, kind: str) -> Any:
    tokenizers, name = library("tokenizers"), repository.name
    if not (pair := repository.files(*_PAIR)):
        raise UserError(
            f"{name} has neither {WHOLE} nor {' and '.join(_PAIR)}. Import a folder that has the "
            "model together with its tokenizer. For a tokenizer.model, load that with "
            f"transformers and call save_pretrained, to get a {WHOLE}."
        )
    if kind not in (pipelines.GPT2, pipelines.QWEN2):
        raise UserError(
            f"The tokenizer_class of {name} is {kind!r}, which reads {_PAIR[0]} otherwise than "
            f"GPT-2's. Save it with transformers, to get a {WHOLE}."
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


def _named(options: Mapping[str, Any]) -> dict[str, Any]:
    others = [key for key in options if key.endswith("_token") and key not in _ROLES]
    entries = {key: options.get(key) for key in (*_ROLES, *others)}
    return {key: x for key, x in entries.items() if x and not isinstance(x, bool)}


def _special_tokens(options: Mapping[str, Any]) -> Iterator[Any]:
    entries = list(_named(options).values())
    for listed in (options.get(key) or [] for key in _LISTS):
        entries += listed.values() if isinstance(listed, dict) else listed
    return (_token(x, special=True) for x in entries if x)


def _token(entry: str | Mapping[str, Any], special: bool = False) -> Any:
    fields: Mapping[str, Any] = {"content": entry} if isinstance(entry, str) else entry
    traits = {"special": special} | {key: fields[key] for key in _TRAITS if key in fields}
    return library("tokenizers").AddedToken(fields["content"], **traits)
