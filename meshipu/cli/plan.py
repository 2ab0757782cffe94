"""Searches for the fastest way to train a model on some devices, and prints the best few.

It chooses the mesh shape, the rules, the stages, --micro_batches, --recompute and --shard_state.
Any of those flags that you give is kept. With --mesh_shape in place of --devices, so is the mesh.
All figures are predictions. The exit status is 1 if nothing fits.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from absl import flags

from meshipu.cli import explain, jobs, options
from meshipu.cli.console import log
from meshipu.errors import UserError
from meshipu.plan.layout import MAX_MESH_SIZE, Layout
from meshipu.report import profiles, text
from meshipu.report.explanation import Choice, Ranking
from meshipu.report.garbage import no_collection

USES_DEVICES = False
SEARCH_FLAGS = ("devices", "memory", "hardware", "effort")

# What a flag file for training takes over as it was given.
_KEPT = (
    "loss_scale",
    "seed",
    "model_dir",
    "train_steps",
    "log_every",
    "save_every",
    "keep_checkpoints",
)
_SIZE = re.compile(r"(?P<number>[\d.]+(e\+?\d+)?) *((?P<prefix>[kmgt])(?P<binary>i)?)?b?")


def define_flags(values: flags.FlagValues) -> None:
    explain.define_prediction(values)
    define_search(values)
    values["mesh_shape"].help = "Search only the rules and options for this mesh."
    values["layout"].help = "Accepted so that a flag file for training works; not used."
    flags.DEFINE_integer("top", 5, "How many plans to print.", lower_bound=1, flag_values=values)
    flags.DEFINE_string(
        "output", None, "Write the best plan to this flag file.", flag_values=values
    )


def define_search(values: flags.FlagValues, when: str = "") -> None:
    text = f"{when}How many devices to use."
    flags.DEFINE_integer("devices", None, text, 1, MAX_MESH_SIZE, flag_values=values)
    text = f"{when}What one device may hold, such as 16GB. Default: what the hardware has."
    flags.DEFINE_string("memory", None, text, flag_values=values)
    text = f"{when}The most candidates to work out in full. Default: by the model's size."
    flags.DEFINE_integer("effort", None, text, lower_bound=1, flag_values=values)
    explain.define_hardware(values)
    values["hardware"].help = when + values["hardware"].help


@no_collection()
def run(values: flags.FlagValues) -> int:
    if not (values.devices or values.mesh_shape):
        raise UserError("Say how many devices there are, with --devices=N.")
    if values.layout and not options.is_auto(values):
        log.info("The plan chooses the rules, so it ignores --layout.")
    values["layout"].value = None
    output = explain.check_output(options.path(values, "output"))
    request = Request(values)
    job = jobs.create(options.job(values))
    ranking = request.search(job, values.top)
    print(json.dumps(ranking.to_dict(), indent=1) if values.json else ranking)
    if not ranking.best:
        return 1
    best = ranking.best[0]
    heading = f"# Planned for {best.hardware}. A step is predicted to take "
    lines = [
        f"{heading}{text.duration(best.time.total)}.",
        *_job_flags(values, job),
        *best.choice.flags,
    ]
    explain.write_output(output, "\n".join(lines) + "\n")
    return 0


class Request:
    """The flags of a search. They are checked before the model is loaded."""

    def __init__(self, values: flags.FlagValues) -> None:
        self._values, self._memory = values, _bytes(values.memory)
        self._hardware = profiles.resolve(options.path(values, "hardware"))
        if values.devices and values.mesh_shape:
            log.info("The search chooses a mesh for --devices, so it ignores --mesh_shape.")

    def search(self, job: jobs.Job, top: int) -> Ranking:
        values, explainer = self._values, explain.explainer(job, self._hardware)
        from meshipu.report.planning import Fixed, search

        fixed = Fixed(**{name: values[name].value for name in options.PIPELINING})
        devices = values.devices or values.mesh_shape
        return search(explainer, devices, self._memory, top, values.effort, fixed)


def auto_request(values: flags.FlagValues) -> Request | None:
    """What `train` is to search for, if it has --layout=auto."""
    if not options.is_auto(values):
        if unused := options.given(values, *SEARCH_FLAGS):
            raise UserError(f"--{unused[0]} guides the search for a layout. Add --layout=auto.")
        return None
    if not (values.devices or values.mesh_shape):
        raise UserError("--layout=auto needs --devices=N, or a --mesh_shape to choose rules for.")
    return Request(values)


def with_best_layout(job: jobs.Job, request: Request) -> jobs.Job:
    ranking = request.search(job, top=1)
    if not ranking.best:
        raise UserError(str(ranking))
    best = ranking.best[0]
    seconds, chosen = text.duration(best.time.total), " ".join(best.choice.flags)
    log.info("Chose %s, with a predicted step of %s.", chosen, seconds)
    changed: dict[str, Any] = {
        name: value if (value := getattr(best.choice, name)) != getattr(Choice, name) else None
        for name in options.PIPELINING
    }
    layout = Layout.parse(best.choice.mesh_shape, best.choice.layout)
    return dataclasses.replace(job, layout=layout, **changed)


def _bytes(written: str | None) -> float | None:
    if written is None:
        return None
    match = _SIZE.fullmatch(written.strip().lower())
    try:
        power = " kmgt".index(match["prefix"] or " ") if match else 0
        size = float(match["number"]) * (1024 if match["binary"] else 1000) ** power if match else 0
    except ValueError:
        size = 0
    # A bare 16 surely means gigabytes, but that is not ours to guess.
    if not 1000 <= size < 1e18:
        raise UserError(f"--memory={written} is no size of a device. Write it as 16GB or 512MiB.")
    return size


def _job_flags(values: flags.FlagValues, job: jobs.Job) -> Iterator[str]:
    """The job's own flags, so that the file is all that `meshipu train` needs."""
    changed = options.pairs("params", values.params)
    entries = [
        ("model", job.source),
        ("data", job.data_path and job.data_path.absolute()),
        *(("params", f"{name}={job.params[name]}") for name in changed),
        ("batch_size", job.batch_size),
        *((name, values[name].value) for name in _KEPT),
    ]
    for name, value in entries:
        if value is not None:
            quote = "" if not re.search(r"[\s#]", str(value)) else "'" if '"' in str(value) else '"'
            yield f"--{name}={quote}{value}{quote}"
