"""Turns a GPT-2 from Hugging Face into a model directory of `gpt`, and prints its path.

SOURCE is a folder, or a name on the Hub such as distilbert/distilgpt2. Sample from the result with
`meshipu predict`, and fine-tune it with `meshipu train --model=gpt --warm_start_from=DIR`.
"""

import contextlib
import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags

from meshipu.cli import options, recipes
from meshipu.cli.console import log
from meshipu.cli.work.settings import Settings
from meshipu.errors import UserError
from meshipu.paths import AnyPath, as_path
from meshipu.pretrained import gpt2, hub, vocabulary

OPERANDS = ("SOURCE",)

# What a run that starts from the import inherits. The rates of a new model would undo its training.
_LENGTH, _BATCH_SIZE, _STEPS = 128, 4, 200
_FINE_TUNING = {
    "learning_rate": 5e-5,
    "warmup_steps": 10,
    "decay_steps": _STEPS,
    "weight_decay": 0.01,
}


def define_flags(values: flags.FlagValues) -> None:
    options.define_model_dir(values, "A new folder for the model. Default: runs/NAME.")
    text = "The branch, tag or commit on the Hub. Default: main."
    flags.DEFINE_string("revision", None, text, flag_values=values)


def run(values: flags.FlagValues, source: str) -> int:
    repository = hub.Repository(source, values.revision)
    default = Path("runs", Path(source).expanduser().resolve().name)
    folder = options.path_or_url(values, "model_dir") or default
    options.check_model_dir(folder)
    recipe = recipes.recipe_of(recipes.load("gpt"))
    from meshipu import checkpoint

    _refuse_to_replace(checkpoint.latest(folder))
    config = repository.config()
    sizes = gpt2.sizes(config, source)
    tokenizer, named = vocabulary.read(repository)
    # An added token may lack an embedding, as padding often does. `gpt` refuses a text with one.
    if (size := max(tokenizer.get_vocab(False).values(), default=-1) + 1) > sizes["vocab"]:
        raise UserError(
            f"The tokenizer of {source} has {size} tokens, but its vocab_size is "
            f"{sizes['vocab']}. Use the tokenizer that the model was trained with."
        )
    generation = {k: x for k, x in repository.optional(gpt2.GENERATION).items() if x is not None}
    own = gpt2.sampling(config | generation, named, sizes["vocab"], source)
    own |= {"length": min(_LENGTH, sizes["context"]), "dropout": gpt2.dropout(config, source)}
    weights = repository.weights()
    variables = gpt2.variables(sizes, weights, source)
    with tempfile.TemporaryDirectory() as scratch:
        own["tokenizer"] = str(Path(scratch, "tokenizer.json"))
        tokenizer.save(own["tokenizer"], pretty=False)
        _write(folder, {**recipe.params, **_FINE_TUNING, **sizes, **own}, variables, weights)
    count = sum(math.prod(variable.shape) for variable in variables.values())
    log.info("Imported the %s parameters of %s, and its tokenizer.", f"{count:,}", source)
    print(folder)
    return 0


def _refuse_to_replace(prefix: str | None) -> None:
    if prefix:
        folder = as_path(prefix).parent
        raise UserError(f"{folder} already holds a model. Give another --model_dir.")


def _write(
    folder: AnyPath,
    params: Mapping[str, Any],
    variables: Mapping[str, gpt2.Weight],
    weights: hub.Weights,
) -> None:
    from meshipu.checkpoint import Record
    from meshipu.checkpoint.blocks import write_in_blocks
    from meshipu.checkpoint.store import Store

    settings = Settings(
        model="gpt",
        params=params,
        data=None,
        data_fingerprint="",
        example="",
        batch_size=_BATCH_SIZE,
        seed=0,
        loss_scale=None,
        train_steps=_STEPS,
        files=["tokenizer"],
    )
    record = Record(
        seed=settings.seed,
        settings=settings.to_json(),
        batch_size=_BATCH_SIZE,
        features={"dtype": "int32", "shape": [params["length"]]},
        dimensions={name: list(variable.dims) for name, variable in variables.items()},
    )

    def write(prefix: str) -> None:
        shapes = {name: variable.shape for name, variable in variables.items()}
        write_in_blocks(prefix, shapes, lambda name, *run: variables[name].rows(weights, *run))
        settings.keep_files(folder)

    with contextlib.closing(Store(folder)) as store:
        _refuse_to_replace(store.newest)  # Another process may have been quicker.
        store.save(record, write)
