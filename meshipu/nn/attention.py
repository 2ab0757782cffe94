"""Causal attention with grouped queries."""

import math

import tensorflow.compat.v1 as tf

from meshipu import UserError, mtf
from meshipu.nn.layers import STDDEV, linear, widen
from meshipu.nn.positions import Rotary
from meshipu.nn.tokens import Tokens


def attend(
    query: mtf.Tensor,
    key: mtf.Tensor,
    value: mtf.Tensor,
    text: Tokens,
    window: int = 0,
    dropout: float = 0.0,
) -> mtf.Tensor:
    """Mixes into each token the values of those that it may see. In generation it has a cache.

    Args:
        query: `[batch, length, ..., d_head]`. Along a dimension that the keys lack, queries
            share a key.
        key: `[batch, length, ..., d_head]`.
        value: Likewise.
        text: The tokens that these belong to.
        window: How many tokens each may see, itself included. 0 is all.
        dropout: The share of the attention weights that training drops.

    Returns:
        A tensor like `query`.
    """
    batch, length, *heads, d_head = query.shape.dims
    if key.shape[-1] != d_head or not set(key.shape.dims) <= set(query.shape.dims):
        raise UserError(
            f"Queries of {query.shape} do not fit keys of {key.shape}. Both end with a head's "
            "size, and the queries have all of the keys' dimensions."
        )
    if set(value.shape.dims[:-1]) != set(key.shape.dims[:-1]):
        raise UserError(
            f"Values of {value.shape} do not fit keys of {key.shape}. Both end with a head's "
            "size, and their other dimensions are the same."
        )
    key, value = text.remember(key, "key"), text.remember(value, "value")
    scores = mtf.einsum([query * d_head.size**-0.5, key], [batch, *heads, length, text.memory])
    scores = widen(scores)
    mask = mtf.cwise(_minus_infinity_where, [text.hidden(window)], tf.float32, name="mask")
    weights = mtf.softmax(scores + mtf.cast(mask, scores.dtype), text.memory)
    weights = mtf.dropout(mtf.cast(weights, value.dtype), text.training, rate=dropout)
    return mtf.einsum([weights, value], [batch, length, *heads, value.shape[-1]])


def _minus_infinity_where(hidden: tf.Tensor) -> tf.Tensor:
    """Unlike a large number, it lets the compiler skip the later keys under any other mask too."""
    return tf.where_v2(hidden, -math.inf, 0.0)


def self_attention(
    x: mtf.Tensor,
    text: Tokens,
    heads: int,
    kv_heads: int | None = None,
    d_head: int | None = None,
    *,
    rotary: Rotary | None = None,
    window: int = 0,
    dropout: float = 0.0,
    bias: bool = False,
    output_bias: bool = False,
    output_stddev: float = STDDEV,
) -> mtf.Tensor:
    """A layer of `attend` with its four projections, from and to `[batch, length, embed]`.

    The dimension `heads` counts the keys' heads, and `group` the queries that share each of them.
    Splitting either costs one all-reduce going forward, and one going back.

    Args:
        x: `[batch, length, embed]`.
        text: The tokens that `x` belongs to.
        heads: The number of query heads.
        kv_heads: That of the keys and values, which divides it. By default it is the same.
        d_head: A head's size. By default the heads together are as wide as `x`.
        rotary: Applied to the queries and the keys.
        window: As for `attend`.
        dropout: As for `attend`.
        bias: Whether the queries, the keys and the values have one.
        output_bias: Whether the output has one.
        output_stddev: That of the output's initial weights.
    """
    if x.shape.dims[:-1] != [text.batch, text.length]:
        raise UserError(f"Attention takes [batch, length, embed], in that order, not {x.shape}.")
    embed, kv_heads = x.shape[-1], kv_heads or heads
    if heads % kv_heads:
        raise UserError(f"heads ({heads}) must be a multiple of kv_heads ({kv_heads}).")
    size = mtf.Dimension("d_head", d_head or embed.size // heads)
    shared = [mtf.Dimension("heads", kv_heads), size]
    group = [mtf.Dimension("group", heads // kv_heads)] if heads > kv_heads else []
    own = [shared[0], *group, size]
    query = linear(x, "query", embed, own, bias)
    key, value = (linear(x, name, embed, shared, bias) for name in ("key", "value"))
    if rotary:
        query, key = rotary(query), rotary(key)
    mixed = attend(query, key, value, text, window, dropout)
    return linear(mixed, "attention_output", own, embed, output_bias, output_stddev)
