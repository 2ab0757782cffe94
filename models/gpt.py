"""GPT-2's architecture, on bytes: a pre-norm decoder with learned positions and a tied embedding.

Split `batch`, `heads`, `d_ff` or `vocab`. The last three never meet in one tensor, so they can
share a mesh axis. A pipeline stage may end after each attention or feed-forward block.
"""

import codecs
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.data import Text, read_text

from ._common import adam, check_params, weight

PARAMS: dict[str, Any] = {
    "layers": 2,
    "width": 128,
    "heads": 4,
    "d_ff": 512,
    "length": 64,
    "vocab": 256,
    "dropout": 0.1,
    "precision": "float32",
    "learning_rate": 0.005,
    "warmup_steps": 100,
    "decay_steps": 1000,
    "weight_decay": 0.1,
}

_STDDEV = 0.02
_BYTES = 256


def decoder(tokens: mtf.Tensor, params: Mapping[str, Any], training: bool) -> mtf.Tensor:
    """Predicts each next token from those before it. It runs on stock Mesh TensorFlow too.

    Splitting `heads` or `d_ff` costs one all-reduce a layer going forward, and one going back.

    Args:
        tokens: Integers, `[batch, length]`.
        params: The sizes, `dropout` and `precision`, as in `PARAMS`.
        training: Whether dropout applies.

    Returns:
        Logits in float32, `[batch, length, vocab]`.
    """
    mesh, dtype = tokens.mesh, tf.as_dtype(params["precision"])
    batch, length = tokens.shape.dims
    embed = mtf.Dimension("embed", params["width"])
    heads, d_ff, vocab = (mtf.Dimension(name, params[name]) for name in ("heads", "d_ff", "vocab"))
    # Each layer adds two branches to the residual stream, whose variance depth should not raise.
    output_stddev = _STDDEV / math.sqrt(2 * params["layers"])

    def dropout(x: mtf.Tensor) -> mtf.Tensor:
        return mtf.dropout(x, training, rate=params["dropout"])

    def norm(x: mtf.Tensor, name: str) -> mtf.Tensor:
        return mtf.layers.layer_norm(x, embed, epsilon=1e-5, name=name)

    embedding = weight(mesh, "embedding", [vocab, embed], _STDDEV, dtype)
    positions = weight(mesh, "positions", [length, embed], _STDDEV, dtype)
    x = dropout(mtf.gather(embedding, tokens, vocab, [batch, length, embed]) + positions)
    for layer in range(params["layers"]):
        with tf.variable_scope(f"layer_{layer}"):
            x += dropout(_attention(norm(x, "attention_norm"), heads, dropout, output_stddev))
            x = meshipu.stage_boundary(x)
            hidden = mtf.gelu(_linear(norm(x, "mlp_norm"), "expand", [embed], [d_ff]))
            x += dropout(_linear(hidden, "contract", [d_ff], [embed], output_stddev))
            x = meshipu.stage_boundary(x)
    logits = mtf.einsum([norm(x, "final_norm"), embedding], [batch, length, vocab])
    return mtf.cast(logits, tf.float32)


def _attention(
    x: mtf.Tensor,
    heads: mtf.Dimension,
    dropout: Callable[[mtf.Tensor], mtf.Tensor],
    output_stddev: float,
) -> mtf.Tensor:
    """Causal self-attention, from and to `[batch, length, embed]`."""
    batch, length, embed = x.shape.dims
    d_head = mtf.Dimension("d_head", embed.size // heads.size)
    memory = mtf.Dimension("memory_length", length.size)
    query, key, value = (
        _linear(x, name, [embed], [heads, d_head]) for name in ("query", "key", "value")
    )
    key, value = (mtf.rename_dimension(t, length.name, memory.name) for t in (key, value))
    scores = mtf.einsum([query * d_head.size**-0.5, key], [batch, heads, length, memory])
    future = mtf.less(mtf.range(x.mesh, length, tf.int32), mtf.range(x.mesh, memory, tf.int32))
    weights = mtf.softmax(
        mtf.cast(scores, tf.float32) + mtf.cast(future, tf.float32) * -1e9, memory
    )
    mixed = mtf.einsum([dropout(mtf.cast(weights, x.dtype)), value], [batch, length, heads, d_head])
    return _linear(mixed, "attention_output", [heads, d_head], [embed], output_stddev)


def _linear(
    x: mtf.Tensor,
    name: str,
    inputs: list[mtf.Dimension],
    outputs: list[mtf.Dimension],
    stddev: float = _STDDEV,
) -> mtf.Tensor:
    kernel = weight(x.mesh, f"{name}/kernel", inputs + outputs, stddev, x.dtype)
    bias = weight(x.mesh, f"{name}/bias", outputs, 0, x.dtype)
    kept = [dim for dim in x.shape.dims if dim not in inputs]
    return mtf.einsum([x, kernel], kept + outputs) + bias


def _check(params: Mapping[str, Any]) -> None:
    check_params(params, "layers", "width", "heads", "d_ff", "length", "vocab")
    width, heads = params["width"], params["heads"]
    if width % heads:
        raise meshipu.UserError(
            f"Parameter width ({width}) must be a multiple of heads ({heads}), such as "
            f"{width + -width % heads}."
        )


def load(path: Path | None, params: Mapping[str, Any]) -> Text:
    """A text file, or else the language reference that ships with Python."""
    _check(params)
    if path is None:
        # The topics quote one another, which would put held-out text into training.
        paragraphs = "\n".join(topics[name] for name in sorted(topics)).split("\n\n")
        contents = "\n\n".join(dict.fromkeys(paragraphs))
        text = Text(contents, params["length"], "Python's language reference")
    else:
        text = Text(read_text(path), params["length"], str(path))
    if int(text.tokens.max()) >= params["vocab"]:
        raise meshipu.UserError(
            f"There is a byte {text.tokens.max()} in {text.source}, but parameter vocab is "
            f"{params['vocab']}. A vocab of {_BYTES} holds any text."
        )
    return text


def generate(
    predict: Callable[[np.ndarray], Mapping[str, np.ndarray]],
    params: Mapping[str, Any],
    *,
    prompt: str,
    tokens: int,
    temperature: float,
    seed: int,
) -> Iterator[str]:
    """Continues `prompt`, or an empty line, by `tokens` bytes."""
    context = list((prompt or "\n").encode(errors="surrogateescape"))
    if max(context) >= params["vocab"]:
        raise meshipu.UserError(
            f"The prompt has the byte {max(context)}, but the model's vocab is {params['vocab']}."
        )
    rng = np.random.default_rng(seed)
    utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for _ in range(tokens):
        recent = context[-params["length"] :]
        window = np.zeros((1, params["length"]), np.uint8)
        window[0, : len(recent)] = recent
        logits = predict(window)["logits"][0, len(recent) - 1, :_BYTES]
        # The largest logit under Gumbel noise is a sample from the softmax.
        context.append(int(np.argmax(logits + temperature * rng.gumbel(size=logits.shape))))
        yield utf8.decode(bytes(context[-1:]))
    yield utf8.decode(b"", final=True)


@meshipu.recipe(data=load, params=PARAMS, batch_size=32, train_steps=1000, generate=generate)
def model(
    mesh: mtf.Mesh, features: tf.Tensor, labels: tf.Tensor, mode: str, params: Mapping[str, Any]
) -> "meshipu.ModelOutput":
    """Features are tokens, `[batch, length]`, and labels are the tokens that follow them."""
    params = {**PARAMS, **params}
    _check(params)
    shape = mtf.Shape(list(map(mtf.Dimension, ("batch", "length"), features.shape.as_list())))
    tokens = mtf.import_tf_tensor(mesh, tf.cast(features, tf.int32), shape)
    training = mode == tf.estimator.ModeKeys.TRAIN
    logits = decoder(tokens, params, training)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return meshipu.ModelOutput(predictions={"logits": logits})
    targets = mtf.import_tf_tensor(mesh, tf.cast(labels, tf.int32), shape)
    losses = mtf.layers.softmax_cross_entropy_with_logits(logits, targets, logits.shape[-1])
    loss = mtf.reduce_mean(losses, reduced_dim=shape[-1])
    return meshipu.ModelOutput(
        loss=loss,
        metrics={"bits_per_byte": loss / math.log(2)},
        optimizer=adam(mesh, params) if training else None,
    )
