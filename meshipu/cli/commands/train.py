"""Trains a model up to --train_steps, then prints its held-out loss and metrics as JSON.

If the model directory has a checkpoint, training resumes from it exactly, and flags that are left
out keep the values that the run had.
"""

import atexit
import contextlib
import dataclasses
import gc
import numbers
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from absl import flags

import meshipu
from meshipu.cli import console, options, recipes
from meshipu.cli.commands import plan
from meshipu.cli.console import log
from meshipu.cli.work import jobs, profile, sizes
from meshipu.cli.work.evaluation import Evaluation
from meshipu.cli.work.job import Job
from meshipu.cli.work.metrics_log import MetricsLog
from meshipu.cli.work.settings import Settings, model_name
from meshipu.compat.process import load_tensorflow
from meshipu.errors import LayoutError, UserError
from meshipu.ir.layout import Layout
from meshipu.ir.program import Program
from meshipu.passes.options import GivenOptions
from meshipu.passes.running import observing
from meshipu.paths import AnyPath
from meshipu.report.garbage import rare_collection

_DECAY = "decay_steps"


def define_flags(values: flags.FlagValues) -> None:
    options.define_job(values)
    options.define_training(values)
    values["layout"].help += " 'auto' searches as `meshipu plan` does."
    plan.define_search(values, "For --layout=auto. ")


def run(values: flags.FlagValues) -> int:
    wrong_rules: list[str] = []
    request = plan.auto_request(values)
    wanted = options.job(values, wrong_rules, auto=request is not None)
    folder = options.path_or_url(values, "model_dir") or _default_folder(wanted.model)
    options.check_model_dir(folder)
    warm_start = _warm_start(values)
    # Taking a large model's graphs apart would hold up the exit for seconds.
    atexit.register(gc.freeze)
    with rare_collection():
        job, settings, step, is_new = _plan(values, wanted, folder)
    if wrong_rules:
        if not recipes.is_named(job.function):
            raise UserError(f"Model {job.name} has no named dimensions, so drop --layout.")
        raise LayoutError(*wrong_rules, *_misfits(job))
    job.check_training()
    if request:
        job = plan.with_best_layout(job, request)
        settings = dataclasses.replace(settings, options=job.options)
    train, held_out = job.splits
    job.announce()
    if step is not None and warm_start:
        log.info("The run has its own checkpoint, so --warm_start_from no longer applies.")
    estimator = job.estimator(
        folder,
        strict=True,
        settings=settings.to_json(),
        warm_start_from=warm_start,
        run_options={
            "save_checkpoints_steps": values.save_every,
            **_retention(values),
            "log_step_count_steps": None,  # The progress bar says it.
            # Each host call ends on a multiple of this, which metrics.jsonl relies on.
            "save_summary_steps": values.log_every,
        },
    )
    evaluation = Evaluation(job, estimator, [held_out])
    if step is not None and step >= settings.train_steps:
        log.info(
            "%s is already at step %d. To go on, raise --train_steps. To start afresh, give "
            "another --model_dir.",
            folder,
            step,
        )
        if values.profile:
            log.warning("No step is left to take, so --profile writes no trace.")
    else:
        log.info(
            "%s %s in %s, on %s, in batches of %d, with seed %d.",
            "Resuming" if step else "Training",
            f"{job.name} from step {step}" if step else job.name,
            folder,
            train,
            job.batch_size,
            job.seed,
        )
        with sizes.leaving_nothing(folder):
            _keep_files(settings, folder)
            if is_new:
                MetricsLog(folder).make_way()
            _train(estimator, evaluation, job, folder, step or 0, settings, values)
    with evaluation, _evaluating():
        results = evaluation(str(folder), settings.eval_batches)
    evaluation.summarize(results)
    what = "Evaluated" if job.recipe.evaluate else f"On {results['examples']:,} held-out examples"
    log.info("%s: %s.", what, _summarize(results))
    console.print_json(results)
    return 0


def _default_folder(model: str | None) -> Path:
    if model is None:
        raise UserError("--model is required, unless --model_dir names a run to resume.")
    return Path("runs", model_name(model).replace(".py:", "_"))


def _plan(
    values: flags.FlagValues, wanted: options.JobOptions, folder: AnyPath
) -> tuple[Job, Settings, int | None, bool]:
    """Returns the job, its settings, any step that it resumes from, and whether it is a new run."""
    load_tensorflow()
    from meshipu import checkpoint

    prefix = checkpoint.latest(str(folder))
    record = checkpoint.read_record(prefix) if prefix else None
    stored = Settings.from_json(record.settings, folder) if record else None
    if not (stored or wanted.model):
        raise UserError(f"--model is required: {folder} has no run of `meshipu train` to resume.")
    if stored and stored.is_import:
        raise UserError(
            f"{folder} holds an imported model, which training leaves as it is. Give another "
            f"--model_dir, with --model={stored.model} --warm_start_from={folder}."
        )
    allow_changes = values.allow_changes
    if stored and wanted.model and not allow_changes:
        old, new = model_name(stored.model), model_name(wanted.model)
        if old != new:
            raise UserError(f"{folder} holds a run of {old}, not {new}. Give another --model_dir.")
    if stored and wanted.layout is not None:  # These go with the mesh that they were for.
        stored = dataclasses.replace(stored, options=GivenOptions(stored.options.micro_batches))
    if record and wanted.layout is None:
        wanted = dataclasses.replace(wanted, layout=Layout.parse(record.mesh_shape, record.layout))
    if record and not stored and wanted.seed is None:
        wanted = dataclasses.replace(wanted, seed=record.seed)
    defaults = stored if prefix else jobs.inherited(wanted)
    job = jobs.create(wanted, defaults)
    last_step = values.train_steps or (defaults.train_steps if defaults else job.recipe.train_steps)
    if not prefix and _DECAY not in wanted.params and (end := _early_end(job, last_step)):
        log.info("Stretching the schedule to the run: %s is %d, not %d.", _DECAY, last_step, end)
        job = dataclasses.replace(job, params={**job.params, _DECAY: last_step})
    if job.recipe.evaluate and values.eval_batches:
        raise UserError(f"Model {job.name} has an evaluation of its own, so drop --eval_batches.")
    kept: dict[str, Any] = {
        name: getattr(stored, name, None) if values[name].value is None else values[name].value
        for name in ("eval_every", "eval_batches")
    }
    settings = dataclasses.replace(job.settings(last_step), **kept)
    if stored and (changes := settings.changes_from(stored)):
        listed = "".join(f"\n  - {change}" for change in changes)
        if not allow_changes:
            raise UserError(
                f"{folder} holds a run with other settings:{listed}\n"
                f"To start afresh, give another --model_dir (with --warm_start_from={folder} to "
                "keep the weights). To go on with the new settings, add --allow_changes."
            )
        log.warning("The run goes on with other settings:%s", listed)
    step = (record.step if record else checkpoint.inspect(prefix).step) if prefix else None
    if step is not None and step < last_step and (end := _early_end(job, last_step)):
        log.warning(
            "The run keeps its schedule, so from step %d on it trains at the lowest learning "
            "rate. To stretch the schedule, add --params=%s=%d --allow_changes.",
            *(end, _DECAY, last_step),
        )
    return job, settings, step, stored is None


def _early_end(job: Job, last_step: int) -> int | None:
    """The step at which the model's schedule ends, if it has one that ends before `last_step`."""
    end = job.params.get(_DECAY)
    return end if isinstance(end, int) and 0 < end < last_step else None


def _misfits(job: Job) -> list[str]:
    """What the model shows to be wrong with the rules that could be read."""
    import tensorflow as tf

    from meshipu.estimator.model import TRAIN, call_model
    from meshipu.named.graph import layout_problems

    with tf.Graph().as_default():
        batch = job.train.batch(job.seed, 0, job.batch_size)
        features, labels = tf.nest.map_structure(
            lambda x: x if x is None else tf.constant(x), batch
        )
        graph = call_model(job.model, features, labels, TRAIN, job.model_params).graph
    return layout_problems(job.layout, graph.operations, strict=True, warn=False)


def _warm_start(values: flags.FlagValues) -> Any:
    source = options.path_or_url(values, "warm_start_from")
    details = options.given(values, "warm_start_only", "warm_start_renames")
    if source is None and details:
        raise UserError(f"--{details[0]} needs --warm_start_from.")
    if not details:
        return source and str(source)
    pattern = values.warm_start_only or ".*"
    try:
        re.compile(pattern)
    except re.error as error:
        raise UserError(f"--warm_start_only={pattern} is no regular expression: {error}.") from None
    renames = options.pairs("warm_start_renames", values.warm_start_renames)

    load_tensorflow()
    import tensorflow as tf

    from meshipu.compat.imports import mend_imports

    mend_imports()
    return tf.estimator.WarmStartSettings(str(source), pattern, var_name_to_prev_var_name=renames)


def _retention(values: flags.FlagValues) -> dict[str, int]:
    from meshipu.checkpoint.retention import Asked

    count = values.keep_checkpoints
    return {"keep_checkpoint_max": Asked(count)} if count else {}


def _keep_files(settings: Settings, folder: AnyPath) -> None:
    from meshipu.checkpoint.errors import writing

    with writing("the model's files", folder):
        settings.keep_files(folder)


def _train(
    estimator: "meshipu.SafeEstimator",
    evaluation: Evaluation,
    job: Job,
    folder: AnyPath,
    step: int,
    settings: Settings,
    values: flags.FlagValues,
) -> None:
    import tensorflow.compat.v1 as tf

    from meshipu.estimator.loop.evaluation import PREFIX

    metrics, last_step, every = MetricsLog(folder), settings.train_steps, settings.eval_every
    started = False

    class RowsFirst(tf.train.CheckpointSaverListener):
        def before_save(self, session: tf.Session, global_step_value: int) -> None:
            metrics.flush()

    def evaluate(path: str) -> dict[str, Any]:
        start_up.close()
        with _evaluating():
            return evaluation(path, settings.eval_batches or options.EVAL_BATCHES)

    def on_progress(progress: "meshipu.Progress") -> None:
        nonlocal started
        if not started:
            start_up.close()
            # Not sooner: only now is this process known to be the folder's one trainer.
            metrics.rewind(progress.step - progress.steps)
            started = True
        periods = filter(None, (values.log_every, every, last_step))
        if any(progress.step % period == 0 for period in periods):
            metrics.append(progress.step, progress.loss, progress.metrics)
        bar.update(*progress[:4], progress.metrics.get("gradient_norm"), progress.tokens)
        evaluated = {
            name.removeprefix(PREFIX): value
            for name, value in progress.metrics.items()
            if name.startswith(PREFIX)
        }
        if evaluated:
            log.info("Evaluated at step %d: %s.", progress.step, _summarize(evaluated))

    def train(until: int, hooks: Any = ()) -> None:
        estimator.train(
            job.training_input,
            hooks,
            max_steps=until,
            saving_listeners=[RowsFirst()],
            on_progress=on_progress,
            evaluate=evaluate if every else None,
            eval_every=every or None,
        )

    with console.ProgressBar(last_step, job.batch_size) as bar, contextlib.ExitStack() as start_up:
        start_up.enter_context(_starting())
        if values.profile:
            profile.trace_steps(train, folder, step, last_step, job.announce())
        train(last_step)


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    """Shows how far the first step is from running."""
    from meshipu.backends.tensorflow.passes import PASSES

    def on_pass(name: str, program: Program) -> None:
        is_last = name == PASSES[-1].__name__  # XLA goes on compiling until the first step.
        status.stage = "starting: " + ("preparing TensorFlow's graph" if is_last else "compiling")

    with (
        rare_collection(),
        console.Status("starting: building the model") as status,
        observing(on_pass),
    ):
        yield


@contextlib.contextmanager
def _evaluating() -> Iterator[None]:
    with rare_collection(), console.Status("evaluating"):
        yield


def _summarize(results: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name} {value:.2%}" if name == "accuracy" else f"{name.replace('_', ' ')} {value:.4g}"
        for name, value in results.items()
        if name not in ("step", "examples") and isinstance(value, numbers.Real)
    )
