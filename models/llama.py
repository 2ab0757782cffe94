"""Llama's architecture, which Mistral, Qwen2 and SmolLM2 share. `meshipu import` fills it.

It is a pre-norm decoder with RMSNorm, rotary positions, grouped-query attention and SwiGLU. Split
it as `gpt`. Its dimension `heads` has the size `kv_heads`, and `group` counts the queries of each.
"""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf, nn

from ._common import check_params, enforce

PARAMS: dict[str, Any] = nn.PARAMS | {
    "layers": 2,
    "width": 128,
    "heads": 4,
    "kv_heads": 0,  # 0 stands for `heads`.
    "d_head": 0,  # 0 stands for `width / heads`.
    "d_ff": 384,
    "window": 0,  # How many tokens each may see; 0 is all.
    "norm_epsilon": 1e-5,
    "rope_theta": 10000.0,
    "rope_scaling": "none",
    "rope_factor": 1.0,
    "rope_low_factor": 1.0,
    "rope_high_factor": 4.0,
    "rope_context": 8192,
    "tie_embedding": True,
    "pad_token": -1,  # Looking this token up gives its embedding no gradient; -1 is none.
    "qkv_bias": False,
    "output_bias": False,
    "mlp_bias": False,
    "dropout": 0.0,  # On the attention weights.
    "precision": "float32",
}

_LLAMA3 = "rope_factor", "rope_low_factor", "rope_high_factor", "rope_context"
_SCALINGS = {"none": (), "linear": _LLAMA3[:1], "llama3": _LLAMA3}


def decoder(text: nn.Tokens, params: Mapping[str, Any]) -> mtf.Tensor:
    """Returns each next token's logits, `[batch, length, vocab]`."""
    dtype, embed = tf.as_dtype(params["precision"]), mtf.Dimension("embed", params["width"])
    d_ff, vocab = (mtf.Dimension(name, params[name]) for name in ("d_ff", "vocab"))
    sizes = params["heads"], params["kv_heads"], _head_size(params)
    stddev = 0.02 / math.sqrt(2 * params["layers"])
    options = {name: params[name] for name in ("window", "dropout", "output_bias")}
    options |= {"rotary": _rotary(text, params), "bias": params["qkv_bias"]}

    def norm(x: mtf.Tensor, name: str) -> mtf.Tensor:
        return nn.rms_norm(x, name, embed, params["norm_epsilon"])

    table = nn.weight(text.mesh, "embedding", [vocab, embed], dtype=dtype)
    x = mtf.gather(table, text.ids, vocab, text.ids.shape + embed)
    if params["pad_token"] >= 0:
        x = mtf.where(mtf.equal(text.ids, params["pad_token"]), mtf.stop_gradient(x), x, x.shape)
    for layer in range(params["layers"]):
        with tf.variable_scope(f"layer_{layer}"):
            y = norm(x, "attention_norm")
            y = nn.self_attention(y, text, *sizes, output_stddev=stddev, **options)
            x = meshipu.stage_boundary(x + y)
            y = norm(x, "mlp_norm")
            y = nn.gated_feed_forward(y, embed, d_ff, bias=params["mlp_bias"], output_stddev=stddev)
            x = meshipu.stage_boundary(x + y)
    if not params["tie_embedding"]:
        table = nn.weight(text.mesh, "output", [vocab, embed], dtype=dtype)
    return mtf.einsum([norm(x, "final_norm"), table], text.ids.shape + vocab)


def _head_size(params: Mapping[str, Any]) -> int:
    return params["d_head"] or params["width"] // params["heads"]


def _rotary(text: nn.Tokens, params: Mapping[str, Any]) -> nn.Rotary:
    scaling = {
        "linear": lambda frequencies: frequencies / params["rope_factor"],
        "llama3": nn.llama3_frequencies(*(params[name] for name in _LLAMA3)),
    }.get(params["rope_scaling"])
    return nn.Rotary(text.positions, _head_size(params), params["rope_theta"], scaling)


def _check(params: Mapping[str, Any]) -> None:
    check_params(params, "layers", "width", "heads", "d_ff", "length", "vocab", "rope_context")
    heads, kv_heads, scaling = params["heads"], params["kv_heads"], params["rope_scaling"]
    fits = params["d_head"] or params["width"] % (2 * heads) == 0
    is_ordered = params["rope_high_factor"] > params["rope_low_factor"]
    rules = [
        ("kv_heads", kv_heads >= 0 and heads % (kv_heads or 1) == 0, f"a divisor of {heads} heads"),
        ("width", fits, f"a multiple of twice the heads ({2 * heads}), unless d_head is given"),
        ("d_head", params["d_head"] >= 0 and params["d_head"] % 2 == 0, "even, and at least 0"),
        ("pad_token", -1 <= params["pad_token"] < params["vocab"], "below vocab, or -1 for none"),
        ("window", params["window"] >= 0, "at least 0"),
        ("rope_scaling", scaling in _SCALINGS, f"one of {', '.join(_SCALINGS)}"),
        ("rope_high_factor", is_ordered, "above rope_low_factor"),
    ]
    rules += [(x, params[x] > 0, "above 0") for x in ("norm_epsilon", "rope_theta", "rope_factor")]
    rules += [
        (name, params[name] == PARAMS[name], f"left alone while rope_scaling is {scaling!r}")
        for name in _LLAMA3
        if name not in _SCALINGS.get(scaling, _LLAMA3)
    ]
    enforce(params, rules)


model = nn.language_model(PARAMS, check=_check)(decoder)
