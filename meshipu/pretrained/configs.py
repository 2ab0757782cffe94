"""Turns a `config.json` into the parameters of a built-in model, and back."""

import math
from collections.abc import Mapping
from typing import Any

from meshipu.errors import UserError
from meshipu.pretrained import sampling
from meshipu.pretrained.families import FAMILIES, Params
from meshipu.pretrained.hub import CONFIG, refuse

Config = Mapping[str, Any]

# What `Family.fixed` has for one family, for all.
_FIXED: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "attention_chunk_size": (None,),
    "auto_map": (None, {}),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "partial_rotary_factor": (1, None),
    "per_layer_config": (None, {}),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
    "rope_interleaved": (False,),
    "transformers_weights": (None, "model.safetensors", "model.safetensors.index.json"),
    "use_mrope": (False,),
}
# These describe the files or other heads, or say how to get the same logits.
_INERT = """
    architectures attn_implementation chunk_size_feed_forward dtype finetuning_task
    gradient_checkpointing id2label initializer_range is_decoder is_llama_config label2id model_type
    output_attentions output_hidden_states pad_token_id pretraining_tp problem_type
    reorder_and_upcast_attn return_dict summary_activation summary_first_dropout
    summary_proj_to_labels summary_type summary_use_proj task_specific_params tokenizer_class
    torch_dtype transformers.js_config transformers_version use_cache
""".split()
_ROTARY = ("rope_theta", "rope_scaling", "rope_parameters", "original_max_position_embeddings")
_SLIDING = ("layer_types", "use_sliding_window", "max_window_layers")
# For each kind of rotary positions, the key of each parameter.
_ROPE: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"rope_factor": "factor"},
    "llama3": {
        "rope_factor": "factor",
        "rope_low_factor": "low_freq_factor",
        "rope_high_factor": "high_freq_factor",
        "rope_context": "original_max_position_embeddings",
    },
}
_SWITCHES = ("tie_embedding", "qkv_bias", "output_bias", "mlp_bias")
_REALS = ("norm_epsilon", "rope_theta", "rope_factor", "rope_low_factor", "rope_high_factor")
# Null in a config is 0 as a parameter: none, or what follows from the other sizes.
_OPTIONAL = ("n_inner", "num_key_value_heads", "head_dim", "sliding_window", "attention_dropout")


def model_type(config: Config, name: str) -> str:
    """Returns the key of the config's family."""
    if (found := config.get("model_type")) not in list(FAMILIES):
        raise UserError(
            f"The model_type of {name} is {found!r}. Only {', '.join(map(repr, FAMILIES))} can be "
            "imported, such as HuggingFaceTB/SmolLM2-135M-Instruct or distilbert/distilgpt2."
        )
    return str(found)


def read(config: Config, name: str) -> dict[str, Any]:
    """Returns the parameters that decide the logits, or says why our model cannot give those."""
    family = FAMILIES[model_type(config, name)]
    problems = [
        f"{key} is {config[key]!r}, and `{family.model}` computes only "
        f"{' or '.join(map(repr, allowed))}."
        for key, allowed in {**_FIXED, **family.fixed}.items()
        if config.get(key, allowed[0]) not in allowed
    ]
    aliased = {key: config[alias] for alias, key in family.aliases.items() if alias in config}
    problems += [
        f"{alias} is {config[alias]!r}, and {key}, its other name, is {config[key]!r}."
        for alias, key in family.aliases.items()
        if alias in config and config.get(key, config[alias]) != config[alias]
    ]
    config = {**config, **aliased}
    params = dict(family.implied)
    for ours, (theirs, default) in family.fields.items():
        params[ours] = _value(ours, theirs, config.get(theirs, default), problems)
    heading = f"The {CONFIG} of {name} does not fit `{family.model}`"
    refuse(heading, problems)
    if family.model == "llama":
        params |= _rotary(config, params, problems) | _window(config, params, problems)
        params |= _padding(config.get("pad_token_id"), params["vocab"], problems)
    params = complete(params)
    whole, part = ("heads", "kv_heads") if family.model == "llama" else ("width", "heads")
    if params[whole] % params[part]:
        first, second = (f"{family.fields[x][0]} ({params[x]})" for x in (whole, part))
        problems.append(f"{first} is no multiple of {second}.")
    if params.get("d_head", 2) % 2 or params.get("d_head") == 0:
        problems.append(f"head_dim is {params['d_head']}; rotary positions need an even size.")
    refuse(heading, problems)
    return params


def unknown(config: Config) -> list[str]:
    """The fields that the family's class in transformers has no use for, and neither have we."""
    family = FAMILIES[config["model_type"]]
    known = {*_FIXED, *_INERT, *sampling.FIELDS, *family.fixed, *family.aliases, *family.copies}
    known |= {theirs for theirs, _ in family.fields.values()}
    known |= {*_ROTARY, *_SLIDING} if family.model == "llama" else set()
    return [x for x in config if x not in known and x[:1] != "_" and config[x] is not None]


def write(kind: str, params: Params) -> dict[str, Any]:
    """The config of a `model_type` that comes nearest to the parameters.

    It has the form of transformers 4, which 5 reads too.
    """
    family = FAMILIES[kind]
    config = {key: allowed[0] for key, allowed in family.fixed.items()}
    config |= {"model_type": kind, "architectures": [family.architecture], "torch_dtype": "float32"}
    config |= {theirs: params[ours] for theirs, ours in family.copies.items()}
    for ours, (theirs, _) in family.fields.items():
        config[theirs] = config.get(theirs) or params[ours]  # Two biases share a switch.
    if family.model == "gpt":
        return config
    config |= {"rope_theta": params["rope_theta"], "rope_scaling": None}
    if (scaling := params["rope_scaling"]) != "none":
        keys = {theirs: params[ours] for ours, theirs in _ROPE[scaling].items()}
        config["rope_scaling"] = {"rope_type": scaling, **keys}
    config["pad_token_id"] = params["pad_token"] if params["pad_token"] >= 0 else None
    config["sliding_window"] = config["sliding_window"] or None
    if kind == "qwen2":
        config |= {"use_sliding_window": bool(params["window"]), "max_window_layers": 0}
    return config


def complete(params: Params) -> dict[str, Any]:
    """Gives each size of 0 the value that it stands for."""
    usual = {
        "d_ff": 4 * params["width"],
        "kv_heads": params["heads"],
        "d_head": params["width"] // params["heads"],
        "context": params.get("length"),
    }
    return {**params, **{name: size for name, size in usual.items() if params.get(name) == 0}}


def _value(ours: str, theirs: str, value: Any, problems: list[str]) -> Any:
    """A field's value in the type of its parameter."""
    is_number = type(value) in (int, float) and math.isfinite(value)
    kind: type
    if ours in _SWITCHES:
        kind, fits, rule = bool, type(value) is bool, "true or false"
    elif ours == "dropout":
        kind, fits, rule = float, is_number and 0 <= value < 1, "at least 0 and below 1"
    elif ours in _REALS:
        kind, fits, rule = float, is_number and value > 0, "a number above 0"
    else:
        kind, fits, rule = int, type(value) is int and value > 0, "a whole number, at least 1"
    if not fits and not (value is None and theirs in _OPTIONAL):
        problems.append(f"{theirs} is {value!r}; it must be {rule}.")
    return kind(value if fits else 0)


def _padding(given: Any, vocab: int, problems: list[str]) -> dict[str, int]:
    """As in PyTorch's embeddings, a negative id counts from the end."""
    if type(given) is int and -vocab <= given < vocab:
        return {"pad_token": given % vocab}
    if given is not None:
        problems.append(f"pad_token_id is {given!r}; it must be below vocab_size, or null.")
    return {"pad_token": -1}


def _rotary(config: Config, params: Params, problems: list[str]) -> dict[str, Any]:
    """Transformers 4 writes `rope_theta` and `rope_scaling`, and 5 both in `rope_parameters`."""
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(field) or {}
    kind = given.get("rope_type", given.get("type", "default")) if isinstance(given, dict) else None
    if kind not in list(_ROPE):
        problems.append(
            f"{field} is {given!r}, and `llama` computes only the rope_type "
            f"{' or '.join(map(repr, _ROPE))}."
        )
        return {}
    keys, original = {"rope_theta": "rope_theta", **_ROPE[kind]}, _ROTARY[-1]
    problems += [
        f"{field} has {key}: {value!r}, which `llama` cannot apply to the rope_type {kind!r}."
        for key, value in given.items()
        if key not in ("rope_type", "type", original, *keys.values())
        and value not in _FIXED.get(key, [None])
    ]
    values = {"rope_theta": config.get("rope_theta", 10_000), original: params["context"], **given}
    values[original] = config.get(original, values[original])
    found = {ours: _value(ours, key, values.get(key), problems) for ours, key in keys.items()}
    if kind == "llama3" and found["rope_low_factor"] >= found["rope_high_factor"]:
        problems.append(f"In {field}, high_freq_factor must be above low_freq_factor.")
    return found | {"rope_scaling": "none" if kind == "default" else kind}


def _window(config: Config, params: Params, problems: list[str]) -> dict[str, int]:
    """`llama` has one window for all of its layers."""
    layers, window, field, first = params["layers"], params["window"], "layer_types", 0
    if config["model_type"] == "qwen2":
        window = window if config.get("use_sliding_window") else 0
        first = config.get("max_window_layers", 28)
    if (kinds := config.get(field)) is None:
        field, kinds = "max_window_layers", []
        if not window or (type(first) is int and first >= layers):
            kinds = ["full_attention"] * layers
        elif first == 0:
            kinds = ["sliding_attention"] * layers
    if kinds == ["full_attention"] * layers:
        return {"window": 0}
    if kinds != ["sliding_attention"] * layers or not window:
        problems.append(
            f"{field} is {config.get(field, first)!r}, and `llama` computes only full attention "
            f"in all {layers} layers, or one sliding_window in all."
        )
    return {"window": window}
