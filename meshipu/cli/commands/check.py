"""Trains a model for a few steps on one device and under other layouts, and compares them.

Without --mesh_shape and --layout, it picks layouts that between them split every dimension.
The exit status is 1 if any layout disagrees, and the first tensor that departs is named.
"""

from absl import flags

import meshipu
from meshipu.cli import console, options, recipes
from meshipu.cli.work import jobs, sizes
from meshipu.errors import UserError


def define_flags(values: flags.FlagValues) -> None:
    options.define_job(values)
    flags.DEFINE_integer("steps", 3, "Steps to compare.", lower_bound=1, flag_values=values)
    text = "The largest relative difference allowed. Default: by the model's precision."
    flags.DEFINE_float("tolerance", None, text, flag_values=values)
    text = "Stop at an index out of range in any gather, not only at labels and in tables."
    flags.DEFINE_bool("check_indices", False, text, flag_values=values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    options.accept_training(values)
    values["mesh_shape"].help = "Axes and sizes, such as replica:2,ipu:2. Default: generated."


def run(values: flags.FlagValues) -> int:
    chosen = options.job(values)
    if names := options.unused(values):
        console.log.info("A check runs --steps steps and stores nothing, so it ignores %s.", names)
    job = jobs.new(chosen)
    if not recipes.is_named(job.function):
        raise UserError(f"Model {job.name} is an IPU model, so it has no layouts to compare.")
    sizes.require_batches(job, values.steps)
    sizes.require_depth(job, training=True)
    layouts = None if chosen.layout is None else [(str(job.layout.mesh), job.layout.rules_text)]
    report = meshipu.check_layouts(
        job.model,
        [job.train.batch(job.seed, step, job.batch_size) for step in range(values.steps)],
        layouts,
        params=job.model_params,
        seed=job.seed,
        tolerance=values.tolerance,
        check_indices=values.check_indices,
        **job.options.arguments,
    )
    if values.json:
        console.print_json(report.to_dict())
    else:
        print(report)
    return 0 if report.ok else 1
