"""What a model directory holds and computes."""

import importlib

import meshipu
from meshipu import checkpoint
from meshipu.cli.work.settings import Settings
from meshipu.data import Tokenizer
from meshipu.paths import as_path

RULES = "vocab:all,heads:all,d_ff:all"


def settings(folder):
    return Settings.from_json(checkpoint.read_record(folder).settings, as_path(folder))


def tokenizer(folder):
    params = settings(folder).params
    return Tokenizer(params["tokenizer"], params["tokenizer_config"])


def logits(folder, tokens, devices=1, **options):
    """From `[batch, length]` to `[batch, length, vocab]`."""
    found = settings(folder)
    model = importlib.import_module(f"meshipu.models.{found.model}").model
    estimator = meshipu.Estimator(
        model,
        f"all:{devices}",
        RULES,
        folder,
        params=found.params,
        batch_size=len(tokens),
        **options,
    )
    with estimator.predictor() as predict:
        return predict(tokens)["logits"]
