"""GPT-2's architecture: a pre-norm decoder with learned positions and a tied embedding.

It reads bytes, unless it is given a tokenizer. `meshipu import` fills it with GPT-2's own weights.

Split `batch`, `heads`, `d_ff` or `vocab`. The last three never meet in one tensor, so they can
share a mesh axis. So can `length`, which is then split between the blocks. A pipeline stage may end
after each attention or feed-forward block.
"""

import math
from collections.abc import Mapping
from typing import Any

import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf, nn

from ._common import adam, check_params, enforce

PARAMS: dict[str, Any] = nn.PARAMS | {
    "layers": 2,
    "width": 128,
    "heads": 4,
    "d_ff": 512,
    "dropout": 0.1,
    "precision": "float32",
    "clip_norm": 0.0,
}


def decoder(text: nn.Tokens, params: Mapping[str, Any]) -> mtf.Tensor:
    """Returns each next token's logits, `[batch, length, vocab]`. It runs on stock too."""
    dtype, embed = tf.as_dtype(params["precision"]), mtf.Dimension("embed", params["width"])
    d_ff, vocab = (mtf.Dimension(name, params[name]) for name in ("d_ff", "vocab"))
    # Each layer adds two branches to the residual stream, whose variance depth should not raise.
    stddev = 0.02 / math.sqrt(2 * params["layers"])
    options = {"dropout": params["dropout"], "bias": True, "output_bias": True}

    def dropout(x: mtf.Tensor) -> mtf.Tensor:
        return mtf.dropout(x, text.training, rate=params["dropout"])

    def norm(x: mtf.Tensor, name: str) -> mtf.Tensor:
        return mtf.layers.layer_norm(x, embed, epsilon=1e-5, name=name)

    embedding = nn.weight(text.mesh, "embedding", [vocab, embed], dtype=dtype)
    positions = nn.learned_positions(text, params["context"] or params["length"], embed, dtype)
    x = dropout(mtf.gather(embedding, text.ids, vocab, text.ids.shape + embed) + positions)
    for layer in range(params["layers"]):
        with tf.variable_scope(f"layer_{layer}"):
            y = norm(x, "attention_norm")
            y = nn.self_attention(y, text, params["heads"], output_stddev=stddev, **options)
            x = meshipu.stage_boundary(x + dropout(y))
            y = mtf.gelu(nn.linear(norm(x, "mlp_norm"), "expand", embed, d_ff, bias=True))
            y = nn.linear(y, "contract", d_ff, embed, bias=True, stddev=stddev)
            x = meshipu.stage_boundary(x + dropout(y))
    return mtf.einsum([norm(x, "final_norm"), embedding], text.ids.shape + vocab)


def _check(params: Mapping[str, Any]) -> None:
    check_params(params, "layers", "width", "heads", "d_ff", "length", "vocab")
    width, heads = params["width"], params["heads"]
    rule = f"a multiple of heads ({heads}), such as {width + -width % heads}"
    enforce(params, [("width", width % heads == 0, rule)])


model = nn.language_model(PARAMS, optimizer=adam, check=_check)(decoder)
