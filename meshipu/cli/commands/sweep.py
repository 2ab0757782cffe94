"""Trains under several layouts, each in a new process, and compares step time and memory.

    meshipu sweep --model=gpt --devices=4
    meshipu sweep --model=gpt --mesh_shape=a:2 --try=layout=batch:a --try=layout=heads:a,d_ff:a

It prints a table, and writes sweep.csv and the plot sweep.svg. Run it again to resume, or to add
layouts. The exit status is 1 if no layout could run.
"""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any

from absl import flags

from meshipu.cli import console, options, recipes
from meshipu.cli.commands import explain, launch, plan
from meshipu.cli.console import log
from meshipu.cli.work import jobs, sizes, sweeping
from meshipu.cli.work.job import Job
from meshipu.cluster.addresses import TfConfig
from meshipu.data.files import read_bytes
from meshipu.errors import UserError, suggest
from meshipu.ir.layout import Layout
from meshipu.passes.options import GivenOptions
from meshipu.report import sweep_tables
from meshipu.report.explanation import Choice
from meshipu.report.sweep import OK

# The flags of `launch` go to each trial.
PASSES_ON_WORKERS = True

_LAYOUT_FLAGS = [field.name for field in dataclasses.fields(Choice)]
_TOP = 5
_LONGEST = 1e6


def define_flags(values: flags.FlagValues) -> None:
    options.define_job(values)
    values["seed"].help = "Fixes the weights, the data order and dropout. Default: 0."
    text = (
        "A layout to run, as changes to the flags above, such as "
        "'mesh_shape=a:2 layout=batch:a micro_batches=4'."
    )
    flags.DEFINE_multi_string("try", [], text, flag_values=values)
    plan.define_search(values)
    values["devices"].help = "Run the planner's best layouts for this many devices."
    values["layout"].help += " 'auto' runs the planner's best for --mesh_shape."
    text = "How many of the planner's layouts to run."
    flags.DEFINE_integer("top", _TOP, text, lower_bound=1, flag_values=values)
    text = "Where the results go. Default: sweeps/MODEL."
    flags.DEFINE_string("sweep_dir", None, text, flag_values=values)
    text = "How long to time each layout for, after its warm-up."
    flags.DEFINE_float("seconds", sweeping.SECONDS, text, flag_values=values)
    text = "The seconds after which a layout's process is killed."
    flags.DEFINE_float("timeout", sweeping.TIMEOUT, text, flag_values=values)
    text = "Run again the layouts that failed, timed out or ran out of memory."
    flags.DEFINE_bool("retry", False, text, flag_values=values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    options.accept_training(values)


def run(values: flags.FlagValues) -> int:
    wanted, layouts = options.job(values, auto=options.is_auto(values)), _given_layouts(values)
    searches = bool(values.devices) or options.is_auto(values)
    _check(values, bool(layouts), searches)
    if values.devices:
        # The mesh is among the layouts, and the search is for other meshes too.
        values["mesh_shape"].value = None
    request = plan.Request(values)
    if unused := options.unused(values):
        log.info("A sweep times a few steps and keeps no model, so it ignores %s.", unused)
    plain = dataclasses.replace(wanted, seed=wanted.seed or 0, layout=None, options=GivenOptions())
    job = jobs.new(plain)
    if not (values.workers or TfConfig.read().workers):  # Only a trial learns their memory.
        sizes.require_depth(job, training=True)
    folder = options.path(values, "sweep_dir") or Path("sweeps", job.name.replace(".py:", "_"))
    # The model and its data are the same for all layouts, so their mistakes are told once, here.
    job.train.batch(job.seed, 0, 1)
    predict = None
    if recipes.is_named(job.function):
        explainer = explain.explainer(job, request.hardware)
        predict = functools.partial(explainer.explain, strict=True)
        if values.hardware:
            subject = explainer.backend.name, explainer.hardware.name
            log.info("Predictions are for the %s back end on %s.", *subject)
    elif searches or values.hardware:
        raise UserError(
            f"Model {job.name} is an IPU model, which the planner cannot read, so it takes no "
            "--devices, --hardware or --layout. List layouts such as --try=mesh_shape=replica:2."
        )
    if searches:
        ranking = request.search(explainer, values.top)
        if not ranking.best:
            raise UserError(str(ranking))
        layouts += [explanation.choice for explanation in ranking.best]
    sweep = sweeping.run_sweep(
        _job_flags(values, job),
        layouts,
        folder,
        contents=_contents(job),
        predict=predict,
        seconds=values.seconds,
        timeout=values.timeout,
        retry=values.retry,
    )
    if values.json:
        console.print_json(sweep.to_dict())
    else:
        print(sweep_tables.to_text(sweep))
    log.info("Wrote %s and %s.", folder / sweeping.TABLE, folder / sweeping.PLOT)
    return 0 if any(trial.status == OK for trial in sweep.trials) else 1


def _check(values: flags.FlagValues, has_layouts: bool, searches: bool) -> None:
    if not (values.devices or (values.mesh_shape if searches else has_layouts)):
        raise UserError(
            "Say which layouts to run: --devices=N for the planner's best, or one or more of "
            "--try='mesh_shape=a:2 layout=batch:a'."
        )
    if not searches and (planning := options.given(values, "top", "memory", "effort")):
        raise UserError(f"--{planning[0]} is for the planner's layouts, so it needs --devices.")
    if not 0 <= values.seconds < values.timeout <= _LONGEST:
        raise UserError(
            f"--seconds={values.seconds:g} must be at least 0 and less than "
            f"--timeout={values.timeout:g}, which may be at most {_LONGEST:,.0f}."
        )
    launch.plan(values, ["sweep"], required=False)


def _given_layouts(values: flags.FlagValues) -> list[Any]:
    """Each --try changes the command's own layout. With no --try, that layout itself runs."""
    own = {name: values[name].value for name in options.given(values, *_LAYOUT_FLAGS)}
    has_layout = "mesh_shape" in own
    if options.is_auto(values):
        own["layout"], has_layout = "", False
    texts = values["try"].value or [""] * has_layout
    layouts = []
    for text in texts:
        try:
            changes = _read_try(text)
            # Rules name the axes of the mesh that they were written for.
            fields = {**own, **({"layout": ""} if "mesh_shape" in changes else {}), **changes}
            parsed = Layout.parse(fields.get("mesh_shape"), fields.get("layout"))
        except (UserError, flags.Error) as error:
            raise UserError(f"--try={text!r}: {str(error).removeprefix('flag ')}") from None
        fields |= {"mesh_shape": str(parsed.mesh), "layout": parsed.rules_text}
        # One spelling for each layout, so that a resumed sweep knows it again.
        idle = ("", False, "none")
        kept = {name: fields[name] for name in _LAYOUT_FLAGS if fields.get(name, "") not in idle}
        layouts.append({k: v for k, v in kept.items() if (k, v) != ("micro_batches", 1)})
    return layouts


def _read_try(text: str) -> dict[str, Any]:
    parsed = flags.FlagValues()
    options.define_layout(parsed)
    for word in text.split():
        name, equals, value = word.lstrip("-").partition("=")
        if name.removeprefix("no") not in _LAYOUT_FLAGS:
            raise UserError(
                f"Cannot read {word!r}.{suggest(name, _LAYOUT_FLAGS)} Write NAME=VALUE, with no "
                f"spaces in the value, for any of: {', '.join(_LAYOUT_FLAGS)}."
            )
        parsed(["try", f"--{name}{equals}{value}"])
    return {name: parsed[name].value for name in options.given(parsed, *_LAYOUT_FLAGS)}


def _contents(job: Job) -> str:
    """A digest of the data, and of the file if the model is the user's own."""
    file = job.source.rpartition(":")[0]
    code = hashlib.sha256(read_bytes(file)).hexdigest()[:16] if file else "built in"
    return f"{job.fingerprint}, {code}"


def _job_flags(values: flags.FlagValues, job: Job) -> list[str]:
    words = explain.spelled({**explain.job_flags(values, job), "seed": job.seed})
    return words + [
        values[name].serialize() for name in options.given(values, "backend", *launch.FLAGS)
    ]
