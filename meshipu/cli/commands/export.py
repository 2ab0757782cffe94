"""Writes a model for serving, and prints its path.

A SavedModel takes any batch size, and needs only TensorFlow. StableHLO takes batches of
--batch_size, and needs only JAX and flatbuffers, or another runtime. The format huggingface
is a folder that transformers loads, for `llama` and `gpt`. The model and its settings come from the
checkpoint, whatever mesh trained it.
"""

import os

from absl import flags

from meshipu.cli import options, recipes
from meshipu.cli.console import log
from meshipu.cli.work import trained
from meshipu.data import Tokenizer
from meshipu.errors import UserError
from meshipu.passes.options import OPTION_NAMES
from meshipu.paths import AnyPath

_FORMATS = ("saved_model", "stablehlo", "huggingface")


def define_flags(values: flags.FlagValues) -> None:
    options.define_trained(values)
    text = "Each export gets a new, numbered folder in this one. Default: MODEL_DIR/export."
    flags.DEFINE_string("export_dir", None, text, flag_values=values)
    text = "What to write."
    flags.DEFINE_enum("format", _FORMATS[0], _FORMATS, text, values, case_sensitive=False)
    options.define_layout(values)


def run(values: flags.FlagValues) -> int:
    base = options.path_or_url(values, "export_dir")
    model = trained.load(values)
    if options.given(values, "mesh_shape", "layout", "backend", *OPTION_NAMES):
        log.info("An export is for one device, so it is the same under every mesh and back end.")
    base = base or model.folder / "export"
    if values.format == "huggingface":
        print(_to_hugging_face(model, base, values))
        return 0
    if values.format == "stablehlo" and not recipes.is_named(model.job.function):
        raise UserError(
            f"Model {model.job.name} is an IPU model, so it needs --format=saved_model."
        )
    estimator = model.job.estimator(model.folder)
    export = (
        estimator.export_stablehlo if values.format == "stablehlo" else estimator.export_saved_model
    )
    path = export(str(base), checkpoint_path=model.checkpoint)
    print(os.fsdecode(path))
    return 0


def _to_hugging_face(model: trained.Trained, base: AnyPath, values: flags.FlagValues) -> AnyPath:
    from meshipu.pretrained import exporting  # It loads TensorFlow.

    job = model.job
    if job.source not in ("gpt", "llama"):
        raise UserError(
            f"transformers has no class for model {job.name}. --format=huggingface takes the "
            "built-in models gpt and llama; use --format=saved_model."
        )
    if options.given(values, "batch_size", "precision"):
        log.info("This export holds only float32 weights, for any batch size and precision.")
    params, stored = dict(job.params), model.stored
    if stored and stored.is_packed and not stored.plain:
        tokenizer = Tokenizer(params["tokenizer"], params["tokenizer_config"])
        ends = tokenizer.ends(params["end_tokens"], chat=True)
        params["end_tokens"] = "+".join(map(str, ends)) or "-1"
    return exporting.export(job.source, params, model.checkpoint, base)
