"""Searches for the fastest way to train a model on some devices, and prints the best few.

It chooses the mesh shape, the rules, the stages, --micro_batches, --recompute and --shard_state.
Any of those flags that you give is kept. With --mesh_shape in place of --devices, so is the mesh.
All figures are predictions. The exit status is 1 if nothing fits.
"""

import dataclasses
import re
from typing import TYPE_CHECKING, Any

from absl import flags

from meshipu.cli import console, options
from meshipu.cli.commands import explain
from meshipu.cli.console import log
from meshipu.cli.outputs import check_output, write_output
from meshipu.cli.work import jobs
from meshipu.cli.work.job import Job
from meshipu.errors import UserError
from meshipu.ir.layout import MAX_MESH_SIZE, Layout
from meshipu.passes.options import OPTION_NAMES, GivenOptions
from meshipu.report import profiles, text
from meshipu.report.explanation import Choice, Explanation, Ranking
from meshipu.report.garbage import no_collection

if TYPE_CHECKING:
    from meshipu.report.explaining import Explainer

USES_DEVICES = False
SEARCH_FLAGS = ("devices", "memory", "hardware", "effort")

_SIZE = re.compile(r"(?P<number>[\d.]+(e\+?\d+)?) *((?P<prefix>[kmgt])(?P<binary>i)?)?b?")


def define_flags(values: flags.FlagValues) -> None:
    explain.define_prediction(values)
    define_search(values)
    values["mesh_shape"].help = "Search only the rules and options for this mesh."
    values["layout"].help = "Not used: the plan chooses the rules."
    flags.DEFINE_integer("top", 5, "How many plans to print.", lower_bound=1, flag_values=values)
    flags.DEFINE_string(
        "output", None, "Write the best plan to this flag file.", flag_values=values
    )


def define_search(values: flags.FlagValues, when: str = "") -> None:
    text = f"{when}How many devices to use."
    flags.DEFINE_integer("devices", None, text, 1, MAX_MESH_SIZE, flag_values=values)
    text = f"{when}What one device may hold, such as 16GB. Default: what the hardware has."
    flags.DEFINE_string("memory", None, text, flag_values=values)
    text = f"{when}The most candidates to work out besides the textbook's. Default: by size."
    flags.DEFINE_integer("effort", None, text, lower_bound=1, flag_values=values)
    explain.define_hardware(values)
    values["hardware"].help = when + values["hardware"].help


@no_collection()
def run(values: flags.FlagValues) -> int:
    if not (values.devices or values.mesh_shape):
        raise UserError("Say how many devices there are, with --devices=N.")
    if values.layout and not options.is_auto(values):
        log.info("The plan chooses the rules, so it ignores --layout.")
    if (unused := options.unused(values)) and not values.output:
        log.info("Without --output, the plan ignores %s.", unused)
    values["layout"].value = None
    output = check_output(options.path(values, "output"))
    request = Request(values)
    job = jobs.new(options.job(values))
    ranking = request.search(explain.explainer(job, request.hardware), values.top)
    if values.json:
        console.print_json(ranking.to_dict())
    else:
        print(ranking)
    if not ranking.best:
        return 1
    write_output(output, _flag_file(values, job, ranking.best[0]))
    return 0


class Request:
    """The flags of a search. They are checked before the model is loaded."""

    def __init__(self, values: flags.FlagValues) -> None:
        self._values, self._memory = values, _bytes(values.memory)
        self.hardware = profiles.resolve(options.path(values, "hardware"))
        if values.devices and values.mesh_shape:
            log.info("The search chooses a mesh for --devices, so it ignores --mesh_shape.")

    def search(self, explainer: "Explainer", top: int) -> Ranking:
        from meshipu.report.planning import search

        values = self._values
        fixed = options.compile_options(values)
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


def with_best_layout(job: Job, request: Request) -> Job:
    ranking = request.search(explain.explainer(job, request.hardware), top=1)
    if not ranking.best:
        raise UserError(str(ranking))
    best = ranking.best[0]
    seconds, chosen = text.duration(best.time.total), " ".join(best.choice.flags)
    log.info("Chose %s, with a predicted step of %s.", chosen, seconds)
    changed: dict[str, Any] = {
        name: value if (value := getattr(best.choice, name)) != getattr(Choice, name) else None
        for name in OPTION_NAMES
    }
    layout = Layout.parse(best.choice.mesh_shape, best.choice.layout)
    return dataclasses.replace(job, layout=layout, options=GivenOptions(**changed))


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


def _flag_file(values: flags.FlagValues, job: Job, best: Explanation) -> str:
    """All that `meshipu train` needs. A resumed run would keep any option that is left out."""
    training = flags.FlagValues()
    options.define_training(training)
    named = explain.job_flags(values, job)
    given = options.given(values, "seed", *training)
    named |= {name: values[name].value for name in given if name not in named}
    named |= vars(best.choice) | {"shard_state": best.choice.shard_state or "none"}
    seconds = text.duration(best.time.total)
    heading = f"# Planned for {best.hardware}. A step is predicted to take {seconds}."
    return "\n".join([heading, *explain.spelled(named, _quoted), ""])


def _quoted(value: Any) -> str:
    word = str(value).lower() if isinstance(value, bool) else str(value)
    quote = "" if not re.search(r"[\s#]", word) else "'" if '"' in word else '"'
    return f"{quote}{word}{quote}"
