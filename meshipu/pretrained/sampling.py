"""Turns a `generation_config.json` into the parameters that steer a sample, and back."""

import math
from collections.abc import Mapping
from typing import Any

from meshipu.pretrained.hub import CONFIG, refuse

GENERATION = "generation_config.json"

# The rules that make a sample depart from the logits, and the value that turns each off.
_RULES: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
# The flags of `meshipu predict` take the place of these. They are only handed on to an export.
ADVICE = (
    *("do_sample", "num_beams", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("max_length", "max_new_tokens"),
)
# What an older `config.json` may say about samples.
FIELDS = (*_RULES, *ADVICE, "bos_token_id", "eos_token_id", "repetition_penalty")


def read(
    config: Mapping[str, Any], named: Mapping[str, int], vocab: int, name: str
) -> dict[str, Any]:
    """Returns `start_token`, `end_tokens` and `repetition_penalty`.

    Args:
        config: The model's config, with its generation config on top.
        named: The tokenizer's special tokens, such as "bos_token".
        vocab: The number of tokens that the model has embeddings for.
        name: What to call the model.
    """
    problems = [
        f"{key} is {config[key]!r}, which `meshipu predict` cannot apply. Remove it."
        for key, off in _RULES.items()
        if config.get(key) not in (None, off)
    ]

    def tokens(role: str) -> list[int]:
        given = config.get(f"{role}_id", [])
        ids = given if isinstance(given, list) else [given]
        if given is None:
            return []
        if not all(type(id_) is int for id_ in ids):
            problems.append(f"{role}_id is {given!r}; it must be a whole number, or a list.")
            return []
        # A config often keeps GPT-2's own 50256 beside a smaller vocabulary.
        known = [id_ for id_ in ids if 0 <= id_ < vocab]
        return known or [id_ for id_ in [named.get(role, vocab)] if id_ < vocab]

    starts, ends = tokens("bos_token") or [-1], tokens("eos_token") or [-1]
    penalty = 1 if config.get("repetition_penalty") is None else config["repetition_penalty"]
    if type(penalty) not in (int, float) or not 0 < penalty < math.inf:
        problems.append(f"repetition_penalty is {penalty!r}; it must be a number above 0.")
    refuse(f"The {CONFIG} or {GENERATION} of {name} cannot be followed", problems)
    return {
        "start_token": starts[0],
        "end_tokens": "+".join(map(str, ends)),
        "repetition_penalty": float(penalty),
    }


def token_fields(params: Mapping[str, Any], named: Mapping[str, int]) -> dict[str, Any]:
    """The special ids. One that is absent is None, or a family's default would count."""
    start = params["start_token"] if params["start_token"] >= 0 else named.get("bos_token")
    given = params["end_tokens"] or str(named.get("eos_token", -1))
    ends = [int(id_) for id_ in given.split("+") if id_ != "-1"]
    pad = named.get("pad_token", params["vocab"])
    return {
        "bos_token_id": start,
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": pad if pad < params["vocab"] else None,
    }
