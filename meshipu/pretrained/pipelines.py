"""The steps around a vocabulary that transformers takes from a class, not from `tokenizer.json`."""

import json
from collections.abc import Mapping
from typing import Any

from meshipu.data.tokenizer import END_OF_TEXT
from meshipu.pretrained.hub import library

GPT2, LLAMA, QWEN2 = "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
PLAIN = "PreTrainedTokenizerFast"  # It takes the file as it is.
# The special tokens of each class, where no file names others.
SPECIAL = {
    GPT2: dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT),
    LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    QWEN2: dict.fromkeys(("eos_token", "unk_token", "pad_token"), END_OF_TEXT),
}
_QWEN2_WORDS = "|".join(
    [
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        r"[^\r\n\p{L}\p{N}]?\p{L}+",
        r"\p{N}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's sign for one.


def class_of(config: Mapping[str, Any], options: Mapping[str, Any]) -> str:
    """The class that `AutoTokenizer` picks, given the model's config and the tokenizer's."""
    named = str(options.get("tokenizer_class") or config.get("tokenizer_class") or "")
    if named != PLAIN:
        named = named.removesuffix("Fast")
    by_family = {"gpt2": named or GPT2, "mistral": PLAIN, "qwen2": QWEN2}
    return by_family.get(config["model_type"], named or PLAIN)


def impose(tokenizer: Any, kind: str, options: Mapping[str, Any]) -> None:
    """Makes a `tokenizers.Tokenizer` cut text as the class `kind` does.

    With another class, or a vocabulary that was not made for it, only `add_prefix_space` counts.
    """
    tokenizers, model = library("tokenizers"), tokenizer.model
    splitters, decoders = tokenizers.pre_tokenizers, tokenizers.decoders
    if not isinstance(model, tokenizers.models.BPE):
        return
    model.dropout = None  # It would cut one text differently each time.
    given = options.get("add_prefix_space")
    if kind != PLAIN and given is not None and hasattr(tokenizer.pre_tokenizer, "add_prefix_space"):
        tokenizer.pre_tokenizer.add_prefix_space = bool(given)
    if kind not in SPECIAL or ("ByteLevel" in str(tokenizer.decoder)) == (kind == LLAMA):
        return
    model.byte_fallback = model.fuse_unk = kind == LLAMA
    model.ignore_merges, model.unk_token = False, None
    tokenizer.normalizer = tokenizers.normalizers.NFC() if kind == QWEN2 else None
    space = kind == LLAMA if given is None else bool(given)
    if kind == LLAMA:
        scheme = "never" if not space else "always" if options.get("legacy") else "first"
        tokenizer.pre_tokenizer = splitters.Metaspace(_SPACE, scheme, split=False)
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * space)
        return
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=space, use_regex=kind == GPT2)
    if kind == QWEN2:
        words = splitters.Split(tokenizers.Regex(_QWEN2_WORDS), "isolated")
        tokenizer.pre_tokenizer = splitters.Sequence([words, tokenizer.pre_tokenizer])


def obeys(tokenizer: Any, kind: str, options: Mapping[str, Any]) -> bool:
    """Whether the class `kind` would cut text as this tokenizer does."""
    if kind not in SPECIAL:
        return True
    copy = library("tokenizers").Tokenizer.from_str(tokenizer.to_str())
    copy.pre_tokenizer = None  # It stays so unless the vocabulary suits the class.
    impose(copy, kind, options)
    before, after = (json.loads(each.to_str()) for each in (tokenizer, copy))
    return before["pre_tokenizer"] is not None and before == after
