"""Says where each setting and weight of `gpt` is in Hugging Face's GPT-2. Loads no TensorFlow."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from meshipu.errors import UserError
from meshipu.pretrained.hub import CONFIG, Weights, refuse

GENERATION = "generation_config.json"

# The options on which `gpt` has no choice. A config that lacks one means the first value.
_FIXED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"),
    "add_cross_attention": (False,),
    "auto_map": (None, {}),
    "is_causal": (True,),
    "layer_norm_epsilon": (1e-5,),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "scale_attn_weights": (True,),
    "tie_word_embeddings": (True,),
    "transformers_weights": (None, "model.safetensors", "model.safetensors.index.json"),
}
# The rules that make a sample depart from the logits, and the value that turns each off.
_SAMPLING_RULES: dict[str, Any] = {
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
    "repetition_penalty": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "token_healing": False,
    "watermarking_config": None,
}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_HEAD = "lm_head.weight"
# Each size's name in the config, and what a config that lacks it means.
_SIZES = {
    "layers": ("n_layer", 12),
    "width": ("n_embd", 768),
    "heads": ("n_head", 12),
    "context": ("n_positions", 1024),
    "vocab": ("vocab_size", 50257),
    "d_ff": ("n_inner", None),
}


@dataclass(frozen=True)
class Weight:
    """One variable of `gpt`, and the entries of a tensor of GPT-2's that fill it, in C order.

    Attributes:
        dims: The names and sizes of the variable's dimensions.
        source: The tensor's name.
        source_shape: The tensor's shape.
        first_column: Where the variable starts on the tensor's last axis.
    """

    dims: Mapping[str, int]
    source: str
    source_shape: tuple[int, ...]
    first_column: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dims.values())

    def rows(self, weights: Weights, start: int, stop: int) -> np.ndarray:
        """Reads a run of the variable's first dimension, and nothing else."""
        size, first = math.prod(self.shape), self.first_column
        begin, end = (row * size // self.shape[0] for row in (start, stop))
        index: tuple[slice, ...] = (slice(first + begin, first + end),)
        if len(self.source_shape) == 2:
            columns = size // self.source_shape[0]
            index = (slice(begin // columns, end // columns), slice(first, first + columns))
        return weights.read(self.source, index).reshape(stop - start, *self.shape[1:])


def sizes(config: Mapping[str, Any], name: str) -> dict[str, int]:
    """Returns the sizes of `gpt`, or says why it cannot compute the model called `name`."""
    if config.get("model_type") != "gpt2":
        raise UserError(
            f"The model_type of {name} is {config.get('model_type')!r}. Only 'gpt2' can be "
            "imported, such as distilbert/distilgpt2 or openai-community/gpt2."
        )
    problems = [
        f"{key} is {config[key]!r}, and `gpt` computes only {' or '.join(map(repr, allowed))}."
        for key, allowed in _FIXED.items()
        if config.get(key, allowed[0]) not in allowed
    ]
    aliased = {key: config[alias] for alias, key in _ALIASES.items() if alias in config}
    problems += [
        f"{alias} is {config[alias]!r}, and {key}, its other name, is {config[key]!r}."
        for alias, key in _ALIASES.items()
        if alias in config and config.get(key, config[alias]) != config[alias]
    ]
    config = {**config, **aliased}
    found: dict[str, Any] = {ours: config.get(*theirs) for ours, theirs in _SIZES.items()}
    if found["d_ff"] is None and isinstance(found["width"], int):
        found["d_ff"] = 4 * found["width"]
    problems += [
        f"{_SIZES[ours][0]} is {size!r}; it must be a whole number, at least 1."
        for ours, size in found.items()
        if type(size) is not int or size < 1
    ]
    if not problems and found["width"] % found["heads"]:
        problems = [f"n_embd ({found['width']}) is no multiple of n_head ({found['heads']})."]
    refuse(f"The {CONFIG} of {name} does not fit `gpt`", problems)
    return found


def dropout(config: Mapping[str, Any], name: str) -> float:
    """`gpt` has one rate. Where GPT-2's three differ, it takes that of the residual branches."""
    rate = config.get("resid_pdrop", 0.1)
    if type(rate) not in (int, float) or not 0 <= rate < 1:
        raise UserError(f"resid_pdrop is {rate!r} in the {CONFIG} of {name}. Give 0 to below 1.")
    return float(rate)


def sampling(
    config: Mapping[str, Any], named: Mapping[str, int], vocab: int, name: str
) -> dict[str, Any]:
    """Returns the parameters of `gpt` that start and end a sample.

    Args:
        config: The model's config, with its generation config on top.
        named: The tokenizer's "bos_token" and "eos_token".
        vocab: The number of tokens that the model has embeddings for.
        name: What to call the model.
    """
    problems = [
        f"{key} is {config[key]!r}, which `meshipu predict` cannot apply. Remove it."
        for key, off in _SAMPLING_RULES.items()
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
    refuse(f"The {CONFIG} or {GENERATION} of {name} does not fit `gpt`", problems)
    return {"start_token": starts[0], "end_tokens": "+".join(map(str, ends))}


def variables(sizes: Mapping[str, int], weights: Weights, name: str) -> dict[str, Weight]:
    """Returns each variable of `gpt` by name, or lists how `weights` differ from the sizes."""
    # A model that was saved without its output layer has no prefix.
    prefix = "transformer." if "transformer.wpe.weight" in weights.shapes else ""
    found = dict(_variables(sizes, prefix))
    # The tied table may be stored under either of its names, or both.
    table = found["embedding"]
    head = replace(table, source=_HEAD)
    if _HEAD in weights.shapes:
        found["head" if table.source in weights.shapes else "embedding"] = head
    expected = {weight.source: weight.source_shape for weight in found.values()}
    problems = [
        f"missing: {source} {list(shape)}."
        if source not in weights.shapes
        else f"misshapen: {source} is {list(weights.shapes[source])}, not {list(shape)}."
        for source, shape in expected.items()
        if weights.shapes.get(source) != shape
    ]
    spare = (".attn.bias", ".attn.masked_bias")  # Older files hold the causal mask.
    problems += [
        f"extra: {source} {list(shape)}."
        for source, shape in weights.shapes.items()
        if source not in expected and not source.endswith(spare)
    ]
    refuse(f"The weights of {name} are not those of the GPT-2 in its {CONFIG}", problems)
    if found.pop("head", None) and not _are_equal(table, head, weights):
        raise UserError(
            f"{_HEAD} of {name} differs from {table.source}, so its output layer is not tied to "
            "its embedding. `gpt` computes only a tied one."
        )
    return found


def _are_equal(first: Weight, second: Weight, weights: Weights) -> bool:
    size = first.shape[0]
    edges = sorted({size * part // 32 for part in range(33)})
    return all(
        np.array_equal(first.rows(weights, *run), second.rows(weights, *run))
        for run in itertools.pairwise(edges)
    )


def _variables(sizes: Mapping[str, int], prefix: str) -> Iterator[tuple[str, Weight]]:
    width = sizes["width"]
    embed, d_ff = {"embed": width}, {"d_ff": sizes["d_ff"]}
    heads = {"heads": sizes["heads"], "d_head": width // sizes["heads"]}

    def table(ours: str, theirs: str, dim: str, size: int) -> tuple[str, Weight]:
        return ours, Weight({dim: size, **embed}, f"{prefix}{theirs}.weight", (size, width))

    def norm(ours: str, theirs: str) -> Iterator[tuple[str, Weight]]:
        for part, source in (("scale", "weight"), ("bias", "bias")):
            weight = Weight(embed, f"{prefix}{theirs}.{source}", (width,))
            yield f"{ours}/layer_norm/layer_norm_{part}", weight

    def linear(
        theirs: str, inputs: dict[str, int], outputs: dict[str, int], *ours: str
    ) -> Iterator[tuple[str, Weight]]:
        """One of their layers may be several of ours, side by side."""
        rows, columns = math.prod(inputs.values()), math.prod(outputs.values())
        source, total = prefix + theirs, columns * len(ours)
        for name, first in zip(ours, range(0, total, columns)):
            yield (
                f"{name}/kernel",
                Weight(inputs | outputs, f"{source}.weight", (rows, total), first),
            )
            yield f"{name}/bias", Weight(outputs, f"{source}.bias", (total,), first)

    yield table("embedding", "wte", "vocab", sizes["vocab"])
    yield table("positions", "wpe", "length", sizes["context"])
    for number in range(sizes["layers"]):
        ours, theirs = f"layer_{number}", f"h.{number}"
        projections = (f"{ours}/{part}" for part in ("query", "key", "value"))
        yield from norm(f"{ours}/attention_norm", f"{theirs}.ln_1")
        yield from linear(f"{theirs}.attn.c_attn", embed, heads, *projections)
        yield from linear(f"{theirs}.attn.c_proj", heads, embed, f"{ours}/attention_output")
        yield from norm(f"{ours}/mlp_norm", f"{theirs}.ln_2")
        yield from linear(f"{theirs}.mlp.c_fc", embed, d_ff, f"{ours}/expand")
        yield from linear(f"{theirs}.mlp.c_proj", d_ff, embed, f"{ours}/contract")
    yield from norm("final_norm", "ln_f")
