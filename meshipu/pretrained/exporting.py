"""Writes a checkpoint of `gpt` or `llama` as a folder that transformers loads."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from meshipu import paths
from meshipu.checkpoint.errors import writing
from meshipu.data.tokenizer import read_tokenizer
from meshipu.errors import UserError
from meshipu.pretrained import configs, pipelines, sampling, vocabulary
from meshipu.pretrained.families import FAMILIES, Params
from meshipu.pretrained.hub import CONFIG, INDEX, WEIGHTS, library, read_json, refuse
from meshipu.pretrained.importing import ORIGIN
from meshipu.pretrained.weights import Weight

# One file's tensors are in memory at a time. A larger tensor has a file of its own.
SHARD_ENTRIES = 2**25
_Files = Iterator[tuple[str, bytes]]


def export(model: str, params: Params, prefix: str, base: paths.AnyPath) -> paths.AnyPath:
    """Returns a new, numbered folder in `base`.

    Args:
        model: "gpt" or "llama".
        params: Its parameters.
        prefix: The checkpoint.
        base: The folder of exports.
    """
    library("safetensors")
    params = configs.complete(params)
    tokenizer = read_tokenizer(path) if (path := params["tokenizer"]) else vocabulary.of_bytes()
    options = read_json(path) if (path := params.get("tokenizer_config")) else {}
    origin = options.pop(ORIGIN, {})
    options = vocabulary.portable(tokenizer, options)
    config, widened = _config(model, params, tokenizer, options, origin.get("model_type"))
    family = FAMILIES[config["model_type"]]
    reader = tf.train.load_checkpoint(prefix)
    stored = dict(family.variables(params, family.prefix))
    _require(stored, reader.get_variable_to_shape_map(), prefix)
    tokens = sampling.token_fields(params, vocabulary.special_ids(tokenizer, options))
    generation = origin.get("generation_config", {}) | tokens
    del tokens["pad_token_id"]  # In the model's config, it says which embedding does not learn.
    documents = {
        vocabulary.OPTIONS: options,
        sampling.GENERATION: generation | {"repetition_penalty": params["repetition_penalty"]},
        CONFIG: config | tokens,  # Last, so that a folder that has it is whole.
    }
    shapes = {x.source: x.source_shape for _, x in family.variables(widened, family.prefix)}
    files = itertools.chain(
        _weights(shapes, stored, reader),
        [(vocabulary.WHOLE, tokenizer.to_str().encode())],
        ((name, _json(document)) for name, document in documents.items()),
    )
    with writing("the export", base):
        return paths.publish(files, base)


def _config(
    model: str, params: Params, tokenizer: Any, options: Mapping[str, Any], origin: str | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the first config that means the same model, and the parameters that it stands for.

    Those may have a bias that the model lacks, which is then written as zeros.
    """
    problems = []
    for kind in sorted(FAMILIES, key=lambda kind: kind != origin):
        if FAMILIES[kind].model != model:
            continue
        config = configs.write(kind, params)
        theirs = configs.read(config, "the export")
        lacking = [
            f"{name}={params[name]}"
            for name, value in theirs.items()
            if value != params[name] and not (name.endswith("_bias") and value)
        ]
        if kind == "llama" and params["width"] % params["heads"]:
            lacking.append("a width that is no multiple of heads")
        if not pipelines.obeys(tokenizer, pipelines.class_of(config, options), options):
            lacking.append("a tokenizer other than its own")
        if not lacking:
            return config, theirs
        problems.append(f"\n  - {FAMILIES[kind].architecture} cannot have {', '.join(lacking)}.")
    raise UserError(
        "No model of transformers computes this one, so it needs another --format:"
        + "".join(problems)
    )


def _require(variables: Mapping[str, Weight], shapes: Mapping[str, Any], prefix: str) -> None:
    problems = [
        f"{name} is {shapes.get(name, 'missing')}, and the parameters make it {list(x.shape)}."
        for name, x in variables.items()
        if shapes.get(name) != list(x.shape)
    ]
    refuse(f"'{prefix}' holds another model. Export with training's settings", problems)


def _weights(
    shapes: Mapping[str, tuple[int, ...]], variables: Mapping[str, Weight], reader: Any
) -> _Files:
    shards: list[list[str]] = []
    room = 0
    for source, shape in shapes.items():
        if math.prod(shape) > room:
            shards.append([])
            room = SHARD_ENTRIES
        shards[-1].append(source)
        room -= math.prod(shape)

    def contents(shard: list[str]) -> bytes:
        tensors = {source: np.zeros(shapes[source], np.float32) for source in shard}
        for name, weight in variables.items():
            if weight.source in tensors:
                weight.fill(tensors[weight.source], reader.get_tensor(name))
        return library("safetensors.numpy").save(tensors, {"format": "pt"})

    if len(shards) == 1:
        yield WEIGHTS, contents(shards[0])
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        places |= dict.fromkeys(shard, name)
        yield name, contents(shard)
    size = 4 * sum(map(math.prod, shapes.values()))
    yield INDEX, _json({"metadata": {"total_size": size}, "weight_map": places})


def _json(document: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(document, indent=2, sort_keys=True)}\n".encode()
