"""Puts flags, a checkpoint's record and a model's recipe together into a job."""

import os
import secrets
from pathlib import Path

from meshipu.cli import recipes
from meshipu.cli.options import LARGEST_SEED, JobOptions
from meshipu.cli.work.job import Job
from meshipu.cli.work.settings import Settings, resolve_params
from meshipu.errors import UserError
from meshipu.ir.layout import Layout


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
