"""Puts flags, a checkpoint's record and a model's recipe together into a job."""

import dataclasses
import os
import secrets
from pathlib import Path
from typing import Any

from meshipu.cli import recipes
from meshipu.cli.options import LARGEST_SEED, JobOptions
from meshipu.cli.work.job import Job
from meshipu.cli.work.settings import Settings, model_name, resolve_params
from meshipu.compat.process import load_tensorflow
from meshipu.errors import UserError
from meshipu.ir.layout import Layout
from meshipu.passes.options import GivenOptions
from meshipu.paths import as_path


def new(wanted: JobOptions) -> Job:
    """The job that `meshipu train` would start in an empty folder."""
    return create(wanted, inherited(wanted))


def inherited(wanted: JobOptions) -> Settings | None:
    """The settings that a new run takes over with the weights of the same model."""
    if not (wanted.warm_start_from and wanted.model):
        return None
    load_tensorflow()
    from meshipu import checkpoint

    found = checkpoint.inspect(wanted.warm_start_from)
    theirs = found.record and Settings.from_json(found.record.settings, as_path(found.path).parent)
    if not (theirs and model_name(theirs.model) == model_name(wanted.model)):
        return None
    own: dict[str, Any] = dict.fromkeys(("data", "seed", "loss_scale"))
    return dataclasses.replace(theirs, options=GivenOptions(), **own)


def create(wanted: JobOptions, stored: Settings | None = None) -> Job:
    """Loads the model. What `wanted` leaves open comes from `stored`, or else from the recipe."""
    source = wanted.model or (stored.model if stored else None)
    if source is None:
        names = ", ".join(recipes.built_in_names())
        raise UserError(f"--model is required. It takes {names} or FILE.py:FUNCTION.")
    function = recipes.load(source)
    recipe = recipes.recipe_of(function)
    if stored:
        fallback = JobOptions(
            data=Path(stored.data) if stored.data else None,
            batch_size=stored.batch_size,
            seed=stored.seed,
            loss_scale=stored.loss_scale,
            options=stored.options,
        )
    else:
        fallback = JobOptions()
    seed = fallback.seed if wanted.seed is None else wanted.seed
    kind = Job
    if not recipes.is_named(function):
        from meshipu.cli.work.ipu_jobs import IpuJob  # It loads TensorFlow.

        kind = IpuJob
    params = resolve_params(source, recipe.params, stored.params if stored else {}, wanted.params)
    return kind(
        source=source,
        function=function,
        params=params | {name: os.path.expanduser(str(params[name])) for name in recipe.files},
        data_path=wanted.data or fallback.data,
        batch_size=wanted.batch_size or fallback.batch_size or recipe.batch_size,
        seed=secrets.randbelow(LARGEST_SEED) if seed is None else seed,
        loss_scale=wanted.loss_scale or fallback.loss_scale,
        layout=wanted.layout or Layout(),
        options=wanted.options.over(fallback.options),
        windows_of=fallback.data if stored and not stored.is_packed else None,
    )
