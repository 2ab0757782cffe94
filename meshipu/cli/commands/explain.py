"""Shows what a training step would hold, compute and send under a layout, without running it.

Slices and collectives are those of a real run. Activations and times are predictions. No weights
are made, so the model and the mesh may be far larger than this machine.
"""

import atexit
import gc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from absl import flags

from meshipu.cli import console, options, recipes
from meshipu.cli.console import log
from meshipu.cli.outputs import HTML_COMMENT, check_output, write_output
from meshipu.cli.work import jobs
from meshipu.cli.work.job import Job
from meshipu.cost.hardware import Hardware
from meshipu.cost.makers import PROFILES
from meshipu.data.examples import map_arrays
from meshipu.errors import UserError
from meshipu.ir import printer
from meshipu.report import profiles, text
from meshipu.report.explanation import choice_for
from meshipu.report.garbage import no_collection

if TYPE_CHECKING:
    from meshipu.report.explaining import Explainer

USES_DEVICES = False


def define_flags(values: flags.FlagValues) -> None:
    define_prediction(values)
    define_hardware(values)
    text = "Write a page with pictures of the mesh, the splits and the timetable to this file."
    flags.DEFINE_string("html", None, text, flag_values=values)
    text = "List each variable and collective, instead of merging those of repeated layers."
    flags.DEFINE_bool("all", False, text, flag_values=values)
    text = "Print the program that each device runs in a step, instead of what it costs."
    flags.DEFINE_bool("program", False, text, flag_values=values)
    text = (
        "Print that step as the xla back end lowers it for cpu, cuda or tpu. It needs no devices."
    )
    flags.DEFINE_enum("stablehlo", None, ["cpu", "cuda", "tpu"], text, values, case_sensitive=False)


def define_prediction(values: flags.FlagValues) -> None:
    options.define_job(values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    options.accept_training(values)


def define_hardware(values: flags.FlagValues) -> None:
    text = (
        f"A profile, as from `meshipu hardware`, or one of: {', '.join(PROFILES)}. Default: this "
        "machine, at assumed speeds."
    )
    flags.DEFINE_string("hardware", None, text, flag_values=values)


@no_collection()
def run(values: flags.FlagValues) -> int:
    if options.is_auto(values):
        raise UserError("`meshipu plan` chooses a layout. Give one to `meshipu explain`.")
    views = ("program", "stablehlo", "all", "hardware", "html", "json")
    asked = [f"--{x}" for x in views if values[x].value]
    if (values.program or values.stablehlo) and len(asked) > 1:
        raise UserError(
            f"{asked[0]} prints instructions, not costs, so it has no use for "
            f"{' or '.join(asked[1:])}. Run `meshipu explain` once for each."
        )
    if values.stablehlo and values.backend == "tensorflow":
        raise UserError("--stablehlo shows the work of the xla back end, so drop --backend.")
    chosen, page = options.job(values), check_output(options.path(values, "html"))
    hardware = profiles.resolve(options.path(values, "hardware"))
    job = jobs.new(chosen)
    choice, step = choice_for(job.layout, job.options.settled), explainer(job, hardware)
    if unused := options.unused(values):
        log.info("Nothing is trained, so explain ignores %s.", unused)
    if values.program:
        print(printer.render(step.local_program(choice, strict=True)))
        return 0
    if values.stablehlo:
        for function in step.lowered(choice, values.stablehlo):
            print(function.mlir_module(), end="")
        return 0
    explanation = step.explain(choice, strict=True)
    if page:
        from meshipu.report.page import render

        write_output(page, render(explanation), HTML_COMMENT)
    if values.json:
        console.print_json(explanation.to_dict())
    else:
        print(text.render(explanation, values.all))
    return 0


def explainer(job: Job, hardware: Hardware | None = None) -> "Explainer":
    """Builds the job's training step. Of its data, only the shapes of one example are used."""
    if not recipes.is_named(job.function):
        raise UserError(f"Model {job.name} is an IPU model, so it has no layout to work out.")
    from meshipu.report.explaining import Explainer

    def stretch(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array[:1], (job.batch_size, *array.shape[1:]))

    features, labels = (map_arrays(stretch, x) for x in job.train.batch(0, 0, 1))
    # Taking a large model's graph apart would hold up the exit for seconds.
    atexit.register(gc.freeze)
    return Explainer(job.model, (features, labels), job.model_params, hardware, job.name)


def job_flags(values: flags.FlagValues, job: Job) -> dict[str, Any]:
    """What to train, so that another process can do so from any folder. A list repeats its flag."""
    changed = sorted(options.pairs("params", values.params))
    source = options.path_or_url(values, "warm_start_from")
    return {
        "model": job.source,
        "params": [f"{name}={job.params[name]}" for name in changed],
        "batch_size": job.batch_size,
        "data": job.data_path and job.data_path.absolute(),
        "loss_scale": job.loss_scale,
        "warm_start_from": source.absolute() if isinstance(source, Path) else source,
    }


def spelled(named: Mapping[str, Any], write: Callable[[Any], str] = str) -> list[str]:
    """Each value as --name=value. None is left out."""
    lists = {name: x if isinstance(x, list) else [x] for name, x in named.items()}
    return [f"--{name}={write(x)}" for name in lists for x in lists[name] if x is not None]
