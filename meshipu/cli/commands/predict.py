"""Prints one JSON object for each example, or, for a language model, a sample of text.

The model and its settings come from the checkpoint. It runs on one device unless given a mesh.
"""

import dataclasses
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

from absl import flags

from meshipu.cli import console, options
from meshipu.cli.work import trained
from meshipu.data.tokenizer import read_config
from meshipu.errors import UserError

_SAMPLING_FLAGS = ("prompt", "tokens", "temperature", "top_k", "seed", "chat")


def define_flags(values: flags.FlagValues) -> None:
    options.define_trained(values)
    trained.define_examples(values)
    flags.DEFINE_string("prompt", "", "The text to continue, or to answer.", flag_values=values)
    text = (
        "Answer the prompt, in the model's chat template. Default: if the model has one, unless "
        "its run trained on plain text or pairs."
    )
    flags.DEFINE_bool("chat", None, text, flag_values=values)
    flags.DEFINE_integer("tokens", 200, "The length of a sample.", 1, flag_values=values)
    text = "Lower is more predictable, and 0 always takes the likeliest token."
    flags.DEFINE_float("temperature", 0.8, text, 0, flag_values=values)
    text = "Sample among this many of the likeliest tokens. Default: among all."
    flags.DEFINE_integer("top_k", None, text, 1, flag_values=values)
    options.define_seed(values, "Fixes the sample. Default: the seed of the training run.")
    options.define_layout(values)


def run(values: flags.FlagValues) -> int:
    sampling = options.given(values, *_SAMPLING_FLAGS)
    selecting = options.given(values, "data", "split")
    if sampling and selecting:
        raise UserError(
            f"--{sampling[0]} is for sampling text, and --{selecting[0]} is for predicting "
            "examples. Drop one."
        )
    if not math.isfinite(values.temperature):
        raise UserError("--temperature must be a finite number.")
    if values.chat and not values.prompt:
        raise UserError("--chat needs a --prompt to answer.")
    model = trained.load(values)
    if model.job.recipe.generate and not selecting:
        _sample(model, values)
    elif sampling:
        raise UserError(f"Model {model.job.name} does not sample text, so drop --{sampling[0]}.")
    else:
        parts = trained.examples(model, values)
        rows = model.job.estimator(model.folder).predict(
            lambda: model.job.ordered_input(parts, labelled=False), checkpoint_path=model.checkpoint
        )
        for row in rows:
            console.print_json(row)
    return 0


def _sample(model: trained.Trained, values: flags.FlagValues) -> None:
    from meshipu.estimator.predictor import Predictor

    job = model.job
    if not options.given(values, "batch_size"):
        job = dataclasses.replace(job, batch_size=1)
    assert job.recipe.generate, "The caller has checked."
    prompt, chat, optional = values.prompt, values.chat, {}
    if _takes_chat(job.recipe.generate):
        optional["chat"] = chat = (
            False if chat is None and model.stored and model.stored.plain else chat
        )
        if chat is None and (config := job.params.get("tokenizer_config")):
            chat = bool(read_config(config)[1])
    elif chat:
        raise UserError(f"The `generate` of model {job.name} does not take `chat`, so drop --chat.")
    with Predictor(job.estimator(model.folder), model.checkpoint) as predictor:
        pieces = job.recipe.generate(
            predictor,
            dict(job.params),
            prompt=prompt,
            tokens=values.tokens,
            temperature=values.temperature,
            top_k=values.top_k,
            seed=job.seed,
            **optional,
        )
        prompt = "" if chat else prompt
        # The prompt waits for the first piece, so that messages and errors come before it.
        for piece in pieces:
            print(_printable(prompt + piece), end="", flush=True)
            prompt = ""
    print(_printable(prompt))


def _takes_chat(generate: Callable[..., Any]) -> bool:
    return "chat" in inspect.signature(generate).parameters


def _printable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)
