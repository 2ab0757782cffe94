"""GPT-2's architecture: a pre-norm decoder with learned positions and a tied embedding.

It reads bytes, unless it is given a tokenizer. `meshipu import` fills it with GPT-2's own weights.

Split `batch`, `heads`, `d_ff` or `vocab`. The last three never meet in one tensor, so they can
share a mesh axis. So can `length`, which is then split between the blocks. A pipeline stage may end
after each attention or feed-forward block.
"""

import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import meshipu
from meshipu import mtf
from meshipu.data import Text, Tokenizer, read_text

from ._common import adam, check_params, weight
from ._decoding import Cache, Predict, draw, sample

PARAMS: dict[str, Any] = {
    "layers": 2,
    "width": 128,
    "heads": 4,
    "d_ff": 512,
    "length": 64,
    "context": 0,  # How many positions have an embedding; 0 stands for `length`.
    "vocab": 256,
    "tokenizer": "",  # A Hugging Face tokenizer.json.
    "start_token": -1,  # What an empty prompt stands for; -1 leaves it to the tokenizer.
    "end_tokens": "",  # Those that end a sample, as "2+7"; "" leaves it to the tokenizer.
    "dropout": 0.1,
    "precision": "float32",
    "learning_rate": 0.005,
    "warmup_steps": 100,
    "decay_steps": 1000,
    "weight_decay": 0.1,
}

_STDDEV = 0.02
_LOG = logging.getLogger("meshipu")


def decoder(
    tokens: mtf.Tensor, params: Mapping[str, Any], training: bool, cache: Cache | None = None
) -> mtf.Tensor:
    """Predicts each next token from those before it. It runs on stock Mesh TensorFlow too.

    Splitting `heads` or `d_ff` costs one all-reduce a layer going forward, and one going back.

    Args:
        tokens: Integers, `[batch, length]`.
        params: The sizes, `dropout` and `precision`, as in `PARAMS`.
        training: Whether dropout applies.
        cache: For sampling: what came before `tokens`, which are then the cache's chunk.

    Returns:
        Logits in float32, `[batch, length, vocab]`. With a cache they are the last token's alone.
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
    if cache:
        context = mtf.Dimension("context", _context(params))
        positions = weight(mesh, "positions", [context, embed], _STDDEV, dtype)
        places = mtf.minimum(cache.places, context.size - 1)  # A chunk may overhang the text.
        positions = mtf.gather(positions, places, context, [batch, length, embed])
    else:
        context = mtf.Dimension(length.name, params["context"] or length.size)
        positions = weight(mesh, "positions", [context, embed], _STDDEV, dtype)
        if context != length:
            positions = mtf.slice(positions, 0, length.size, length.name)
    x = dropout(mtf.gather(embedding, tokens, vocab, [batch, length, embed]) + positions)
    for layer in range(params["layers"]):
        with tf.variable_scope(f"layer_{layer}"):
            x += dropout(
                _attention(norm(x, "attention_norm"), heads, dropout, output_stddev, cache)
            )
            x = meshipu.stage_boundary(x)
            hidden = mtf.gelu(_linear(norm(x, "mlp_norm"), "expand", [embed], [d_ff]))
            x += dropout(_linear(hidden, "contract", [d_ff], [embed], output_stddev))
            x = meshipu.stage_boundary(x)
    if cache:
        x = cache.finish(x)
    logits = mtf.einsum([norm(x, "final_norm"), embedding], [*x.shape.dims[:-1], vocab])
    return mtf.cast(logits, tf.float32)


def _attention(
    x: mtf.Tensor,
    heads: mtf.Dimension,
    dropout: Callable[[mtf.Tensor], mtf.Tensor],
    output_stddev: float,
    cache: Cache | None,
) -> mtf.Tensor:
    """Causal self-attention, from and to `[batch, length, embed]`."""
    batch, length, embed = x.shape.dims
    d_head = mtf.Dimension("d_head", embed.size // heads.size)
    query, key, value = (
        _linear(x, name, [embed], [heads, d_head]) for name in ("query", "key", "value")
    )
    if cache:
        key, value, places = cache.extend(key, "key"), cache.extend(value, "value"), cache.places
    else:
        key, value = (mtf.rename_dimension(t, length.name, "memory_length") for t in (key, value))
        places = mtf.range(x.mesh, length, tf.int32)
    memory = key.shape[1]
    scores = mtf.einsum([query * d_head.size**-0.5, key], [batch, heads, length, memory])
    future = mtf.less(places, mtf.range(x.mesh, memory, tf.int32))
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


def _context(params: Mapping[str, Any]) -> int:
    return params["context"] or params["length"]


def _check(params: Mapping[str, Any]) -> None:
    check_params(params, "layers", "width", "heads", "d_ff", "length", "vocab")
    width, heads = params["width"], params["heads"]
    if width % heads:
        raise meshipu.UserError(
            f"Parameter width ({width}) must be a multiple of heads ({heads}), such as "
            f"{width + -width % heads}."
        )
    if not re.fullmatch(r"|-1|\d+(\+\d+)*", params["end_tokens"]):
        raise meshipu.UserError("Parameter end_tokens takes token ids, as 2+7, or -1 for none.")
    if params["start_token"] >= params["vocab"]:
        raise meshipu.UserError(f"Parameter start_token must be below vocab ({params['vocab']}).")
    if params["length"] > _context(params):
        raise meshipu.UserError(
            f"Parameter length ({params['length']}) must be at most context ({params['context']}), "
            "the number of positions that the model knows."
        )


def _encode(text: str, source: str, tokenizer: Tokenizer, params: Mapping[str, Any]) -> np.ndarray:
    tokens = tokenizer.encode(text)
    if tokens.max(initial=0) >= params["vocab"]:
        raise meshipu.UserError(
            f"There is a {tokenizer.unit} {tokens.max()} in {source}, but parameter vocab is "
            f"{params['vocab']}. A vocab of {tokenizer.size} holds any text."
        )
    return tokens


def load(path: Path | None, params: Mapping[str, Any]) -> Text:
    """A text file, or else the language reference that ships with Python."""
    _check(params)
    if path is None:
        # The topics quote one another, which would put held-out text into training.
        paragraphs = "\n".join(topics[name] for name in sorted(topics)).split("\n\n")
        text, source = "\n\n".join(dict.fromkeys(paragraphs)), "Python's language reference"
    else:
        text, source = read_text(path), str(path)
    tokens = _encode(text, source, Tokenizer(params["tokenizer"]), params)
    return Text(tokens, params["length"], source)


def generate(
    predict: Predict,
    params: Mapping[str, Any],
    *,
    prompt: str,
    tokens: int,
    temperature: float,
    top_k: int | None,
    seed: int,
) -> Iterator[str]:
    """Continues `prompt`, or starts a text, for `tokens` tokens or until the model ends it."""
    _check(params)
    tokenizer, context = Tokenizer(params["tokenizer"]), _context(params)
    start = _encode(prompt, "the prompt", tokenizer, params).tolist()
    ends = [int(x) if x else tokenizer.end for x in params["end_tokens"].split("+")]
    if not start and params["start_token"] >= 0:
        start = [params["start_token"]]
    elif not start:
        start = tokenizer.encode("\n").tolist() if tokenizer.end is None else [tokenizer.end]
    if len(start) > context:
        _LOG.warning("The model reads only the prompt's last %d %ss.", context, tokenizer.unit)
    rng = np.random.default_rng(seed)

    def choose(logits: np.ndarray) -> int:
        return draw(logits[: tokenizer.size], temperature, top_k, rng)

    sampled = sample(predict, start, tokens, context, choose)
    return tokenizer.stream(itertools.takewhile(lambda x: x not in ends, sampled), start)


@meshipu.recipe(
    data=load,
    params=PARAMS,
    batch_size=32,
    train_steps=1000,
    generate=generate,
    files=["tokenizer"],
)
def model(
    mesh: mtf.Mesh, features: Any, labels: tf.Tensor, mode: str, params: Mapping[str, Any]
) -> "meshipu.ModelOutput":
    """Features are tokens, `[batch, length]`, and labels are the tokens that follow them.

    A label of -1 is padding, which the loss and the metric leave out.
    When `generate` calls it, the features are those of a `Cache`.
    """
    params = {**PARAMS, **params}
    _check(params)
    if isinstance(features, Mapping):
        cache = Cache(mesh, features)
        logits = decoder(cache.tokens, params, False, cache)
        return meshipu.ModelOutput(predictions={"logits": logits})
    shape = mtf.Shape(list(map(mtf.Dimension, ("batch", "length"), features.shape.as_list())))
    tokens = mtf.import_tf_tensor(mesh, tf.cast(features, tf.int32), shape)
    training = mode == tf.estimator.ModeKeys.TRAIN
    logits = decoder(tokens, params, training)
    if mode == tf.estimator.ModeKeys.PREDICT:
        return meshipu.ModelOutput(predictions={"logits": logits})
    targets = mtf.import_tf_tensor(mesh, tf.cast(labels, tf.int32), shape)
    loss = mtf.layers.softmax_cross_entropy_with_logits(logits, targets, logits.shape[-1])
    return meshipu.ModelOutput(
        loss=loss,
        metrics={"bits_per_token" if params["tokenizer"] else "bits_per_byte": loss / math.log(2)},
        optimizer=adam(mesh, params) if training else None,
    )
