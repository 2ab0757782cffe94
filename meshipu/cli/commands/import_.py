"""Turns a model from Hugging Face into a model directory, and prints its path.

SOURCE is a folder, or a name on the Hub such as HuggingFaceTB/SmolLM2-135M-Instruct. A Llama,
Mistral, Qwen2 or SmolLM2 becomes `llama`, and a GPT-2 becomes `gpt`. Sample from the result with
`meshipu predict`, and fine-tune it with `meshipu train --model=llama --warm_start_from=DIR`.
"""

import contextlib
import json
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
from meshipu.pretrained import configs, hub, importing
from meshipu.pretrained.families import FAMILIES

OPERANDS = ("SOURCE",)

# What a run that starts from the import inherits. The rates of a new model would undo its training.
_STEPS = 200
_LENGTH = {"gpt": 128, "llama": 512}
_BATCH_SIZE = {"gpt": 4, "llama": 2}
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
    config = repository.config()
    family = FAMILIES[configs.model_type(config, source)]
    recipe = recipes.recipe_of(recipes.load(family.model))
    from meshipu import checkpoint

    _refuse_to_replace(checkpoint.latest(folder))
    model = importing.read(repository, config)
    if unknown := configs.unknown(config):
        log.warning(
            "These fields of %s mean nothing to transformers' %s, nor to this import: %s.",
            *(hub.CONFIG, family.architecture, ", ".join(unknown)),
        )
    params = {**recipe.params, **_FINE_TUNING, **model.params}
    params["length"] = min(_LENGTH[family.model], params["context"])
    files = {
        "tokenizer": model.tokenizer.to_str(),
        "tokenizer_config": json.dumps(model.tokenizer_config, indent=1, sort_keys=True),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, contents in files.items():
            params[name] = str(Path(scratch, f"{name}.json"))
            Path(params[name]).write_text(contents, encoding="utf-8")
        _write(folder, model, params, list(files))
    count = sum(math.prod(variable.shape) for variable in model.variables.values())
    log.info("Imported the %s parameters of %s as `%s`.", f"{count:,}", source, family.model)
    print(folder)
    return 0


def _refuse_to_replace(prefix: str | None) -> None:
    if prefix:
        folder = as_path(prefix).parent
        raise UserError(f"{folder} already holds a model. Give another --model_dir.")


def _write(
    folder: AnyPath, model: importing.Imported, params: Mapping[str, Any], files: list[str]
) -> None:
    from meshipu.checkpoint import Record
    from meshipu.checkpoint.blocks import Block, write_in_blocks
    from meshipu.checkpoint.store import Store

    settings = Settings(
        model=model.model,
        params=params,
        data=None,
        data_fingerprint="",
        example="",
        batch_size=_BATCH_SIZE[model.model],
        seed=0,
        loss_scale=None,
        train_steps=_STEPS,
        files=files,
    )
    record = Record(
        seed=settings.seed,
        settings=settings.to_json(),
        batch_size=settings.batch_size,
        features={"dtype": "int32", "shape": [params["length"]]},
        dimensions={name: list(variable.dims) for name, variable in model.variables.items()},
    )

    def write(prefix: str) -> None:
        blocks = (
            Block(name, variable.shape, *box)
            for name, variable in model.variables.items()
            for box in variable.blocks(model.tensors)
        )
        write_in_blocks(prefix, blocks)
        settings.keep_files(folder)

    with contextlib.closing(Store(folder)) as store:
        _refuse_to_replace(store.newest)  # Another process may have been quicker.
        store.save(record, write)
