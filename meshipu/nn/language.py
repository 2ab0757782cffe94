"""Makes a whole language model of a decoder: its data, loss, optimizer and generation."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow.compat.v1 as tf

import meshipu
from meshipu import UserError, mtf
from meshipu.data import Data, Documents
from meshipu.nn import text as texts
from meshipu.nn.optimizers import AdamW, Clipped, warmup_cosine
from meshipu.nn.sampling import Predict
from meshipu.nn.tokens import MEMORY, Chunk, Tokens

Params = Mapping[str, Any]
Decoder = Callable[[Tokens, Params], mtf.Tensor]

PARAMS: dict[str, Any] = {
    "length": 64,
    "context": 0,  # The most tokens that a sample can see; 0 stands for `length`.
    "vocab": 256,
    "tokenizer": "",  # A Hugging Face tokenizer.json.
    "tokenizer_config": "",  # Its tokenizer_config.json, with any chat template.
    "start_token": -1,  # What an empty prompt stands for; -1 leaves it to the tokenizer.
    "end_tokens": "",  # Those that end a sample, as "2+7"; "" leaves it to the tokenizer.
    "repetition_penalty": 1.0,
    "learning_rate": 0.005,
    "warmup_steps": 100,
    "decay_steps": 1000,
    "weight_decay": 0.1,
    "clip_norm": 1.0,  # 0 does not clip.
}


def masked_loss(logits: mtf.Tensor, labels: mtf.Tensor) -> mtf.Tensor:
    """Each token's cross-entropy, or 0 where its label is -1. An Estimator averages the others."""
    if len(classes := (logits.shape - labels.shape).dims) != 1:
        raise UserError(
            f"The logits have {logits.shape}. They need the labels' dimensions, {labels.shape}, "
            "and one more for the vocabulary."
        )
    return mtf.layers.softmax_cross_entropy_with_logits(logits, labels, *classes)


def _adamw(mesh: mtf.Mesh, params: Params) -> mtf.optimize.Optimizer:
    rate = warmup_cosine(params["learning_rate"], params["warmup_steps"], params["decay_steps"])
    return AdamW(rate, params["weight_decay"], beta_2=0.95)


def language_model(
    params: Params | None = None,
    *,
    optimizer: Callable[[mtf.Mesh, Params], mtf.optimize.Optimizer] = _adamw,
    check: Callable[[Params], None] | None = None,
) -> Callable[[Decoder], Callable[..., Any]]:
    """Decorates `decoder(text, params)`, which maps `Tokens` to logits, `[batch, length, vocab]`.

    The result is a model for an Estimator and for every command. Its features are tokens,
    `[batch, length]`, or a dict of `tokens` and `positions` for packed documents. Its labels are
    the tokens that follow, or -1 where there is no loss. Its attribute `generate` takes a
    predictor, the settings and the flags of `meshipu predict`, and yields text.

    Args:
        params: The decoder's settings with their defaults. They add to, or override, `PARAMS`.
        optimizer: Called as `optimizer(mesh, params)`. By default AdamW, with a warm-up and a
            cosine decay. The gradients that it gets are clipped to `clip_norm`.
        check: Called with the settings before any work, to refuse those that are out of range.
    """
    if callable(params):
        raise UserError("Write @nn.language_model(), or give it a dict of settings.")
    defaults = {**PARAMS, **(params or {})}

    def checked(given: Params) -> Params:
        settings = {**defaults, **given}
        if check:
            check(settings)
        _check(settings)
        return settings

    def load(path: Path | None, given: Params) -> Data | Documents:
        return texts.load(path, checked(given))

    def generate(
        predict: Predict,
        params: Params | None = None,
        *,
        prompt: str = "",
        tokens: int = 200,
        temperature: float = 0.8,
        top_k: int | None = None,
        seed: int = 0,
        chat: bool | None = None,
    ) -> Iterator[str]:
        options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "seed": seed}
        options |= {"prompt": prompt, "tokens": tokens, "chat": chat}
        return texts.generate(predict, checked(params or {}), **options)

    def decorate(decoder: Decoder) -> Callable[..., Any]:
        def model(mesh: mtf.Mesh, features: Any, labels: Any, mode: str, params: Params) -> Any:
            params, training = checked(params), mode == tf.estimator.ModeKeys.TRAIN
            text = _tokens(mesh, features, training)
            logits = _logits(decoder(text, params), text, params)
            if isinstance(text, Chunk):
                logits = text.finish(logits)
            if mode == tf.estimator.ModeKeys.PREDICT:
                return meshipu.ModelOutput(predictions={"logits": logits})
            loss = masked_loss(logits, _imported(mesh, labels))
            unit = "token" if params["tokenizer"] else "byte"
            metrics = {f"bits_per_{unit}": loss / math.log(2)}
            if not training:
                return meshipu.ModelOutput(loss=loss, metrics=metrics)
            own, most = optimizer(mesh, params), params["clip_norm"]
            own = Clipped(own, most) if most else own
            return meshipu.ModelOutput(loss=loss, metrics=metrics, optimizer=own)

        model.__name__, model.__module__ = decoder.__name__, decoder.__module__
        vars(model).update(generate=generate, served_features=_unpacked)
        files = ["tokenizer", "tokenizer_config"]
        recipe = meshipu.recipe(
            data=load, params=defaults, batch_size=32, generate=generate, files=files
        )
        return recipe(model)

    return decorate


def _unpacked(features: Any) -> Any:
    """What an export takes. Only training packs several documents into a row."""
    return features["tokens"] if isinstance(features, Mapping) else features


def _tokens(mesh: mtf.Mesh, features: Any, training: bool) -> Tokens:
    if not isinstance(features, Mapping):
        return Tokens(_imported(mesh, features), None, training)
    if features.keys() == {"tokens", "positions", "slots"}:
        ids, positions = (_imported(mesh, features[name]) for name in ("tokens", "positions"))
        return Chunk(ids, positions, _imported(mesh, features["slots"], MEMORY))
    if not {"tokens"} <= features.keys() <= {"tokens", "positions"}:
        raise UserError(
            f"The features are {', '.join(features)}. A language model takes `tokens`, and "
            "`positions` if several documents share a row."
        )
    positions = _imported(mesh, features["positions"]) if "positions" in features else None
    return Tokens(_imported(mesh, features["tokens"]), positions, training)


def _imported(mesh: mtf.Mesh, x: tf.Tensor, along: str = "length") -> mtf.Tensor:
    if x.shape.rank != 2 or not x.dtype.is_integer:
        raise UserError(
            f"A language model takes integers of [batch, length], not {x.dtype.name} of "
            f"{x.shape.as_list()}."
        )
    shape = mtf.Shape(list(map(mtf.Dimension, ("batch", along), x.shape.as_list())))
    return mtf.import_tf_tensor(mesh, tf.cast(x, tf.int32), shape)


def _logits(x: Any, text: Tokens, params: Params) -> mtf.Tensor:
    wanted = text.ids.shape + mtf.Dimension("vocab", params["vocab"])
    if not isinstance(x, mtf.Tensor):
        raise UserError(f"A decoder returns logits of {wanted}, not {x!r}.")
    if set(x.shape.dims) != set(wanted.dims):
        from meshipu.history import line_at, why_unlike  # Stock cannot import it.

        message = f"A decoder returns logits of {wanted}, not {x.shape}.{why_unlike(x, wanted)}"
        raise UserError(message).at(line_at(x.operation))
    return mtf.cast(x if x.shape == wanted else mtf.transpose(x, wanted), tf.float32)


def _check(params: Params) -> None:
    length, context = params["length"], params["context"] or params["length"]
    ends = re.fullmatch(r"|-1|\d+(\+\d+)*", params["end_tokens"])
    are_known = ends and all(int(x or -1) < params["vocab"] for x in ends[0].split("+"))
    rules = {
        "length": (1 <= length <= context, f"from 1 to context ({context}), which the model knows"),
        "vocab": (params["vocab"] >= 1, "at least 1"),
        "start_token": (params["start_token"] < params["vocab"], "below vocab"),
        "end_tokens": (are_known, "token ids below vocab, as 2+7, or -1 for none"),
        "repetition_penalty": (params["repetition_penalty"] > 0, "above 0"),
        "clip_norm": (params["clip_norm"] >= 0, "above 0, or 0 for no clipping"),
    }
    for name, (holds, rule) in rules.items():
        if not holds:
            raise UserError(f"Parameter {name} is {params[name]!r}; it must be {rule}.")
