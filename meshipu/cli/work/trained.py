"""Opens a model directory for the commands that use what `train` left there."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from absl import flags

from meshipu.cli import options, recipes
from meshipu.cli.console import log
from meshipu.cli.work import jobs, sizes
from meshipu.cli.work.job import Job, Part
from meshipu.cli.work.settings import Settings
from meshipu.compat.process import load_tensorflow
from meshipu.data import Documents, Text
from meshipu.errors import UserError
from meshipu.ir.layout import Layout, Mesh
from meshipu.passes.options import GivenOptions
from meshipu.paths import AnyPath, as_path

if TYPE_CHECKING:
    from meshipu.checkpoint.lock import Hold

_SPLITS = ("held_out", "train", "all")


@dataclass(frozen=True)
class Trained:
    """A checkpoint, and the job that can read it."""

    folder: AnyPath
    held: "Hold"  # A trainer in that folder cannot delete the checkpoint meanwhile.
    stored: Settings | None
    job: Job

    @property
    def checkpoint(self) -> str:
        return self.held.path


def define_examples(values: flags.FlagValues) -> None:
    """Defines the flags that `examples` reads."""
    options.define_data(values, "Default: the data of the training run.")
    text = (
        "Which examples: held_out, train or all. Default: held_out, but all of new data that has "
        "no held-out part of its own."
    )
    flags.DEFINE_enum("split", None, _SPLITS, text, flag_values=values)


def load(values: flags.FlagValues) -> Trained:
    """Finds the newest intact checkpoint of `--model_dir`, and loads the model that it names."""
    wanted = options.job(values)
    folder = options.path_or_url(values, "model_dir")
    if folder is None:
        raise UserError("--model_dir is required. Give the folder that `meshipu train` wrote.")

    load_tensorflow()
    from meshipu import checkpoint
    from meshipu.checkpoint.reading import hold

    held = hold(folder)
    prefix = held.path
    record = checkpoint.read_record(prefix)
    stored = Settings.from_json(record.settings, as_path(prefix).parent) if record else None
    if stored is None and wanted.model is None:
        raise UserError(
            f"`meshipu train` did not write {prefix}, so it does not say which model it holds. "
            "Give --model, and --params if they differ from the model's defaults."
        )
    job = jobs.create(wanted, stored and replace(stored, options=GivenOptions()))
    if record and stored and not recipes.is_named(job.function):
        # An IPU model's code may fix its shards, and its micro-batches may be all that fits.
        shards = Mesh.parse(record.mesh_shape).sizes.get("ipu", 1)
        job = replace(
            job,
            layout=wanted.layout or Layout.parse({"ipu": shards}, None),
            options=job.options.over(GivenOptions(stored.options.micro_batches)),
        )
    sizes.require_depth(job, training=False)
    log.info("Loaded model %s for %s.", job.source, prefix)
    return Trained(as_path(prefix).parent, held, stored, job)


def examples(trained: Trained, values: flags.FlagValues) -> list[Part]:
    """The examples that `--data` and `--split` select."""
    job, stored = trained.job, trained.stored
    if stored and stored.is_import:
        stored = None
    source = job.parts[0].source
    # A language model takes its tokens in either form.
    other_form = Text if stored and stored.is_packed else Documents
    is_text = job.recipe.generate and isinstance(job.parts[0], other_form)
    if stored and job.example != stored.example and not is_text:
        raise UserError(
            f"An example of {source} is {job.example}, but the model was trained on "
            f"{stored.example}."
        )
    is_new = stored is None or job.fingerprint != stored.data_fingerprint
    has_flag = bool(options.given(values, "data"))
    if stored and is_new and not has_flag:
        log.warning("The contents of %s have changed since training.", source)
    is_whole = len(job.parts) == 1
    split = values.split or ("all" if is_whole and is_new and has_flag else "held_out")
    if split == "all":
        selected = list(job.parts)
    else:
        train, held_out = job.parts[0].split() if is_whole else job.parts
        selected = [train if split == "train" else held_out]
    kind = {"all": "all", "train": "the training", "held_out": "the held-out"}[split]
    log.info("Reading %s examples of %s.", kind, selected[-1].source)
    return selected
