"""Shows what a training step would hold, compute and send under a layout, without running it.

Slices and collectives are those of the engine. Activations and times are predictions. No weights
are made, so the model and the mesh may be far larger than this machine.
"""

import atexit
import gc
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from absl import flags

from meshipu.cli import jobs, options, recipes
from meshipu.cli.console import log
from meshipu.data.examples import map_arrays
from meshipu.errors import UserError
from meshipu.plan.hardware import Hardware
from meshipu.plan.passes import Pipelining
from meshipu.report import profiles, text
from meshipu.report.explanation import Choice
from meshipu.report.garbage import no_collection

if TYPE_CHECKING:
    from meshipu.report.explaining import Explainer

USES_DEVICES = False

_TRAINING_ONLY = ("model_dir", "train_steps", "log_every", "save_every", "keep_checkpoints")


def define_flags(values: flags.FlagValues) -> None:
    define_prediction(values)
    define_hardware(values)
    text = "Write a page with pictures of the mesh, the splits and the timetable to this file."
    flags.DEFINE_string("html", None, text, flag_values=values)
    text = "List each variable and collective, instead of merging those of repeated layers."
    flags.DEFINE_bool("all", False, text, flag_values=values)


def define_prediction(values: flags.FlagValues) -> None:
    options.define_job(values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    options.define_training(values)
    for name in _TRAINING_ONLY:
        values[name].help = "Accepted so that a flag file for training works; not used."
        values.set_default(name, None)


def define_hardware(values: flags.FlagValues) -> None:
    text = "A profile, as from `meshipu hardware`. Default: this machine, at assumed speeds."
    flags.DEFINE_string("hardware", None, text, flag_values=values)


@no_collection()
def run(values: flags.FlagValues) -> int:
    if options.is_auto(values):
        raise UserError("`meshipu plan` chooses a layout. Give one to `meshipu explain`.")
    chosen, page = options.job(values), check_output(options.path(values, "html"))
    hardware = profiles.resolve(options.path(values, "hardware"))
    job = jobs.create(chosen)
    explanation = explainer(job, hardware).explain(choice_of(job), strict=True)
    if page:
        from meshipu.report.page import render

        write_output(page, render(explanation))
    print(explanation.to_json().rstrip() if values.json else text.render(explanation, values.all))
    return 0


def explainer(job: jobs.Job, hardware: Hardware | None = None) -> "Explainer":
    """Builds the job's training step. Of its data, only the shapes of one example are used."""
    if not recipes.is_named(job.function):
        raise UserError(f"Model {job.name} is an IPU model, so it has no layout to work out.")
    from meshipu.report.explaining import Explainer

    def stretch(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array[:1], (job.batch_size, *array.shape[1:]))

    features, labels = (map_arrays(stretch, x) for x in job.train.batch(0, 0, 1))
    params = {**job.params, "batch_size": job.batch_size}
    # Taking a large model's graph apart would hold up the exit for seconds.
    atexit.register(gc.freeze)
    return Explainer(job.model, (features, labels), params, hardware, job.name)


def choice_of(job: jobs.Job) -> Choice:
    return Choice.of(job.layout, Pipelining.parse(**job.pipelining))


def check_output(path: Path | None) -> Path | None:
    """Refuses, before any work is done, a file that could not be written."""
    if path and path.is_dir():
        raise UserError(f"{path} is a folder. Give the name of a file.")
    if path and not os.path.isdir(path.parent):
        raise UserError(f"Cannot write {path}: there is no folder {path.parent}.")
    return path


def write_output(path: Path | None, contents: str) -> None:
    if path is None:
        return
    try:
        path.write_text(contents, encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    log.info("Wrote %s.", path)
